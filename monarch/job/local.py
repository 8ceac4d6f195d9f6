"""Jobs on this machine."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from monarch.hosts import family, interpreter, launched
from monarch.hosts.host_mesh import this_host
from monarch.job.base import JobState, JobTrait, checked_meshes, deal_out
from monarch.links import key
from monarch.runtime import addresses
from monarch.runtime.liveness import ProcessId

_GRACE_SECONDS = 1.0


class LocalJob(JobTrait):
    """Each of its meshes is `this_host()`. A `client_script` is run detached, with its output in .monarch/logs."""

    def __init__(self, hosts: Sequence[str] = ("hosts",)) -> None:
        self._names = [hosts] if isinstance(hosts, str) else list(hosts)

    def can_run(self, spec: JobTrait) -> bool:
        return False

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            script = Path(client_script).resolve(strict=True)
            os.makedirs(".monarch/logs", exist_ok=True)
            log = f".monarch/logs/{script.stem}-{addresses.token()}.log"
            interpreter.start_detached(__name__, str(script), log=log, directory=os.getcwd())

    def _state(self) -> JobState:
        return JobState({name: this_host() for name in self._names})

    def _kill(self) -> None:
        """It has reserved nothing."""


def main(script: str) -> None:
    os.execv(sys.executable, [sys.executable, "-u", script])


class ProcessJob(JobTrait):
    """A worker on this machine for each host, with the variables `env`. They stand in for a cluster."""

    def __init__(self, meshes: Mapping[str, int] | None = None, env: Mapping[str, str] | None = None) -> None:
        self._meshes, self._env = checked_meshes(meshes or {"hosts": 1}), dict(env or {})
        self._machine = ""
        self._workers: dict[str, tuple[int, float]] = {}

    def can_run(self, spec: JobTrait) -> bool:
        is_like = isinstance(spec, ProcessJob) and (spec._meshes, spec._env) == (self._meshes, self._env)
        return is_like and len(self._living()) == sum(self._meshes.values())

    def _is_reserved(self) -> bool:
        return bool(self._living())

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("A ProcessJob cannot run a client_script. Run the script, and have it call state().")
        key.load()
        self._machine, self._workers, variables = socket.gethostname(), {}, {**os.environ, **self._env}
        for _ in range(sum(self._meshes.values())):
            address = f"ipc://{addresses.runtime_root()}/worker-{addresses.token()}"
            self._workers[address] = tuple(  # type: ignore[assignment]
                interpreter.start_detached(
                    launched.__name__, "--addr", address, log=os.devnull, directory=os.getcwd(), variables=variables
                )
            )

    def _state(self) -> JobState:
        if not self.can_run(self):
            raise RuntimeError("Workers of this job have ended. Call kill(), and then state() for new ones.")
        return deal_out(self._meshes, list(self._workers))

    def _kill(self) -> None:
        processes = []
        for worker in self._living():
            with contextlib.suppress(psutil.NoSuchProcess):
                processes += [worker, *(ProcessId.of(each.pid) for each in psutil.Process(worker.pid).children(True))]
                os.kill(worker.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while (processes := list(filter(ProcessId.is_alive, processes))) and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in processes:
            family.kill(process.pid)
        for address in self._workers:
            Path(address.removeprefix("ipc://")).unlink(missing_ok=True)

    def _living(self) -> list[ProcessId]:
        workers = [ProcessId(*each) for each in self._workers.values() if self._machine == socket.gethostname()]
        return list(filter(ProcessId.is_alive, workers))
