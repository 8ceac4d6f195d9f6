"""An agent's handle on one fork server."""

import contextlib
import os
import socket
import subprocess
from multiprocessing.connection import Connection

from monarch.hosts import family, interpreter
from monarch.runtime.messages import Environment


class ForkServer:
    def __init__(self, environment: Environment, folder: str, unwanted_at: float | None = None) -> None:
        self.environment = environment
        self.unwanted_at = unwanted_at
        """For one that is started early, on a guess, until it is used."""
        self._last_words = b""
        ours, theirs = socket.socketpair()
        final_path = environment.path if unwanted_at else None
        path = [entry for entry in environment.path if entry or not unwanted_at]
        arguments = (theirs.fileno(), folder, environment.preload, final_path)
        with ours, theirs:
            self._process = subprocess.Popen(
                interpreter.command("monarch.hosts.fork_server", path, *arguments, python=environment.command),
                env=dict(environment.variables),
                cwd=environment.directory,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
            self.connection = Connection(ours.detach())
        assert self._process.stdout is not None
        self.output = self._process.stdout
        os.set_blocking(self.output.fileno(), False)
        self.pid = self._process.pid

    def start(self, procs: tuple[str, ...]) -> None:
        self.unwanted_at = None
        with contextlib.suppress(ConnectionError):  # The agent learns of its death by reading.
            self.connection.send(procs)

    def read_output(self) -> None:
        if not self.output.closed:
            self._last_words = (self._last_words + (self.output.read() or b""))[-4000:]

    def end(self) -> str:
        """End the server if it has not ended. Returns how it did, with its last words."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5 if self.connection.poll() else 0)
        self._process.kill()
        how = family.describe_exit(self._process.wait())
        self.read_output()
        self.output.close()
        self.connection.close()
        said = self._last_words.decode(errors="replace").strip()
        return f"{how}: {said}" if said else how
