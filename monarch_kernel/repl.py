"""`monarch repl`: IPython in the terminal, with the magics loaded."""

from typing import Any

from IPython.terminal.ipapp import TerminalIPythonApp

import monarch
from monarch_kernel import session, tables

_BANNER = f"""Monarch Notebook {monarch.__version__}
  %remote STMT       run a line on every rank    %monarch auto on   send every line there
  %%remote           run a block on every rank   %monarch?          help
  A block ends with two empty lines."""


def run(size: int | None, attach: str | None) -> None:
    print(_BANNER)
    # Before the mesh starts, since IPython puts the current directory on the `sys.path` that ranks inherit.
    app: Any = TerminalIPythonApp.instance()
    app.initialize(["--no-banner", "--ext=monarch_magics"])
    if size is None and attach is None:
        print("There is no mesh yet: `%monarch start 4` starts one.")
    else:
        mesh = session.start(size) if attach is None else session.attach(attach)
        print(f"{'Started' if attach is None else 'Attached to'} {tables.describe_mesh(mesh.info())}.")
    app.start()
