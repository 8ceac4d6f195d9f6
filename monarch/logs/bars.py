"""Progress bars: the same bar on many ranks is shown once, although its timings differ."""

import re
from collections.abc import Mapping, Sequence

from monarch.logs.format import Chunk
from monarch.runtime.errors import group_ranks
from monarch.runtime.selector import label_of

_TIMING = re.compile(r"(?<= \[)\d[\d:]+(<[\d:?]+)?, +[\d.?]+ ?\w*/\w+")
_MOST_ROWS = 8


class _Bar(str):
    """A line of tqdm's, which is equal to another if all but the times and the rate are."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bar) and _TIMING.sub("", self) == _TIMING.sub("", other)

    def __hash__(self) -> int:
        return hash(_TIMING.sub("", self))


def lines_of(chunk: Chunk) -> list[str]:
    may_have_bars = "%|" in chunk.text or "it/s" in chunk.text or "s/it" in chunk.text
    return list(map(_marked, chunk.lines())) if may_have_bars else chunk.lines()


def _marked(line: str) -> str:
    return _Bar(line) if _TIMING.search(line) else line


def compact_view(rows_by_rank: Mapping[int, Sequence[str]]) -> list[str]:
    """A few labelled lines for what the ranks are still drawing."""
    rows = [(at, rank, _marked(row)) for rank, each in rows_by_rank.items() for at, row in enumerate(each)]
    groups = list(group_ranks((rank, row) for _, rank, row in sorted(rows)).items())
    lines = [f"[{label_of(ranks)}] {row}" for row, ranks in groups[:_MOST_ROWS]]
    if hidden := {rank for _, ranks in groups[_MOST_ROWS:] for rank in ranks}:
        lines.append(f"[{label_of(hidden)}] ... and {len(groups) - _MOST_ROWS} more")
    return lines
