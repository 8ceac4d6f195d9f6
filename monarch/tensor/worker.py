"""The engine's actor on each proc."""

from collections.abc import Sequence
from typing import Any

from monarch.runtime.actor import Actor, control_endpoint, endpoint
from monarch.runtime.context import context
from monarch.tensor import handover
from monarch.tensor.failure import Failure
from monarch.tensor.interpreter import ANSWER, Instruction, Interpreter


class Worker(Actor):
    def __init__(self, engine: str, gpus: Sequence[int]) -> None:
        rank = context().actor_instance.place.rank
        self._interpreter = Interpreter(engine, rank, gpus[rank])

    @endpoint
    def run(self, batch: int, instructions: list[Instruction | int]) -> Any:
        """A batch whose sending was interrupted comes again. Returns the answer, if it ends in a question."""
        interpreter = self._interpreter
        if batch <= interpreter.batch:
            return None
        interpreter.batch = batch
        interpreter.execute(instructions, interpreter.storages)
        if interpreter.is_closed:
            raise RuntimeError("The tensor engine has exited.")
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
        interpreter = self._interpreter
        interpreter.is_closed = True
        interpreter.peers.close()
        handover.close(interpreter.engine, interpreter.rank)

    def __cleanup__(self, error: Exception | None) -> None:
        interpreter = self._interpreter
        handover.close(interpreter.engine, interpreter.rank)
        interpreter.storages.clear()
        interpreter.peers.disconnect()
