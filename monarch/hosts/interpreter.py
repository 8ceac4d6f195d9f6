"""Starting a new Python interpreter that imports what this one would."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from monarch.runtime.liveness import ProcessId

_RUN = (
    "import sys, json, importlib\n"
    "module, sys.path[:], arguments = json.loads(sys.argv[2])\n"
    "sys.argv[:] = ['']\n"
    "importlib.import_module(module).main(*arguments)"
)


def command(module: str, path: Sequence[str], *arguments: object, python: Sequence[str] = ()) -> list[str]:
    """A command line that calls `module.main(*arguments)`. The module's name also shows in `ps`."""
    # -P keeps a stray json.py in the working directory from being imported before the path is set.
    return [*(python or [sys.executable]), "-P", "-c", _RUN, module, json.dumps([module, list(path), arguments])]


def command_from_anywhere(module: str, *arguments: object) -> list[str]:
    """With this process's `sys.path`, which must mean the same in another working directory."""
    return command(module, list(map(os.path.abspath, sys.path)), *arguments)


def start_detached(
    module: str, *arguments: object, log: str, directory: str, variables: Mapping[str, str] | None = None
) -> ProcessId:
    """Call `module.main(*arguments)` in a process that outlives this one."""
    with open(log, "wb") as output:
        launched = subprocess.run(
            command_from_anywhere("monarch.hosts.daemon", module, *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            cwd=directory,
            env=variables,
            start_new_session=True,
            check=False,
        )
    if launched.returncode:
        raise RuntimeError(f"{module} could not start; see {log}")
    return ProcessId.of(int(launched.stdout))
