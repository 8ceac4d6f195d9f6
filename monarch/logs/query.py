"""Choosing lines from a log, and merging them as they were merged when they were written."""

import math
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from monarch.logs import store
from monarch.logs.format import NOTICE, Chunk
from monarch.logs.merge import ROUND_SECONDS, Block, StreamMerger
from monarch.logs.reader import LogReader


class Query(NamedTuple):
    ranks: Collection[int]
    level: int = 0
    cell: int | None = None
    pattern: re.Pattern[str] | None = None

    def admits(self, chunk: Chunk) -> bool:
        """The reader has applied the pattern. Rank -1 is the mesh's coordinator."""
        is_chosen = chunk.rank < 0 or chunk.rank in self.ranks
        return chunk.stream == NOTICE or (is_chosen and chunk.level >= self.level and self.cell in (None, chunk.cell))


class _Replay:
    """Rounds of merging, by the log's clock."""

    def __init__(self, ranks: Collection[int], has_times: bool) -> None:
        self._ranks, self._has_times = ranks, has_times
        self._mergers: dict[int, StreamMerger] = {}
        self._round_began = -math.inf
        self._texts: list[str] = []

    def feed(self, chunk: Chunk) -> None:
        if chunk.stream == NOTICE:
            self.end_round(is_last=True)
            self._texts.append(chunk.text)
            return
        if (gap := abs(chunk.time - self._round_began)) > ROUND_SECONDS:
            self.end_round(is_last=gap > 2 * ROUND_SECONDS)
            self._round_began = chunk.time
        if chunk.stream not in self._mergers:
            self._mergers[chunk.stream] = StreamMerger(self._ranks)
        self._mergers[chunk.stream].feed(chunk.rank, chunk.lines())

    def end_round(self, is_last: bool) -> None:
        for merger in self._mergers.values():
            self._texts += map(self._text_of, merger.finish() if is_last else merger.take())
        if is_last:
            self._mergers.clear()

    def take(self) -> str:
        texts, self._texts = self._texts, []
        return "".join(texts)

    def _text_of(self, block: Block) -> str:
        if self._has_times:
            block = block._replace(remark=time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(self._round_began)))
        return block.text()


def read(folder: Path, query: Query, has_times: bool = False, follows: bool = False) -> Iterator[str]:
    """Labelled lines, some at a time. With `follows`, it goes on until the mesh has ended."""
    reader, replay = LogReader(folder, query.pattern), _Replay(query.ranks, has_times)
    while True:
        is_last = not follows or not store.is_being_written(folder)
        while chunks := reader.read():
            for chunk in filter(query.admits, chunks):
                replay.feed(chunk)
            yield replay.take()
        replay.end_round(is_last)
        yield replay.take()
        if is_last:
            return
        time.sleep(ROUND_SECONDS)
