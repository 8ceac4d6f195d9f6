"""The engine's actor on each proc."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from monarch.hosts import limits
from monarch.runtime import addresses
from monarch.runtime.actor import Actor, control_endpoint, endpoint
from monarch.runtime.context import context
from monarch.runtime.node import Sink, local_node
from monarch.tensor import handover
from monarch.tensor.failure import Failure
from monarch.tensor.interpreter import ANSWER, Instruction, Interpreter


class _ClientWatch(Sink):
    """A mesh that is kept outlives its kernel, whose tensors nobody can reach any more."""

    def __init__(self, client: str, end: Callable[[], None]) -> None:
        self._client, self._end = client, end

    def tick(self) -> None:
        node = local_node()
        if self._client in node.ended or not addresses.may_be_alive(self._client, node.address):
            self._end()


class Worker(Actor):
    def __init__(self, engine: str, client: str, gpus: Sequence[int]) -> None:
        self._instance = context().actor_instance
        rank = self._instance.place.rank
        self._interpreter = Interpreter(engine, rank, gpus[rank])
        _share_cores(self._instance.origin.procs)
        self._watch = _ClientWatch(client, self._end_without_client)
        local_node().keep_ticking(self._watch)

    @endpoint
    def run(self, batch: int, instructions: list[Instruction | int]) -> Any:
        """A batch whose sending was interrupted comes again. Returns the answer, if it ends in a question."""
        interpreter = self._interpreter
        if batch <= interpreter.batch:
            return None
        interpreter.batch = batch
        interpreter.execute(instructions, interpreter.storages)
        if interpreter.is_closed:
            return interpreter.failure_of(RuntimeError("The tensor engine has exited."))
        answer = interpreter.storages.pop(ANSWER, None)
        if isinstance(answer, Failure):
            interpreter.deliver(answer)
        return answer

    @endpoint
    def failures(self) -> tuple[list[Failure], dict[str, int]]:
        return list(self._interpreter.failed.values()), self._interpreter.delivered

    @control_endpoint
    def port_id(self) -> int:
        return self._interpreter.peers.port_id

    @control_endpoint
    def close(self) -> None:
        """Give up what is queued, and every wait for another rank or actor."""
        self._close()

    def _end_without_client(self) -> None:
        self._close()
        self._instance.stop("its client has ended")

    def _close(self) -> None:
        interpreter = self._interpreter
        interpreter.is_closed = True
        interpreter.peers.close()
        handover.close(interpreter.engine, interpreter.rank)

    def __cleanup__(self, error: Exception | None) -> None:
        local_node().ticking.discard(self._watch)
        self._close()
        self._interpreter.storages.clear()
        self._interpreter.peers.disconnect(has_failed=error is not None)


def _share_cores(procs: Sequence[str]) -> None:
    """Ranks that each spin up a thread for every core slow one another down several times over."""
    agent = addresses.agent_of(local_node().address)
    neighbours = sum(addresses.agent_of(proc) == agent for proc in set(procs))
    if neighbours > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), max(1, limits.cpu_count() // neighbours)))
