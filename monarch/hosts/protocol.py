"""What an agent and its fork servers agree on."""

STARTED = "started"  # with the pid
EXITED = "exited"  # with how, as in "was killed by SIGKILL"


def pipe_path(proc: str, descriptor: int) -> str:
    """The named pipe that a proc takes as its stdout (1) or stderr (2)."""
    return f"{proc}-{descriptor}"
