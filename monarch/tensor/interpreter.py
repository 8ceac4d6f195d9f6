"""One rank's storages, and the loop that runs instructions on them.

An instruction is a plain tuple, which pickles quickly: a pickled `Action`, the client's stack, the ids of the
storages that it reads, the ids of those that it makes, and whatever else differs from call to call. A bare id
frees that storage.
"""

import functools
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from monarch.runtime.errors import Raised
from monarch.tensor.failure import Failure, Poisoned, RankLost, first_failure
from monarch.tensor.peers import Peers

Instruction = tuple[bytes, str, Sequence[int], Sequence[int], Any]

ANSWER = 0
"""The id under which an instruction leaves what the rank sends back."""

ELSEWHERE: Any = object()
"""In place of a storage that only other ranks of an instruction hold."""


class Action:
    writes: tuple[int, ...] = ()
    """Which of the storages that it reads it also changes. They are poisoned if it fails."""

    def run(self, rank: Interpreter, values: list[Any], extra: Any) -> Sequence[Any]:
        """Returns a value for each output. It must raise if it needs a value that is a `Failure`."""
        raise NotImplementedError

    def encode(self) -> bytes:
        return pickle.dumps(self, 5)


decode: Callable[[bytes], Action] = functools.lru_cache(8192)(pickle.loads)


class Storages(dict[int, Any]):
    def __missing__(self, key: int) -> Any:
        return ELSEWHERE


class Interpreter:
    def __init__(self, engine: str, rank: int, gpu: int) -> None:
        self.engine, self.rank, self._gpu = engine, rank, gpu
        self.storages = Storages()
        self.peers = Peers(rank, self.failure_of, self._gpu_index)
        self.batch = 0
        self.site = ""
        self.is_closed = False
        self.failed: dict[str, Failure] = {}
        """The latest failure of each line of the client's."""
        self.delivered: dict[str, int] = {}
        """For each line, the last batch in which somebody was given its failure."""

    def execute(self, instructions: Iterable[Instruction | int], storages: Storages) -> None:
        for instruction in instructions:
            if isinstance(instruction, int):
                storages.pop(instruction, None)
                continue
            if self.is_closed:
                return
            code, self.site, reads, outputs, extra = instruction
            action = decode(code)
            values = [storages[each] for each in reads]
            try:
                results = action.run(self, values, extra)
            except BaseException as error:  # User code. Whoever fetches a result of it is told.
                failure = self.failure_of(error, values)
                outputs = [*outputs, *(reads[at] for at in action.writes)]
                results = [failure] * len(outputs)
            for output, result in zip(outputs, results):  # noqa: B905 (an answer that nobody asked for is dropped)
                if result is not ELSEWHERE:
                    storages[output] = result
            values = results = result = None  # type: ignore[assignment]  # The next instruction may free them.

    def failure_of(self, error: BaseException, values: Iterable[object] = ()) -> Failure:
        """The failure that caused an error, which is a new one unless it came with the values."""
        failure = error.failure if isinstance(error, Poisoned) else first_failure(values)
        if failure is None:
            lost = error.proc if isinstance(error, RankLost) else None
            failure = self.failed[self.site] = Failure(self.rank, self.site, self.batch, Raised.of(error), lost)
        return failure

    def deliver(self, failure: Failure) -> None:
        self.delivered[failure.site] = self.batch

    def device(self, asked: torch.device) -> torch.device:
        """On a rank, "cuda" means its own GPU."""
        return torch.device("cuda", self._gpu_index()) if asked.type == "cuda" else asked

    def _gpu_index(self) -> int:
        if not torch.cuda.is_available():
            raise RuntimeError(f"Rank {self.rank} has no GPU. Keep its tensors on the CPU.")
        index = self._gpu % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return index
