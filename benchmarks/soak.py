"""Long use: `python -m benchmarks.soak` prints what each process has gained, and fails if any has grown.

IPython keeps every cell and its output. So a plain kernel runs the same cells, with magics that do nothing but print
what ours would, and its gain in memory is taken from our kernel's.
"""

import argparse
import contextlib
import itertools
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.kernel import Kernel, running_kernel
from benchmarks.report import table
from benchmarks.workspace import OUR_INTERPRETER, fresh_workspace

RANKS = 2
MOST_MEMORY = 1 << 20
SETTLING_SECONDS = 10
OLD_BACKEND = {("rank", "threads"): 2, ("rank", "memory"): 200 << 10}

PRELUDE = """
import contextlib, os, torch
weights = torch.ones(16 << 20)
"""
# Python rebuilds its table of names every few thousand cells. The first times, that takes new memory.
REBUILD_NAMES = """%%remote
import sys
for number in range(1_000_000): sys.intern(str(number))
"""
STAND_INS = """
from IPython.core.magic import register_cell_magic, register_line_magic
register_cell_magic("remote")(lambda line, cell: print("[0-1] step 1000") if "print" in cell else None)
register_line_magic("monarch")(lambda line: None if "push" in line else print("Started spare: 2 ranks, gloo on cpu."))
"""
PIDS = """
import monarch_kernel
record = monarch_kernel.registry.find("lasting")
print(record.agent.pid, record.coordinator.pid, *(rank.pid for rank in record.ranks))
"""


def cell(number: int) -> list[str]:
    """No two are alike, and one in a hundred fails."""
    if number % 100 == 99:
        return _failing(f"assert rank, {number}")
    kinds = [
        f"x = {number}",
        f"def scale(value):\n    return value * {number}",
        f"class Config:\n    def steps(self):\n        return {number}",
        # torch's flight recorder holds the code behind the last 2,000 collectives. With 20, the warm-up fills it.
        f"for _ in range(20): dist.all_reduce(torch.tensor([{number}]))",
        f"print('step', {number})",
    ]
    return [f"%%remote\n{kinds[number % len(kinds)]}"]


def break_collective(number: int) -> list[str]:
    return _failing(f"assert rank, {number}\ndist.barrier()")


def _failing(code: str) -> list[str]:
    return [f"with contextlib.suppress(Exception): get_ipython().run_cell_magic('remote', '', {code!r})"]


def start_and_stop(number: int) -> list[str]:
    run = f"%%remote\ntotal = torch.tensor([{number}]); dist.all_reduce(total)"
    return [f"%monarch start {RANKS} --name spare", run, "%monarch stop\n%monarch use lasting"]


def push(number: int) -> list[str]:
    return [f"weights[0] = {number}\n%monarch push weights"]


class Phase(NamedTuple):
    work: str
    cells: Callable[[int], list[str]]
    warm_up: int
    count: int
    costs: Mapping[tuple[str, str], int] = {}
    """What each round is known to add, by the first word of the place."""


PHASES = [
    Phase("cells", cell, 1000, 10_000, {("logs", "bytes"): 40}),
    Phase("starts and stops", start_and_stop, 20, 200),
    # torch cannot free a group's old backend.
    Phase("broken collectives", break_collective, 5, 50, {("logs", "bytes"): 500, **OLD_BACKEND}),
    Phase("pushes of 64 MB", push, 10, 100),  # Last, as giving its shared memory back would hide another's growth.
]


class Usage(NamedTuple):
    descriptors: int
    threads: int
    memory: int

    @classmethod
    def of(cls, process: psutil.Process) -> Usage:
        # Unlike the unique size, this does not grow when a fork writes to a page that it had shared.
        sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        return cls(process.num_fds(), process.num_threads(), sum(map(int, sizes)) << 10)


class Gain(NamedTuple):
    where: str
    what: str
    amount: int
    most: int


class Soak:
    def __init__(self, ours: Kernel, plain: Kernel, folder: Path) -> None:
        self._ours, self._plain, self._folder = ours, plain, folder
        plain.execute(PRELUDE + STAND_INS)
        ours.execute(f"{PRELUDE}\n%monarch start {RANKS} --name lasting")
        ours.execute(REBUILD_NAMES)
        agent, coordinator, *ranks = map(psutil.Process, map(int, ours.execute(PIDS).stream("stdout").split()))
        self._plain_process = _process_of(plain)
        self._processes = {
            "kernel": _process_of(ours),
            "agent": agent,
            "fork server": coordinator.parent(),
            "coordinator": coordinator,
            **{f"rank {rank}": process for rank, process in enumerate(ranks)},
        }

    def run(self, phase: Phase) -> list[Gain]:
        self._repeat(phase, range(phase.warm_up))
        before, history = list(self._measure()), Usage.of(self._plain_process).memory
        self._repeat(phase, range(phase.warm_up, phase.warm_up + phase.count))
        history = max(0, Usage.of(self._plain_process).memory - history)
        deadline = time.monotonic() + SETTLING_SECONDS
        while True:  # Sockets close, and threads end, a moment after their work.
            gains = []
            for (where, what, old), (_, _, new) in zip(before, self._measure(), strict=True):
                ipythons = history if (where, what) == ("kernel", "memory") else 0
                most = phase.costs.get((where.split()[0], what), 0) * phase.count + MOST_MEMORY * (what == "memory")
                gains.append(Gain(where, what, new - old - ipythons, most))
            if not grown(gains) or time.monotonic() > deadline:
                return [*gains, Gain("plain kernel", "memory", history, history)]
            time.sleep(0.1)

    def _repeat(self, phase: Phase, numbers: range) -> None:
        for kernel in (self._plain, self._ours):
            for code in itertools.chain.from_iterable(map(phase.cells, numbers)):
                kernel.execute(code)

    def _measure(self) -> Iterator[tuple[str, str, int]]:
        for where, process in self._processes.items():
            for what, amount in Usage.of(process)._asdict().items():
                yield where, what, amount
        for where, name in [("runtime folder", "run"), ("temporary files", "tmp"), ("logs", "state")]:
            sizes = [path.lstat().st_size * path.is_file() for path in (self._folder / name).rglob("*")]
            yield where, "bytes", sum(sizes)
            if where != "logs":  # A log begins a new file now and then.
                yield where, "files", len(sizes)


def _process_of(kernel: Kernel) -> psutil.Process:
    return psutil.Process(int(kernel.execute("print(os.getpid())").stream("stdout")))


def grown(gains: list[Gain]) -> list[Gain]:
    return [gain for gain in gains if gain.amount > gain.most]


@contextlib.contextmanager
def soaking() -> Iterator[Soak]:
    with fresh_workspace(OUR_INTERPRETER, {}) as ours, fresh_workspace(OUR_INTERPRETER, {}) as plain:
        (ours.folder / "tmp").mkdir()
        ours.env.update(MONARCH_RUNTIME_DIR=str(ours.folder / "run"), TMPDIR=str(ours.folder / "tmp"))
        with (
            running_kernel(OUR_INTERPRETER, "monarch_kernel", ours) as our_kernel,
            running_kernel(OUR_INTERPRETER, "ipykernel_launcher", plain) as plain_kernel,
        ):
            yield Soak(our_kernel, plain_kernel, ours.folder)


def render(results: dict[str, list[Gain]]) -> str:
    rows: dict[str, list[list[str]]] = {}
    for column, gains in enumerate(results.values()):
        for where, what, amount, _ in gains:
            text = f"{amount / 1024:+,.0f} KB" if what in ("memory", "bytes") else f"{amount:+} {what}"
            cells = rows.setdefault(where, [[] for _ in results])
            cells[column] += [text] if amount or what in ("memory", "bytes") else []
    return table(["Gain after", *results], [[where, *map(", ".join, cells)] for where, cells in rows.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0, help="do only this share of the work, such as 0.1")
    share = parser.parse_args().share
    phases = [phase._replace(count=round(phase.count * share)) for phase in PHASES]
    with soaking() as soak:
        results = {f"{phase.count:,} {phase.work}": soak.run(phase) for phase in phases}
    print(render(results))
    if failures := [f"{gain.where}: {gain.what}, by {work}" for work in results for gain in grown(results[work])]:
        sys.exit("\n".join(["These have grown:", *failures]))
    print("\nNothing has grown but what is known to. Counts are shown only where they have changed.")


if __name__ == "__main__":
    main()
