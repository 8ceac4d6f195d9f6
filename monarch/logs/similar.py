"""The summary that `logging_option(aggregate_window_sec=...)` prints in place of each line."""

import time
from dataclasses import dataclass, field

from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import extractOne

from monarch.runtime.selector import label_of

_THRESHOLD = 0.15
# Comparing is quadratic in both the groups and the length of a line.
_MOST_COMPARED = 200
_LONGEST_COMPARED = 1000
_MOST_GROUPS = 10_000


@dataclass
class _Group:
    line: str
    count: int = 0
    ranks: set[int] = field(default_factory=set)


class Summary:
    """One stream's lines during one window."""

    def __init__(self) -> None:
        self.groups: list[_Group] = []
        self._recent: list[str] = []
        self._began = time.time()

    @property
    def is_full(self) -> bool:
        return len(self.groups) >= _MOST_GROUPS

    def add(self, rank: int, line: str) -> None:
        text = line[:_LONGEST_COMPARED]
        nearest = extractOne(text, self._recent, scorer=Levenshtein.normalized_distance, score_cutoff=_THRESHOLD)
        if nearest and nearest[1] < _THRESHOLD:
            group = self.groups[nearest[2] - len(self._recent)]
        else:
            self.groups.append(group := _Group(line))
            self._recent.append(text)
            del self._recent[:-_MOST_COMPARED]
        group.count += 1
        group.ranks.add(rank)

    def take(self) -> list[str]:
        """Returns the lines to print, if any were added, and begins the next window."""
        if not self.groups:
            return []
        groups, began = self.groups, self._began
        self.groups, self._recent, self._began = [], [], time.time()
        lines = [
            f"\x1b[33m[{each.count} similar log lines]\x1b[0m [{label_of(each.ranks)}] {each.line}" for each in groups
        ]
        return [_banner(">>>", began), *lines, _banner("<<<", self._began), ""]


def _banner(arrows: str, when: float) -> str:
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
    return f"\x1b[36m{arrows} Aggregated Logs ({clock}) {arrows}\x1b[0m"
