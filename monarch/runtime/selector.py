"""The one grammar for choosing ranks, and the labels that name them.

    selector  :=  items  |  dimension {"," dimension}  |  "[" selector "]"  |  "ranks(" selector ")"
    dimension :=  NAME "=" (item | "(" items ")" | "[" items "]")
    items     :=  item  |  run {"," run}
    item      :=  run  |  [INT] ":" [INT] [":" [INT]]
    run       :=  INT  |  INT "-" INT

`A-B` includes B, as labels do. `A:B` does not, as in Python.
"""

import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NoReturn

from monarch.runtime.shape import Extent

_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"[0-9]{1,18}")
_DIMENSION = re.compile(r"([^\W\d]\w*)\s*=")
_OPENING = re.compile(r"(?:(?ai:ranks)\s*)?\(|\[")
_EXAMPLES = "Selectors look like 2, 0-3,6, 0:8:2 or hosts=1, gpus=(0,2)."
_MOST_LISTED = 100_000

LONGEST_LINE = 100_000
"""For the commands that take a selector: the magics, and the debugger's own."""

Indices = int | list[int] | range


class SelectorError(ValueError):
    """A selector is malformed, or names ranks that do not exist. The message points at the place."""

    def __init__(self, problem: str, text: str, position: int) -> None:
        super().__init__(problem, text, position)
        self.problem, self.text, self.position = problem, text, position

    def __str__(self) -> str:
        return f"{self.problem}\n    {self.text}\n    {' ' * self.position}^"


@dataclass(frozen=True)
class _Item:
    start: int
    stop: int | None
    step: int
    position: int
    is_number: bool = False
    is_slice: bool = False

    def as_range(self) -> range:
        return range(self.start, sys.maxsize if self.stop is None else self.stop, self.step)


@dataclass(frozen=True)
class _Term:
    label: str | None
    items: tuple[_Item, ...]
    position: int


@dataclass(frozen=True)
class Selector:
    text: str
    terms: tuple[_Term, ...]

    @property
    def is_number(self) -> bool:
        """Whether this is one plain rank, like `2`."""
        first = self.terms[0]
        return first.label is None and len(first.items) == 1 and first.items[0].is_number

    def as_values(self) -> Indices | dict[str, Indices]:
        """The selector as it stands, for where there is no mesh to resolve it against."""
        values = {term.label: self._value_of(term) for term in self.terms}
        return values[None] if None in values else {str(label): value for label, value in values.items()}

    def _value_of(self, term: _Term) -> Indices:
        first, *others = term.items
        if not others:
            return first.start if first.is_number else first.as_range()
        if sum(len(item.as_range()) for item in term.items) > _MOST_LISTED:
            raise SelectorError(f"This lists more than {_MOST_LISTED:,} ranks.", self.text, term.position)
        return [index for item in term.items for index in item.as_range()]

    def resolve(self, extent: Extent) -> list[int]:
        """The flat ranks that are selected, in order."""
        if self.terms[0].label is None:
            return self._indices(self.terms[0], "rank ", extent.nelements)
        choices: dict[str, Iterable[int]] = {}
        for term in self.terms:
            label = self._find_label(term, extent)
            if label in choices:
                raise SelectorError(f"{label} is selected twice.", self.text, term.position)
            choices[label] = self._indices(term, f"{label}=", extent[label])
        return extent.flat_ranks([choices.get(label, range(size)) for label, size in extent.dims])

    def _find_label(self, term: _Term, extent: Extent) -> str:
        typed = term.label or ""
        matches = [label for label in extent if label.casefold() == typed.casefold()]
        if typed in matches:
            return typed
        if len(matches) == 1:
            return matches[0]
        raise SelectorError(f"There is no dimension {typed!r} in {extent}.", self.text, term.position)

    def _indices(self, term: _Term, noun: str, size: int) -> list[int]:
        chosen: set[int] = set()
        for item in term.items:
            indices = range(item.start, max(size, item.start + 1) if item.stop is None else item.stop, item.step)
            if not indices:
                raise SelectorError("This range is empty.", self.text, item.position)
            if indices[-1] >= size:
                those = name_ranks(range(size)) if noun == "rank " else noun + label_of(range(size))
                problem = f"There is no {noun}{indices[-1]}: the mesh has {those}."
                raise SelectorError(problem, self.text, item.position)
            chosen.update(indices)
        return sorted(chosen)


def parse(text: str) -> Selector:
    selector, end = parse_prefix(text)
    if end < len(text):
        raise unexpected(text, end)
    return selector


def unexpected(text: str, position: int) -> SelectorError:
    return SelectorError(f"Unexpected {text[position]!r}. {_EXAMPLES}", text, position)


def parse_prefix(text: str, start: int = 0) -> tuple[Selector, int]:
    """Read a selector from within a longer line. Also returns where the rest of the line begins."""
    parser = _Parser(text, start)
    return Selector(text, parser.selector()), parser.position


def skip_spaces(text: str, position: int) -> int:
    spaces = _SPACE.match(text, position)
    return spaces.end() if spaces else position


def label_of(ranks: Iterable[int]) -> str:
    """The shortest selector for some ranks, such as `0-3,6`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def say_of_ranks(ranks: Collection[int], what: str, remark: str = "") -> str:
    """As in "ranks 1-3 were killed". `what` is worded for one rank."""
    if len(ranks) > 1:
        what = re.sub(r"\bits\b", "their", re.sub(r"^was\b", "were", what), count=1)
    return f"{name_ranks(ranks)}{remark} {what}"


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2` or `ranks 0-3`, for use in a sentence."""
    label = label_of(ranks)
    return f"rank {label}" if label.isdigit() else f"ranks {label}"


class _Parser:
    """Recursive descent. Between steps, `position` is always at the start of a token."""

    def __init__(self, text: str, position: int) -> None:
        self.text, self.position = text, skip_spaces(text, position)

    def selector(self) -> tuple[_Term, ...]:
        opening = self._match(_OPENING)
        if _DIMENSION.match(self.text, self.position):
            terms = [self._dimension()]
            while self._skip(","):
                terms.append(self._dimension())
        else:
            start = self.position
            terms = [_Term(None, self._items(), start)]
        self._close(opening)
        return tuple(terms)

    def _dimension(self) -> _Term:
        start = self.position
        name = self._match(_DIMENSION) or self._fail("Expected a dimension. Several indices need brackets")
        opening = self._match(_OPENING)
        items = self._items() if opening else (self._item(),)
        self._close(opening)
        return _Term(name[1], items, start)

    def _items(self) -> tuple[_Item, ...]:
        items = [self._item()]
        while self._skip(","):
            items.append(self._item())
        for item in items if len(items) > 1 else ():
            if item.is_slice:
                raise SelectorError(
                    "A list cannot hold a slice. Write its ranks as in 0-3,6.", self.text, item.position
                )
        return tuple(items)

    def _item(self) -> _Item:
        start = self.position
        first = self._number()
        if self._skip(":"):
            stop = self._number()
            step = self._number() if self._skip(":") else None
            if step == 0:
                raise SelectorError("A step cannot be 0.", self.text, start)
            return _Item(first or 0, stop, step or 1, start, is_slice=True)
        if first is None:
            self._fail("Expected a rank")
        # Two dashes begin the next option of a magic's line.
        if not self.text.startswith("--", self.position) and self._skip("-"):
            last = self._number()
            if last is None:
                self._fail("Expected the last rank of the range")
            return _Item(first, last + 1, 1, start)
        return _Item(first, first + 1, 1, start, is_number=True)

    def _number(self) -> int | None:
        digits = self._match(_NUMBER)
        return int(digits[0]) if digits else None

    def _close(self, opening: re.Match[str] | None) -> None:
        if opening and not self._skip(closing := "]" if opening[0] == "[" else ")"):
            self._fail(f"Expected {closing!r}")

    def _skip(self, symbol: str) -> bool:
        if is_there := self.text.startswith(symbol, self.position):
            self.position = skip_spaces(self.text, self.position + len(symbol))
        return is_there

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.position = skip_spaces(self.text, found.end())
        return found

    def _fail(self, problem: str) -> NoReturn:
        raise SelectorError(f"{problem}. {_EXAMPLES}", self.text, self.position)
