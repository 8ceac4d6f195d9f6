"""Time distributed tensors, whichever distribution provides `monarch`, and write the figures to the file named.

torchmonarch's interpreter runs this file too, so it imports nothing else from this repository.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

import monarch
from monarch.actor import this_host

RANKS = 2
OPERATIONS = 1000
REPLAYS = 20
SAMPLING_SECONDS = 2.0  # slow work gets fewer samples, which keeps the whole run short


def chain(x: Any, one: Any) -> Any:
    for _ in range(OPERATIONS // 2):
        x = x * one + one
    return x


def check(tensor: Any, expected: float) -> None:
    """Fetching from each rank also waits until all have finished."""
    for rank in range(RANKS):
        fetched = monarch.inspect(tensor, gpus=rank)
        with monarch.no_mesh.activate():
            if (value := fetched.flatten()[0].item()) != expected:
                sys.exit(f"wrong answer: {value} instead of {expected}")


def time_chain(run: Callable[[Any, Any], Any], repeats: int) -> tuple[float, float]:
    """Seconds for one chain: until the client has issued it, and until the ranks have run it."""
    one, issued, finished = torch.ones(4, 4), [], []
    for _ in range(30):
        x = torch.zeros(4, 4)
        check(x, 0)
        started = time.perf_counter()
        for _ in range(repeats):
            x = run(x, one)
        issued.append(time.perf_counter() - started)
        check(x, repeats * OPERATIONS // 2)
        finished.append(time.perf_counter() - started)
        if sum(finished[1:]) > SAMPLING_SECONDS:
            break
    return median(issued[1:]) / repeats, median(finished[1:]) / repeats


def time_fetch() -> float:
    x, seconds = torch.zeros(4, 4), []
    for step in range(1, 401):
        started = time.perf_counter()
        x = x + 1
        fetched = monarch.fetch_shard(x).result()
        seconds.append(time.perf_counter() - started)
        with monarch.no_mesh.activate():
            if fetched[0, 0].item() != step:
                sys.exit(f"wrong answer: {fetched} in step {step}")
    return median(seconds[100:])


def time_training() -> float:
    model = torch.nn.Sequential(*(each for _ in range(4) for each in (torch.nn.Linear(32, 32), torch.nn.ReLU())))
    optimizer, x, seconds = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(8, 32), []
    for _ in range(6):
        started = time.perf_counter()
        for _ in range(20):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        check(x, 1)
        seconds.append((time.perf_counter() - started) / 20)
        if sum(seconds[1:]) * 20 > SAMPLING_SECONDS:
            break
    return median(seconds[1:])


def main() -> dict[str, float]:
    if hasattr(monarch, "compile"):
        compile = monarch.compile
    else:
        from monarch.common._coalescing import compile  # Where torchmonarch has it.

    procs = this_host().spawn_procs({"gpus": RANKS})
    figures = {}
    with procs.activate():
        figures["issue"], figures["run"] = time_chain(chain, 1)
        figures["fetch"] = time_fetch()
        figures["step"] = time_training()
        figures["compiled_issue"], figures["compiled_run"] = time_chain(compile(chain), REPLAYS)
    figures["compiled_share"] = figures["compiled_issue"] / figures["issue"]
    return figures


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(main()))
