"""The actor section: `actor_script.py`, run unchanged by our interpreter and by torchmonarch's.

To add a row, list it in `ROWS` and have the script write a figure under the same key.
"""

import json
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.model import OURS_NAME, BenchmarkError, Figures, Role, Row, Section, Subject
from benchmarks.workspace import OUR_INTERPRETER, Interpreter, fresh_workspace

SCRIPT = Path(__file__).resolve().with_name("actor_script.py")
SCRIPT_LIMIT_SECONDS = 300

ROWS = [
    Row("start_8", "Start 8 procs and run a torch op", target=4),
    Row("restart_8", "Stop them and do it again", target=28),
    Row("start_64", "Start 64 procs", target=10),
    Row("call_one", "`call_one` round trip", target=3),
    Row("call_8", "`call` on 8", target=4),
    Row("call_64", "`call` on 64", target=5),
    Row("in_flight", "2,000 calls in flight", target=4),
    Row("tensor_1", "64 MB tensor to one actor, summed", target=5),
    Row("tensor_8", "64 MB tensor to 8, summed", target=7.5),
    Row("choose", "`choose` among 8"),
    Row("stream", "`stream` from 8"),
    Row("broadcast", "200 `broadcast`s to 8, then a `call`"),
    Row("async", "`call_one` on an async endpoint"),
    Row("relay", "`call_one` on an actor that calls another"),
    Row("reply_1", "64 MB tensor as a reply"),
    Row("buffer_read", "64 MB `RDMABuffer`, read by another actor", target=5),
    Row("buffer_write", "64 MB `RDMABuffer`, written by another actor", target=5),
]

NOTES = [
    (
        "Ray is not run, since it queries cloud metadata addresses when it starts. It beats torchmonarch at "
        "the restart and at the tensor to 8, so those targets, 20x and 5x over Ray, are 28x and 7.5x here."
    ),
    "The 64 procs start after the 8 have stopped, in the same script, and answer a call that needs no torch.",
]


def section(peers: Interpreter | None) -> Section:
    subjects = [Subject(OURS_NAME, Role.OURS, partial(measure, OUR_INTERPRETER))]
    if peers:
        subjects.append(Subject("torchmonarch", Role.PEER, partial(measure, peers)))
    return Section("Through `monarch.actor`, from a script that has imported torch", ROWS, subjects, NOTES)


def measure(interpreter: Interpreter, script: Path = SCRIPT, *arguments: str) -> Figures:
    with fresh_workspace(interpreter, {}) as workspace:
        results = workspace.folder / "figures.json"
        try:
            subprocess.run(
                # -P keeps this folder's module names off the subject's import path.
                [str(interpreter.executable), "-P", str(script), str(results), *arguments],
                cwd=workspace.folder,
                env=workspace.env,
                stdin=subprocess.DEVNULL,
                stdout=workspace.log,
                stderr=workspace.log,
                timeout=SCRIPT_LIMIT_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError as error:
            raise BenchmarkError(str(error)) from error
        figures: Figures = json.loads(results.read_text())
    return figures
