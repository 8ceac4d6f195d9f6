"""The logs section: searching a million lines with the `monarch logs` command."""

import subprocess
import time
from statistics import median

from benchmarks.kernel import running_kernel
from benchmarks.model import OURS_NAME, BenchmarkError, Figures, Role, Row, Section, Subject
from benchmarks.workspace import OUR_INTERPRETER, Interpreter, Workspace, fresh_workspace

RANKS = 8
LINES = 1_000_000
SEARCHES = 3

ROWS = [
    Row("flood", "`monarch logs --grep` in a million lines, printed in a flood", goal=1.0),
    Row("slow", "The same, if each line was written by itself, as in a long job", goal=1.0),
]

NOTES = ["The time includes starting the command. One line matches."]

_LINE = "f'step {step} loss={float(\"nan\") if (rank, step) == (3, 77777) else 1 / (1 + step + rank):.4f} lr=0.0003'"

# A job that takes hours to write them cannot be waited for, so the agent's own writer stores its lines.
_WRITE_SLOW_LOG = f"""
from monarch.logs import catalog, format, store
writer = store.LogWriter(catalog.new_log("slow", {{"gpus": {RANKS}}}))
for step in range({LINES // RANKS}):
    writer.write([format.Chunk(1.8e9 + step, rank, 1, 20, 1, "", {_LINE} + "\\n") for rank in range({RANKS})])
writer.close()
"""


def section(_: Interpreter | None) -> Section:
    return Section("Searching logs", ROWS, [Subject(OURS_NAME, Role.OURS, measure)], NOTES)


def measure() -> Figures:
    with (
        fresh_workspace(OUR_INTERPRETER, {}) as workspace,
        running_kernel(OUR_INTERPRETER, "monarch_kernel", workspace) as kernel,
    ):
        kernel.execute(f"%monarch start {RANKS} --backend none --name flood")
        kernel.execute(f"%%remote\nfor step in range({LINES // RANKS}): print({_LINE})")
        kernel.execute("%monarch stop")
        kernel.execute(_WRITE_SLOW_LOG)
        return {row.key: median(_search(workspace, row.key) for _ in range(SEARCHES)) for row in ROWS}


def _search(workspace: Workspace, name: str) -> float:
    began = time.perf_counter()
    command = ["monarch", "logs", name, "--grep", "loss=(nan|inf)"]
    found = subprocess.run(command, env=workspace.env, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if found.stdout != "[3] step 77777 loss=nan lr=0.0003\n":
        raise BenchmarkError(f"the search found {found.stdout!r}: {found.stderr}")
    return seconds
