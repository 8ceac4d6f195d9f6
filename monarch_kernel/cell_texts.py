"""The coordinator's copies of cells, from which it shows the lines of ranks that are dead or cannot answer."""

import linecache
from collections.abc import Collection, Iterable

from monarch.runtime import sources


class CellTexts:
    """Each stays for as long as any rank keeps its own."""

    def __init__(self) -> None:
        self._holders: dict[str, int] = {}
        """A bit for each rank."""

    def add(self, filename: str, text: str, ranks: Iterable[int]) -> None:
        sources.register(filename, text)
        self._holders[filename] = self._holders.get(filename, 0) | _bits(ranks)

    def keep_only(self, filenames: Collection[str], ranks: Iterable[int]) -> None:
        others = ~_bits(ranks)
        for filename in self._holders.keys() - filenames:
            self._holders[filename] &= others
            if not self._holders[filename]:
                del self._holders[filename]
                linecache.cache.pop(filename, None)


def _bits(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in ranks)
