"""What a new proc inherits: on this machine from its spawner, and on another host mostly from the worker there."""

import contextlib
import functools
import json
import os
import site
import subprocess
import sys
from collections.abc import Iterable, Mapping

import psutil

from monarch.runtime import frames
from monarch.runtime.messages import Additions, Environment


def current(
    preload: Iterable[str], overrides: Mapping[str, str] | None = None, defaults: Mapping[str, str] | None = None
) -> Environment:
    """What a proc that was started now, as a plain child, would inherit. `defaults` yield to our variables."""
    # Installing or removing a package changes its folder's time, and so retires the old fork server.
    folders = filter(os.path.isdir, [*site.getsitepackages(), site.getusersitepackages()])
    package_times = tuple(os.stat(folder).st_mtime_ns for folder in folders)
    return Environment(
        variables=tuple(sorted({**(defaults or {}), **os.environ, **(overrides or {})}.items())),
        directory=os.getcwd(),
        path=_with_new_folders(list(map(str, sys.path)), package_times),
        preload=tuple(preload),
        package_times=package_times,
    )


def _with_new_folders(path: list[str], package_times: tuple[int, ...]) -> tuple[str, ...]:
    """`pip install -e`, or a first `--user`, adds a folder that only an interpreter that starts later would find."""
    at = len(path)
    for folder in reversed(_path_since_installing(package_times)):
        if folder in path:
            at = path.index(folder)
        else:
            path.insert(at, folder)
    return tuple(path)


@functools.lru_cache(1)
def _path_since_installing(package_times: tuple[int, ...]) -> list[str]:
    # The time at which a process started is only known to within a second.
    if max(package_times, default=0) / 1e9 < psutil.Process().create_time() - 1:
        return []
    command = [sys.executable, "-P", "-c", "import json, sys; print(); print(json.dumps(sys.path))"]
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": ""}, stdin=subprocess.DEVNULL)
    path: list[str] = json.loads(printed.splitlines()[-1])
    return path


def additions(
    preload: Iterable[str], variables: Mapping[str, str], defaults: Mapping[str, str] | None = None
) -> Additions:
    """This process's other variables stay here: they describe this machine, and may be secret."""
    folders = dict.fromkeys(os.path.abspath(entry) for entry in sys.path)
    path = tuple(folder for folder in folders if frames.is_users(folder + os.sep) and os.path.isdir(folder))
    return Additions(tuple(variables.items()), tuple((defaults or {}).items()), os.getcwd(), path, tuple(preload))


def complete(wanted: Environment | Additions, agent_folder: str) -> Environment:
    """In the agent that is to start the procs."""
    if isinstance(wanted, Environment):
        return wanted
    defaults = dict([("WORKSPACE_DIR", os.path.join(agent_folder, "workspace")), *wanted.defaults])
    own = current(wanted.preload, dict(wanted.variables), defaults)
    workspace = dict(own.variables)["WORKSPACE_DIR"]
    with contextlib.suppress(OSError):  # Python would not look in it again, had it once been missing.
        os.makedirs(workspace, exist_ok=True)
    copies = [copies_folder(agent_folder) + folder for folder in wanted.path]
    return own._replace(
        directory=wanted.directory if os.access(wanted.directory, os.X_OK) else own.directory,
        path=tuple(dict.fromkeys([*copies, workspace, *wanted.path, *own.path])),
    )


def copies_folder(agent_folder: str) -> str:
    """A host that does not share the user's disk gets copies of modules here, each under its whole path."""
    return os.path.join(agent_folder, "code")
