"""Having torch imported for a front end's first mesh while the front end itself starts, and its user types.

That takes a guess at what the ranks will inherit. After a wrong one, the mesh gets another fork server.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping

import psutil

from monarch.collectives.environment import local_variables
from monarch.hosts import agent_launch, environment
from monarch.runtime.addresses import runtime_root
from monarch_kernel import defaults

_WANTED_WITHIN_SECONDS = 600
_SIZE_FILE = "latest-size"

_IPYKERNEL_SETS = {"TERM": "xterm-color", "PAGER": "cat", "GIT_PAGER": "cat"}
_IPYKERNEL_SETS |= dict.fromkeys(["CLICOLOR", "CLICOLOR_FORCE", "FORCE_COLOR"], "1")
_IPYKERNEL_DEFAULTS = {"MPLBACKEND": "module://matplotlib_inline.backend_inline", "PYDEVD_USE_FRAME_EVAL": "NO"}


def for_kernel() -> None:
    _begin({**_IPYKERNEL_DEFAULTS, **os.environ, **_IPYKERNEL_SETS}, None)


def for_repl(size: int | None) -> None:
    _begin(os.environ, size)


def expect_again(size: int) -> None:
    """The size of a mesh on this machine decides its ranks' threads, which libraries read at import."""
    with contextlib.suppress(OSError):  # As on a full disk.
        (runtime_root() / _SIZE_FILE).write_text(str(size))


def _begin(variables: Mapping[str, str], size: int | None) -> None:
    if sys.platform != "linux":  # Procs are not forked there.
        return
    # A start meets the same obstacle, and reports it.
    with contextlib.suppress(OSError, RuntimeError, subprocess.CalledProcessError, psutil.Error):
        threads = defaults.threads(size or _latest_size() or defaults.size(variables), variables)
        now = environment.current(defaults.PRELOAD, {**variables, **local_variables(threads)})
        expected = now._replace(path=_with_working_directory(now.path))
        agent_launch.launch_early(variables, expected, _WANTED_WITHIN_SECONDS)


def _latest_size() -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int((runtime_root() / _SIZE_FILE).read_bytes())
    return None


def _with_working_directory(path: tuple[str, ...]) -> tuple[str, ...]:
    """Where IPython is going to put it."""
    if "" in path or sys.flags.safe_path:
        return path
    packages = (at for at, folder in enumerate(path) if os.path.basename(folder) in ("site-packages", "dist-packages"))
    at = next(packages, 0)
    return (*path[:at], "", *path[at:])
