"""On a rank: reductions, and copies between ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from monarch.tensor.failure import Failure, Poisoned, require_sound
from monarch.tensor.interpreter import ELSEWHERE, Action, Interpreter
from monarch.tensor.layout import Layout
from monarch.tensor.peers import Members

if TYPE_CHECKING:
    from monarch.tensor.connection import Connection

FOLDS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}

# What both gloo and NCCL compute as torch does. Their min and max can lose a NaN, and NCCL has no bitwise ones.
_INTEGERS = (torch.int32, torch.int64)
_NUMBERS = (*_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NATIVE = {
    "sum": (dist.ReduceOp.SUM, _NUMBERS),
    "avg": (dist.ReduceOp.SUM, _NUMBERS),
    "product": (dist.ReduceOp.PRODUCT, _NUMBERS),
    "min": (dist.ReduceOp.MIN, _INTEGERS),
    "max": (dist.ReduceOp.MAX, _INTEGERS),
}


class Introduce(Action):
    def run(self, rank: Interpreter, values: list[Any], ports: Sequence[tuple[str, int]]) -> Sequence[Any]:
        rank.peers.introduce(ports)
        return ()


@dataclass
class Reduce(Action):
    """Tensors of one dtype travel in one buffer, but each fails by itself."""

    sources: tuple[Layout, ...]
    results: tuple[Layout, ...]
    groups: tuple[Members, ...]
    reduction: str
    scatter: bool

    def run(self, rank: Interpreter, values: list[Any], extra: None) -> Sequence[Any]:
        members, first = group_of(rank.rank, self.groups), self.sources[0]
        rows = len(members) if self.scatter else 1
        widths = [math.prod(layout.size) // rows for layout in self.sources]
        spoiled = {at: value for at, value in enumerate(values) if isinstance(value, Failure)}
        with rank.peers.together([members], (), first.device.type == "cuda", spoiled=spoiled) as (connection,):
            if len(spoiled) == len(values):
                return [spoiled[at] for at in range(len(values))]
            device = rank.device(first.device)
            mine = torch.empty(rows, sum(widths), dtype=first.dtype, device=device if connection.is_nccl else "cpu")
            for at, part in enumerate(mine.split(widths, 1)):
                if at not in spoiled:
                    part.view(self.sources[at].size).copy_(self.sources[at].on(values[at]))
            reduced = self._reduce(connection, mine).to(device)
        if len(values) == 1:
            return [reduced.as_strided(self.results[0].size, self.results[0].stride)]
        parts = reduced.view(len(members) if self.reduction == "stack" else 1, sum(widths)).split(widths, 1)
        return [
            spoiled.get(at) or layout.allocate(device).copy_(part.view(layout.size))
            for at, (layout, part) in enumerate(zip(self.results, parts, strict=True))
        ]

    def _reduce(self, connection: Connection, mine: torch.Tensor) -> torch.Tensor:
        group, size = connection.handle, len(connection.members)
        op, dtypes = _NATIVE.get(self.reduction, (None, ()))
        if op is not None and mine.dtype in dtypes and not self.scatter:
            options = dist.AllreduceOptions()
            options.reduceOp = dist.ReduceOp(op)
            if self.reduction == "avg" and mine.dtype is torch.float16:
                group.allreduce([mine.div_(size)], options).wait()  # The sum could overflow.
                return mine
            group.allreduce([mine], options).wait()
            result = mine
        else:
            # Bytes are moved and torch folds them, which serves every dtype.
            stacked = torch.empty_like(mine) if self.scatter else mine.new_empty((size, *mine.shape))
            if self.scatter:
                group.all_to_all_single(_bytes(stacked), _bytes(mine), [], [], dist.AllToAllOptions()).wait()
            else:
                group.all_gather_single(_bytes(stacked), _bytes(mine)).wait()
            if self.reduction == "stack":
                return stacked
            if self.reduction == "avg":
                return stacked.mean(0)
            return functools.reduce(FOLDS[self.reduction], stacked.unbind())
        return result.div_(size) if self.reduction == "avg" else result


@dataclass
class Transfer(Action):
    source: Layout
    result: Layout
    routes: tuple[tuple[int, Members], ...]
    """Each sender with its receivers. Every rank takes them in this order, so none waits in a cycle."""

    def run(self, rank: Interpreter, values: list[Any], extra: None) -> Sequence[Any]:
        result = ELSEWHERE
        for sender, receivers in self.routes:
            if rank.rank == sender or rank.rank in receivers:
                held = values if rank.rank == sender else []
                try:
                    copy: object = self._copy(rank, (sender, *(each for each in receivers if each != sender)), held)
                except Poisoned as error:
                    copy = error.failure
                result = copy if rank.rank in receivers else result
        return [result]

    def _copy(self, rank: Interpreter, members: Members, held: list[Any]) -> torch.Tensor:
        if len(members) == 1:
            require_sound(held)
            return self.result.allocate(held[0].device).copy_(self.source.on(held[0]))
        with rank.peers.together([members], held, self.source.device.type == "cuda") as (connection,):
            device = rank.device(self.source.device)
            buffer = self.result.allocate(device if connection.is_nccl else torch.device("cpu"))
            if held:
                buffer.copy_(self.source.on(held[0]))
            connection.handle.broadcast([_bytes(buffer)], dist.BroadcastOptions()).wait()
        return buffer.to(device)


def group_of(rank: int, groups: Sequence[Members]) -> Members:
    return next(members for members in groups if rank in members)


def _bytes(contiguous: torch.Tensor) -> torch.Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
