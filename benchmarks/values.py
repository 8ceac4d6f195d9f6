"""The values section: push, pull and scatter by kind and size of value, timed by `value_script.py`."""

from functools import partial
from pathlib import Path

from benchmarks.actors import measure
from benchmarks.model import LINEAR_ALLOWANCE, OURS_NAME, Role, Row, Section, Subject
from benchmarks.workspace import OUR_INTERPRETER, Interpreter

SCRIPT = Path(__file__).resolve().with_name("value_script.py")

_KINDS = {
    "state": "a `state_dict` of 2,400 tensors, 7 MB",
    "model": "the model that has it",
    "array": "a 64 MB NumPy array",
    "strided": "every other column of an array, 64 MB",
    "bfloat16": "a 64 MB bfloat16 tensor",
    "transposed": "a transposed 64 MB tensor",
    "column": "one column of a 64 MB tensor",
    "large": "a 132 MB tensor",
    "huge": "a 2,112 MB tensor",
}
_NO_FIRST_AXIS = ("state", "model")

ROWS = [
    *(
        Row(f"{work} {kind}", f"{work.capitalize()} {words}" if work == "push" else f"{work.capitalize()} it")
        for kind, words in _KINDS.items()
        for work in ("push", "pull", "scatter")
        if work != "scatter" or kind not in _NO_FIRST_AXIS
    ),
    *(
        Row(f"{work} growth", f"{work.capitalize()}: time for 16 times the bytes", None, "ratio", 16 * LINEAR_ALLOWANCE)
        for work in ("push", "pull", "scatter")
    ),
    Row("memory large", "Peak memory that a push adds, over the tensor's 132 MB", unit="ratio"),
    Row("memory huge", "The same, over 2,112 MB", unit="ratio", goal=3 * LINEAR_ALLOWANCE),
]

NOTES = [
    (
        "A script with 2 ranks pushes a value to both, pulls it from one, and scatters it along its first axis. "
        "A checksum of each copy or part must equal the original's."
    ),
    (
        "There is one round. A figure is the median of up to 5 samples, which for the largest tensor follow "
        "a warm-up. Each starts with no shared memory to reuse, as a first push does."
    ),
    (
        "ipyparallel uses `push`, `pull` and `scatter` on a blocking view. It is not given the largest tensor, "
        "as its copies need too much memory. The limit is one copy into memory that is ready for it."
    ),
    (
        "Peak memory is the sum of every process's rise in peak resident size, plus shared memory. Ours should be "
        f"3 copies: the shared one, and one on each rank. Goals allow {LINEAR_ALLOWANCE - 1:.0%} over linear growth."
    ),
]


def section(peers: Interpreter | None) -> Section:
    subjects = [Subject(OURS_NAME, Role.OURS, partial(measure, OUR_INTERPRETER, SCRIPT, "ours"))]
    if peers:
        subjects.append(Subject("ipyparallel", Role.PEER, partial(measure, peers, SCRIPT, "ipyparallel")))
    subjects.append(Subject("One copy (the limit)", Role.LIMIT, partial(measure, OUR_INTERPRETER, SCRIPT, "copy")))
    return Section("Moving values", ROWS, subjects, NOTES, most_rounds=1)
