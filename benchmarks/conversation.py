"""Type into one of our commands through a pipe."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.model import BenchmarkError
from benchmarks.workspace import OUR_INTERPRETER, Workspace


@contextmanager
def conversation(workspace: Workspace, program: str, *arguments: str) -> Iterator[Callable[[str | None, bytes], str]]:
    """A program that ends with its input. Yields a function that sends it a line, and reads up to an ending."""
    command = [str(OUR_INTERPRETER.executable.with_name(program)), *arguments]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": workspace.log}
    with subprocess.Popen(command, env=workspace.env, cwd=workspace.folder, **pipes) as process:

        def ask(line: str | None, ending: bytes) -> str:
            assert process.stdin and process.stdout
            if line is not None:
                os.write(process.stdin.fileno(), f"{line}\n".encode())
            answer = b""
            while not answer.endswith(ending):
                if not (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                    raise BenchmarkError(f"{program} ended early, after printing {answer!r}")
                answer += chunk
            return answer.decode()

        yield ask
        process.communicate()
