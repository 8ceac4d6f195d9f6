"""Starting a new Python interpreter that imports what this one would."""

import json
import sys
from collections.abc import Sequence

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
