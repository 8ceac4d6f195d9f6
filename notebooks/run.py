"""Run a notebook through its kernel, printing each cell and its output as it arrives."""

import argparse
import re
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from traitlets.config import Config

SOURCE_LINES_SHOWN = 6
CELL_TIMEOUT_SECONDS = 300
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


class PrintingClient(NotebookClient):
    def process_message(self, msg: dict[str, Any], cell: NotebookNode, cell_index: int) -> NotebookNode | None:
        if msg["msg_type"] == "execute_input":
            show(f"\n{preview(cell.source)}\n")
        output = super().process_message(msg, cell, cell_index)
        # A display with an id is a progress line, which a terminal cannot update in place.
        if output is not None and "display_id" not in (msg["content"].get("transient") or {}):
            show(text_of(output))
        return output


def preview(source: str) -> str:
    lines = [line for line in source.splitlines() if line.strip()]
    if (hidden := len(lines) - SOURCE_LINES_SHOWN) > 1:
        lines[SOURCE_LINES_SHOWN:] = [f"... {hidden} more lines"]
    return textwrap.indent("\n".join(lines), ">>> ")


def text_of(output: NotebookNode) -> str:
    if output.output_type == "stream":
        return str(output.text)
    lines = output.traceback if output.output_type == "error" else [output.data.get("text/plain", "")]
    return "\n".join(lines) + "\n"


def show(text: str) -> None:
    print(text if sys.stdout.isatty() else COLOUR_CODE.sub("", text), end="", flush=True)


def execute(notebook: NotebookNode, directory: Path) -> None:
    # Unix sockets in a private folder, since ipykernel warns about plain TCP. Their paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{sockets}/kernel"}})
        PrintingClient(notebook, timeout=CELL_TIMEOUT_SECONDS, config=config).execute(cwd=str(directory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path, help="it is only read; cells tagged raises-exception may fail")
    parser.add_argument("--save", type=Path, metavar="PATH", help="write a copy with the outputs here")
    arguments = parser.parse_args()
    if not arguments.notebook.is_file():
        parser.error(f"there is no file {arguments.notebook}")

    notebook = nbformat.read(arguments.notebook, as_version=4)
    began = time.monotonic()
    try:
        execute(notebook, arguments.notebook.parent)
    except CellExecutionError as error:
        sys.exit(f"\n{arguments.notebook} stopped at the cell above, which raised {error.ename}.")
    except (CellTimeoutError, DeadKernelError) as error:
        sys.exit(f"\n{arguments.notebook} stopped at the cell above: {error}")
    finally:
        if arguments.save:
            nbformat.write(notebook, arguments.save)
    print(f"\nRan {arguments.notebook} in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
