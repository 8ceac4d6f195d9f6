"""Time `monarch.actor`, whichever distribution provides it, and write the figures to the file named.

torchmonarch's interpreter runs this file too, so it imports only `timing.py` from this repository.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from monarch.actor import Actor, current_rank, endpoint, this_host

sys.path.append(str(Path(__file__).parent))
from timing import SAMPLING_SECONDS, check, median_seconds, time_call

SMALL_MESH = 8
LARGE_MESH = 64
CALLS_IN_FLIGHT = 2000
BROADCASTS = 200
TENSOR_FLOATS = 16 * 2**20
SAMPLES = 64


class Echo(Actor):
    """Mentions no torch, so that a proc which holds only this actor need not import it."""

    def __init__(self) -> None:
        self.rank = current_rank().rank
        self.total = 0

    @endpoint
    def add_rank(self, number: int) -> int:
        return number + self.rank

    @endpoint
    def accumulate(self, number: int) -> int:
        self.total += number
        return self.total


class AsyncEcho(Actor):
    def __init__(self, other: Any) -> None:
        self.other = other

    @endpoint
    async def echo(self, number: int) -> int:
        return number

    @endpoint
    async def relay(self, number: int) -> int:
        return await self.other.add_rank.call_one(number)


class Summer(Actor):
    @endpoint
    def sum_ones(self, count: int) -> float:
        return torch.ones(count).sum().item()

    @endpoint
    def sum(self, tensor: torch.Tensor) -> float:
        return tensor.sum().item()


class Holder(Actor):
    def __init__(self) -> None:
        self.tensor = torch.zeros(TENSOR_FLOATS)

    @endpoint
    def fill(self, value: int) -> None:
        self.tensor.fill_(value)

    @endpoint
    def whole(self) -> torch.Tensor:
        return self.tensor

    @endpoint
    def samples(self) -> list[float]:
        return sample(self.tensor)

    @endpoint
    def share(self) -> Any:
        from monarch.rdma import RDMABuffer  # Not at the top, where it would be part of the start that is timed.

        return RDMABuffer(self.tensor)

    @endpoint
    def read(self, buffer: Any) -> list[float]:
        buffer.read_into(self.tensor).get()
        return sample(self.tensor)

    @endpoint
    def write(self, buffer: Any) -> None:
        buffer.write_from(self.tensor).get()


def sample(tensor: torch.Tensor) -> list[float]:
    """Enough to show that all of a tensor has arrived, at next to no cost."""
    return tensor[TENSOR_FLOATS // SAMPLES - 1 :: TENSOR_FLOATS // SAMPLES].tolist()


def start_with_torch() -> tuple[Any, Any]:
    procs = this_host().spawn_procs({"gpus": SMALL_MESH})
    summers = procs.spawn("summer", Summer)
    check(list(summers.sum_ones.call(4).get().values()), [4] * SMALL_MESH)
    return procs, summers


def time_small_messages(echoes: Any) -> dict[str, float]:
    first = echoes.slice(gpus=0)

    def in_flight(step: int) -> list[int]:
        futures = [first.add_rank.call_one(step + offset) for offset in range(CALLS_IN_FLIGHT)]
        return [future.get() for future in futures]

    return {
        "call_one": median_seconds(
            lambda step: [first.add_rank.call_one(step).get()],
            lambda step: [step],
            warm_ups=200,
            samples=1000,
        ),
        "call_8": time_call(echoes, SMALL_MESH, samples=500),
        "in_flight": median_seconds(
            in_flight, lambda step: list(range(step, step + CALLS_IN_FLIGHT)), warm_ups=1, samples=5
        ),
    }


def time_adverbs(echoes: Any, async_echo: Any) -> dict[str, float]:
    def broadcasts(_: int) -> list[int]:
        for _ in range(BROADCASTS):
            echoes.accumulate.broadcast(1)
        return list(echoes.accumulate.call(0).get().values())

    def time_round_trip(work: Callable[[int], int]) -> float:
        return median_seconds(lambda step: [work(step)], lambda step: [step], warm_ups=100, samples=500)

    return {
        "choose": time_round_trip(lambda step: echoes.add_rank.choose(step * SMALL_MESH).get() // SMALL_MESH),
        "stream": median_seconds(
            lambda step: sorted(reply.get() for reply in echoes.add_rank.stream(step)),
            lambda step: [step + rank for rank in range(SMALL_MESH)],
            warm_ups=50,
            samples=300,
        ),
        "broadcast": median_seconds(broadcasts, lambda step: [step * BROADCASTS] * SMALL_MESH, warm_ups=1, samples=7),
        "async": time_round_trip(lambda step: async_echo.echo.call_one(step).get()),
        "relay": time_round_trip(lambda step: async_echo.relay.call_one(step).get()),
    }


def time_held_tensors(holders: Any) -> dict[str, float]:
    owner, other = holders.slice(gpus=0), holders.slice(gpus=1)
    buffer = owner.share.call_one().get()

    def write(_: int) -> list[float]:
        other.write.call_one(buffer).get()
        return owner.samples.call_one().get()

    def time_move(source: Any, move: Callable[[int], list[float]]) -> float:
        def fill(step: int) -> None:
            source.fill.call_one(step).get()

        return median_seconds(move, lambda step: [step] * SAMPLES, warm_ups=2, samples=7, prepare=fill)

    return {
        "reply_1": time_move(owner, lambda _: sample(owner.whole.call_one().get())),
        "buffer_read": time_move(owner, lambda _: other.read.call_one(buffer).get()),
        "buffer_write": time_move(other, write),
    }


def time_tensors(summers: Any) -> dict[str, float]:
    tensor = torch.empty(TENSOR_FLOATS)
    first = summers.slice(gpus=0)

    def time_sums(send: Callable[[int], list[float]], receivers: int) -> float:
        return median_seconds(
            send, lambda step: [step * TENSOR_FLOATS] * receivers, warm_ups=2, samples=7, prepare=tensor.fill_
        )

    return {
        "tensor_1": time_sums(lambda _: [first.sum.call_one(tensor).get()], 1),
        "tensor_8": time_sums(lambda _: list(summers.sum.call(tensor).get().values()), SMALL_MESH),
    }


def time_small_mesh() -> dict[str, float]:
    started = time.perf_counter()
    procs, summers = start_with_torch()
    figures = {"start_8": time.perf_counter() - started}

    restarts: list[float] = []
    while len(restarts) < 5 and sum(restarts) <= SAMPLING_SECONDS:
        started = time.perf_counter()
        procs.stop().get()
        procs, summers = start_with_torch()
        restarts.append(time.perf_counter() - started)
    figures["restart_8"] = median(restarts)

    echoes = procs.spawn("echo", Echo)
    figures |= time_small_messages(echoes)
    figures |= time_adverbs(echoes, procs.slice(gpus=1).spawn("async_echo", AsyncEcho, echoes.slice(gpus=0)))
    figures |= time_tensors(summers)
    figures |= time_held_tensors(procs.slice(gpus=slice(0, 2)).spawn("holder", Holder))
    procs.stop().get()
    return figures


def time_large_mesh() -> dict[str, float]:
    started = time.perf_counter()
    procs = this_host().spawn_procs({"gpus": LARGE_MESH})
    echoes = procs.spawn("echo", Echo)
    check(list(echoes.add_rank.call(0).get().values()), list(range(LARGE_MESH)))
    figures = {"start_64": time.perf_counter() - started}
    figures["call_64"] = time_call(echoes, LARGE_MESH, samples=400)
    procs.stop().get()
    return figures


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(time_small_mesh() | time_large_mesh()))
