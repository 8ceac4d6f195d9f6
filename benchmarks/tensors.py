"""The tensor section: `tensor_script.py`, run unchanged by our interpreter and by torchmonarch's."""

from functools import partial
from pathlib import Path

from benchmarks.actors import measure
from benchmarks.model import OURS_NAME, Role, Row, Section, Subject
from benchmarks.workspace import OUR_INTERPRETER, Interpreter

SCRIPT = Path(__file__).resolve().with_name("tensor_script.py")

ROWS = [
    Row("issue", "Issue 1,000 operations", target=2),
    Row("run", "The same, until the ranks have run them", target=2),
    Row("fetch", "One operation and a fetch", target=2),
    Row("step", "A training step of 4 layers, with SGD"),
    Row("compiled_issue", "Issue 1,000 compiled operations"),
    Row("compiled_run", "The same, until the ranks have run them"),
    Row("compiled_share", "Time to issue them, compiled over uncompiled", unit="fraction", goal=0.1),
]

NOTES = [
    "There are 2 ranks. The operations multiply and add 4 x 4 tensors, so nearly all the time is overhead.",
    "Reductions are not timed, since torchmonarch has none on the CPU.",
]


def section(peers: Interpreter | None) -> Section:
    subjects = [Subject(OURS_NAME, Role.OURS, partial(measure, OUR_INTERPRETER, SCRIPT))]
    if peers:
        subjects.append(Subject("torchmonarch", Role.PEER, partial(measure, peers, SCRIPT)))
    return Section("Distributed tensors", ROWS, subjects, NOTES)
