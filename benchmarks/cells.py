"""The notebook section: cells timed through a real kernel.

To add a row, list it in `ROWS` and give `measure` a figure under the same key.
"""

import reprlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.kernel import Execution, Kernel, running_kernel
from benchmarks.model import BenchmarkError, Figures, Role, Row, Section, Subject
from benchmarks.notebooks import NOTEBOOKS, RANKS, Notebook
from benchmarks.timing import median_of
from benchmarks.workspace import OUR_INTERPRETER, Interpreter, Workspace, fresh_workspace

FLOOD_LINES = 20_000
TENSOR_FLOATS = 16 * 2**20

ROWS = [
    Row("start", "New kernel until every rank has run a torch op", target=3),
    Row("memory", "Memory of kernel, daemons and ranks (PSS)", target=3, unit="bytes"),
    Row("first step", "The same start, until every rank has taken an optimizer step"),
    Row("memory then", "Memory then", unit="bytes"),
    Row("empty", "Empty cell", target=3),
    Row("print", "Cell that prints a line", target=3),
    Row("flood", f"{FLOOD_LINES:,} distinct lines from each rank", target=2),
    Row("push", "Push a 64 MB tensor, and every rank sums it", target=8),
]

NOTES = [
    (
        "Our kernel starts its fork server as it launches, which is within the time. As with `.pyc` files, the first "
        "start after a reboot fills a cache that later ones use."
    ),
    (
        "A first optimizer imports `torch._dynamo`. Our fork server does that once, as part of the start, and the "
        "peers do it later, in every rank."
    ),
    "The empty cell adds to one integer, which afterwards proves that every rank ran every cell.",
    (
        "In a flood, ours trims the display to stay under Jupyter's rate limit and writes the whole output "
        "to a file, where its lines are checked. The peers send every line to the front end."
    ),
    "The plain kernel does one rank's work, and its push is one copy. jupyter-distributed has no push.",
]


def section(peers: Interpreter | None) -> Section:
    interpreters = {Role.OURS: OUR_INTERPRETER}
    if peers:
        interpreters |= {Role.PEER: peers, Role.LIMIT: OUR_INTERPRETER}
    subjects = [
        Subject(notebook.name, notebook.role, partial(measure, notebook, interpreters[notebook.role]))
        for notebook in NOTEBOOKS
        if notebook.role in interpreters
    ]
    title = f"Through a real kernel, {RANKS} ranks, from execute request to idle"
    return Section(title, ROWS, subjects, NOTES)


def measure(notebook: Notebook, interpreter: Interpreter) -> Figures:
    with fresh_workspace(interpreter, notebook.env) as workspace:
        launched = time.perf_counter()
        with running_kernel(interpreter, notebook.kernel_module, workspace) as kernel:
            ranks = _Ranks(notebook, kernel)
            _start(ranks)
            figures = {
                "start": time.perf_counter() - launched,
                "memory": _memory(ranks, workspace),
            }
            figures |= {
                "first step": figures["start"] + _optimizer_step(ranks),
                "memory then": _memory(ranks, workspace),
                "empty": _empty_cell(ranks),
                "print": _printed_line(ranks),
                "flood": _flood(ranks),
            }
            if notebook.push:
                figures["push"] = _push(ranks)
            if notebook.stop:
                kernel.execute(notebook.stop)
    return figures


@dataclass(frozen=True)
class _Ranks:
    notebook: Notebook
    kernel: Kernel

    def run(self, code: str) -> Execution:
        return self.kernel.execute(self.notebook.on_ranks(code))

    def run_checked(self, code: str, expected_lines: Callable[[int], list[str]]) -> float:
        """Time a cell, then require that each rank printed exactly its expected lines."""
        execution = self.run(code)
        printed = self.notebook.read_output(execution)
        for rank in range(self.notebook.ranks):
            lines, expected = printed.get(rank, []), expected_lines(rank)
            if lines != expected:
                raise BenchmarkError(
                    f"rank {rank} printed {len(lines):,} lines, {reprlib.repr(lines)}, instead of "
                    f"{len(expected):,}, {reprlib.repr(expected)}, in this cell:\n{code}"
                )
        return execution.seconds


def _start(ranks: _Ranks) -> None:
    if ranks.notebook.start:
        ranks.kernel.execute(ranks.notebook.start)
    code = f"{ranks.notebook.rank_setup}\nprint(int(torch.ones(4).sum()) + rank)"
    ranks.run_checked(code.lstrip(), lambda rank: [str(4 + rank)])


def _optimizer_step(ranks: _Ranks) -> float:
    code = (
        "weight = torch.ones((), requires_grad=True)\n(weight * rank).backward()\n"
        "torch.optim.SGD([weight], lr=1).step()\nprint(int(weight.item()))"
    )
    return ranks.run_checked(code, lambda rank: [str(1 - rank)])


def _memory(ranks: _Ranks, workspace: Workspace) -> float:
    printed = ranks.notebook.read_output(ranks.run("import os\nprint(os.getpid())"))
    rank_pids = {int(lines[0]) for lines in printed.values() if lines}
    sizes = workspace.pss_by_pid()
    if len(rank_pids & sizes.keys()) != ranks.notebook.ranks:
        raise BenchmarkError(f"the ranks are processes {sorted(rank_pids)}, but {sorted(sizes)} were counted")
    return sum(sizes.values())


def _empty_cell(ranks: _Ranks) -> float:
    steps = []

    def timed(step: int) -> float:
        steps.append(step)
        return ranks.run(f"total += {step}").seconds

    ranks.run("total = 0")
    seconds = median_of(timed, warm_ups=20, samples=100)
    ranks.run_checked("print(total)", lambda _: [str(sum(steps))])
    return seconds


def _printed_line(ranks: _Ranks) -> float:
    def timed(step: int) -> float:
        return ranks.run_checked(f"print('step {step}')", lambda _: [f"step {step}"])

    return median_of(timed, warm_ups=20, samples=100)


def _flood(ranks: _Ranks) -> float:
    def timed(step: int) -> float:
        # Short lines favour jupyter-distributed, whose time grows with every character.
        numbers = range(step, step + FLOOD_LINES)
        return ranks.run_checked(
            f"for number in {numbers}:\n    print(f'{{rank}}:{{number}}')",
            lambda rank: [f"{rank}:{number}" for number in numbers],
        )

    return median_of(timed, warm_ups=1, samples=5)


def _push(ranks: _Ranks) -> float:
    def timed(step: int) -> float:
        ranks.kernel.execute(f"t.fill_({step});")
        pushing = ranks.kernel.execute(ranks.notebook.push).seconds
        code = f"print(round(t.sum().item() / {TENSOR_FLOATS}, 4))"
        return pushing + ranks.run_checked(code, lambda _: [str(float(step))])

    ranks.kernel.execute(f"import torch\nt = torch.ones({TENSOR_FLOATS})\n{ranks.notebook.push_setup}")
    return median_of(timed, warm_ups=2, samples=5)
