"""The agent's entry point, which takes it out of its client's process tree.

Jupyter signals a kernel's whole process group, and VS Code all of its descendants.
"""

import os


def main(*arguments: object) -> None:
    if pid := os.fork():
        os.write(1, str(pid).encode())
        os._exit(0)
    os.dup2(2, 1)
    # Only now, as the client waits for the fork.
    from monarch.hosts import agent

    agent.main(*arguments)  # type: ignore[arg-type]
    os._exit(0)
