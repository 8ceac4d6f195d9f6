"""Starting a process outside its starter's process tree.

Jupyter signals a kernel's whole process group, and VS Code all of its descendants.
"""

import importlib
import os


def main(module: str, *arguments: object) -> None:
    if pid := os.fork():
        os.write(1, str(pid).encode())
        os._exit(0)
    os.dup2(2, 1)
    importlib.import_module(module).main(*arguments)  # Only now, as the starter waits for the fork.
    os._exit(0)
