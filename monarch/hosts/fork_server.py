"""A process that imports what procs need once, and forks them.

It never computes: after one parallel torch operation, a forked child hangs in its next. It reports to the
agent as `(kind, proc, detail)`. The agent ends it by force, so if the connection closes the agent has died,
and the server clears up in its place.
"""

import contextlib
import os
import shutil
import signal
import sys
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from monarch.hosts import family, interpreter, preloading, proc
from monarch.hosts.early_imports import EarlyImports
from monarch.hosts.protocol import EXITED, STARTED, pipe_path


def main(descriptor: int, folder: str, preload: list[str], final_path: list[str] | None = None) -> NoReturn:
    """`final_path` is for a server that is started early, and takes the place of `sys.path` once it is wanted."""
    family.adopt_orphans()
    proc.prepare_streams()
    directory, variables, modules = os.getcwd(), dict(os.environ), [*preload, proc.DEBUGGER_HOOK]
    if final_path is None:
        preloading.preload(modules, folder)
    else:
        with (imports := EarlyImports()).noting_names():
            preloading.preload(modules, folder)
        wait([descriptor])
        if imports.would_differ(directory):
            _enter(directory)
            os.execve(sys.executable, interpreter.command(__name__, final_path, descriptor, folder, preload), variables)
        sys.path[:] = final_path
    server = _Server(Connection(descriptor))
    try:
        address = server.serve()
    except EOFError, ConnectionError:
        family.kill_children()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)
    _enter(directory)
    server.become(address)


def _enter(directory: str) -> None:
    """It may have been made anew, as by cloning a repository again."""
    with contextlib.suppress(OSError):
        os.chdir(directory)


class _Server:
    def __init__(self, agent: Connection) -> None:
        self._agent = agent
        self._pid = os.getpid()
        self._procs: dict[int, str] = {}
        self._may_fork = _fork_is_safe()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)

    def serve(self) -> str:
        """Returns only in a new child, with the address of the proc that it is to be."""
        while True:
            ready = wait([self._agent, self._woken])
            if self._woken in ready:
                os.read(self._woken, 4096)
                self._reap()
            if self._agent in ready:
                for address in self._agent.recv():
                    if self._fork(address):
                        return str(address)

    def become(self, address: str) -> NoReturn:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._agent.close()
        os.close(self._woken)
        os.close(self._wake)
        os.setsid()
        family.die_with_parent(self._pid)
        family.adopt_orphans()
        for descriptor in (1, 2):
            pipe = os.open(pipe_path(address, descriptor), os.O_WRONLY)
            os.dup2(pipe, descriptor)
            os.close(pipe)
        if self._may_fork:
            proc.main(address)
        os.execv(sys.executable, interpreter.command(proc.__name__, sys.path, address))

    def _fork(self, address: str) -> bool:
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            pid = os.fork()
        except OSError as error:
            self._agent.send((EXITED, address, f"could not be started ({error.strerror})"))
            return False
        if pid:
            self._procs[pid] = address
            self._agent.send((STARTED, address, pid))
        return not pid

    def _reap(self) -> None:
        ended = [(pid, self._procs.pop(pid), code) for pid, code in family.reap() if pid in self._procs]
        if sys.platform != "linux":  # Orphans are not adopted there, so a proc's group must do.
            for pid, _, _ in ended:
                family.kill(-pid)
        family.kill_children(spare=self._procs)
        for _, address, code in ended:
            self._agent.send((EXITED, address, family.describe_exit(code)))


def _fork_is_safe() -> bool:
    if sys.platform != "linux" or os.environ.get("MONARCH_START_METHOD", "").strip().lower() == "spawn":
        return False
    # CUDA cannot be used in the child of a process that has started the driver.
    with os.scandir("/proc/self/fd") as descriptors:
        return not any(os.readlink(each).startswith("/dev/nvidia-uvm") for each in descriptors)
