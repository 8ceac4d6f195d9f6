"""The vocabulary that the sections and the report share."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

OURS_NAME = "Monarch Notebook"

# One round of one subject, by row key, in the row's unit. Work the subject cannot do is absent.
Figures = dict[str, float]


class BenchmarkError(Exception):
    """A subject failed or gave a wrong answer, so its figures mean nothing."""


class Role(Enum):
    OURS = auto()
    PEER = auto()
    LIMIT = auto()  # shown for scale, never part of a ratio


@dataclass(frozen=True)
class Row:
    key: str
    work: str
    target: float | None = None  # the least acceptable ratio of the best peer's figure to ours
    unit: Literal["seconds", "bytes", "fraction"] = "seconds"
    goal: float | None = None  # what our figure must stay under, where there is no peer to compare with


@dataclass(frozen=True)
class Subject:
    name: str
    role: Role
    measure: Callable[[], Figures]


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[Row]
    subjects: list[Subject]
    notes: list[str]
