"""The safety section: how fast a mesh recovers, what that costs while nothing fails, and the debugger at scale.

No peer does these things, so each row has a goal of its own.
"""

import json
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

from benchmarks.conversation import conversation
from benchmarks.kernel import Kernel, running_kernel
from benchmarks.model import OURS_NAME, BenchmarkError, Figures, Role, Row, Section, Subject
from benchmarks.workspace import OUR_INTERPRETER, Interpreter, Workspace, fresh_workspace

RANKS = 4
DEBUGGED_RANKS = 64
FAILURES = 5
CASTS = 20
PAIRS = {"transformer": 20, "tiny": 30, "empty": 30}
WARM_UP_PAIRS = 3  # DDP rebuilds its buckets after the first step
CELLS_PER_BURST = 10
PROMPT = b"monarch_dbg> "

ROWS = [
    Row("raise", f"Recovery after one of {RANKS} ranks raises in DDP training", goal=0.5),
    Row("stop", "Recovery after Stop in DDP training", goal=0.5),
    Row("transformer", "A DDP step of a transformer"),
    Row("transformer cost", "Cost to it, against torchrun", unit="fraction", goal=0.03),
    Row("tiny", "A DDP step that computes next to nothing"),
    Row("tiny cost", "Cost to it, against torchrun (the worst case)", unit="fraction"),
    Row("empty cost", "Cost of tracking collectives to an empty cell", unit="fraction", goal=0.1),
    Row("cast", f"`cast ranks(:) n` over {DEBUGGED_RANKS} stopped ranks", goal=0.1),
]

NOTES = [
    (
        "Recovery runs from the raise or the signal until the cell has ended in the kernel, with its groups and "
        "model mended. A further step must then leave the replicas equal."
    ),
    (
        "The transformer has 1.6 million parameters, and takes 256 tokens a rank. The other model is `Linear(8, 8)`. "
        "Both use AdamW, gloo on loopback and one thread a rank."
    ),
    (
        "A cost is the median over pairs of short bursts, whose order alternates. "
        "The mesh and torchrun must reach the same loss in each."
    ),
    "For the empty cell, the baseline is the same mesh with ranks that neither collect nor report their operations.",
    "`cast` is typed into `monarch debug` through a pipe, and timed until the next prompt.",
]

_SET_UP_RANKS = """%%remote
import time
from benchmarks.training import workload
from monarch.collectives.ledger import Ledger
from monarch.collectives.world import World

tracking, untracked_cells = World.ledger, 0

def not_tracking(world, nothing=Ledger()):
    global untracked_cells
    untracked_cells += 1
    return nothing
"""


def section(_: Interpreter | None) -> Section:
    return Section("Recovery, its cost, and the debugger", ROWS, [Subject(OURS_NAME, Role.OURS, measure)], NOTES)


def measure() -> Figures:
    with (
        fresh_workspace(OUR_INTERPRETER, {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}) as workspace,
        running_kernel(OUR_INTERPRETER, "monarch_kernel", workspace) as kernel,
    ):
        with _torchrun(workspace) as under_torchrun:
            kernel.execute(f"%monarch start {RANKS} --backend gloo")
            kernel.execute(_SET_UP_RANKS)
            figures = _step_cost("transformer", kernel, under_torchrun) | _step_cost("tiny", kernel, under_torchrun)
        figures |= _empty_cell_cost(kernel) | _recovery(kernel)
        kernel.execute("%monarch stop")
        return figures | _cast(kernel, workspace)


def _interleaved(ours: Callable[[], Any], baseline: Callable[[], Any], count: int) -> list[tuple[Any, Any]]:
    pairs = []
    for number in range(WARM_UP_PAIRS + count):
        pairs.append((ours(), baseline()) if number % 2 else (baseline(), ours())[::-1])
    return pairs[WARM_UP_PAIRS:]


@contextmanager
def _torchrun(workspace: Workspace) -> Iterator[Callable[[str], list[float]]]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = [f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with conversation(workspace, "torchrun", *options, "-m", "benchmarks.training") as ask:
        yield lambda name: json.loads(ask(name, b"\n"))


def _step_cost(name: str, kernel: Kernel, under_torchrun: Callable[[str], list[float]]) -> Figures:
    def on_mesh() -> Any:
        kernel.execute(f"%remote --out bursts workload({name!r}).burst()")
        return kernel.value("bursts.values()[0]")

    pairs = _interleaved(on_mesh, lambda: under_torchrun(name), PAIRS[name])
    for (_, loss), (_, their_loss) in pairs:
        if not math.isclose(loss, their_loss, rel_tol=1e-4):
            raise BenchmarkError(f"the {name} model has a loss of {loss}, but of {their_loss} under torchrun")
    return {
        name: median(ours[0] for ours, _ in pairs),
        f"{name} cost": median(ours[0] / theirs[0] for ours, theirs in pairs) - 1,
    }


def _empty_cell_cost(kernel: Kernel) -> Figures:
    def burst(ledger: str) -> float:
        kernel.execute(f"%remote World.ledger = {ledger}")
        return median(kernel.execute("%%remote\npass").seconds for _ in range(CELLS_PER_BURST))

    pairs = _interleaved(lambda: burst("tracking"), lambda: burst("not_tracking"), PAIRS["empty"])
    kernel.execute("%remote --out untracked World.ledger = tracking; untracked_cells")
    if min(kernel.value("untracked.values()")) < len(pairs) * CELLS_PER_BURST:
        raise BenchmarkError("replacing World.ledger no longer switches the tracking off")
    return {"empty cost": median(ours / baseline for ours, baseline in pairs) - 1}


def _recovery(kernel: Kernel) -> Figures:
    kernel.execute("from benchmarks import recovering")
    delays = (0.3 + 0.037 * number for number in range(FAILURES))  # So that Stop lands in different parts of a step.
    return {
        "raise": median(kernel.value("recovering.after_raise()") for _ in range(FAILURES)),
        "stop": median(kernel.value(f"recovering.after_stop({delay})") for delay in delays),
    }


def _cast(kernel: Kernel, workspace: Workspace) -> Figures:
    name, everyone = f"bench-{os.getpid()}", f"[0-{DEBUGGED_RANKS - 1}] "
    kernel.execute(f"%monarch start {DEBUGGED_RANKS} --backend none --name {name}")
    kernel.execute("%%remote --bg\nsteps = 0\nbreakpoint()\n" + "steps += 1\n" * (CASTS + 2))
    seconds = []
    with conversation(workspace, "monarch", "debug", name) as ask:
        listing = ask(None, PROMPT)
        while f"{everyone}stopped" not in listing:
            listing = ask("list", PROMPT)
        for _ in range(CASTS):
            began = time.perf_counter()
            reply = ask("cast ranks(:) n", PROMPT)
            seconds.append(time.perf_counter() - began)
            if not reply.startswith(f"{everyone}> "):
                raise BenchmarkError(f"not every rank took the step:\n{reply}")
    kernel.execute("%monarch stop")
    return {"cast": median(seconds)}
