"""The vocabulary that the sections and the report share."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

OURS_NAME = "Monarch Notebook"
# Growth counts as linear up to this many times the growth of the work, since caches and noise move exactly linear work.
LINEAR_ALLOWANCE = 1.25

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
    unit: Literal["seconds", "bytes", "fraction", "ratio"] = "seconds"
    goal: float | None = None  # what our figure must stay under, where there is no peer to compare with
    curve: str = ""  # its name in the plot of time against ranks, if it is drawn there


@dataclass(frozen=True)
class Subject:
    name: str
    role: Role
    measure: Callable[[], Figures]
    ranks: int | None = None  # where a section's subjects are sizes of our own mesh, smallest first


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[Row]
    subjects: list[Subject]
    notes: list[str]
    most_rounds: int | None = None  # for a slow section, which takes its samples within a round

    @property
    def compares_sizes(self) -> bool:
        return all(subject.ranks for subject in self.subjects)
