"""Following a log for a browser, in numbered batches. labextension/src/protocol.ts has their other side."""

import logging
import re
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from monarch.logs.format import NO_RANK, NOTICE, Chunk
from monarch.logs.reader import COLOUR, LogReader
from monarch_kernel.live.timeline import Timeline

TICK_SECONDS = 0.03
"""The pause between batches. It keeps a widget far below Jupyter's limit of 1,000 messages a second."""

RECENT_BYTES = 2_000_000
BATCH_BYTES = 1_000_000
MOST_BEHIND_BYTES = 16_000_000


class Filter(NamedTuple):
    ranks: list[int] | None = None
    level: int = 0
    stream: int | None = None
    cell: int | None = None
    text: str = ""
    is_regex: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Filter:
        return cls(*(fields[name] for name in _JSON_NAMES))

    def to_json(self) -> dict[str, Any]:
        return dict(zip(_JSON_NAMES, self, strict=True))

    @property
    def is_empty(self) -> bool:
        return self._replace(is_regex=False) == Filter()

    def select(self, chunks: list[Chunk]) -> Iterator[Chunk]:
        """What the browser would show of these."""
        pattern = re.compile(self.text) if self.is_regex else re.compile(re.escape(self.text), re.IGNORECASE)
        for chunk in chunks:
            if chunk.stream == NOTICE:
                yield chunk
            elif (
                chunk.level >= self.level
                and self.stream in (None, chunk.stream)
                and self.cell in (None, chunk.cell)
                and (self.ranks is None or chunk.rank == NO_RANK or chunk.rank in self.ranks)
            ):
                lines = zip(chunk.lines(), COLOUR.sub("", chunk.text).split("\n"), strict=False)
                if text := "".join([f"{line}\n" for line, plain in lines if pattern.search(plain)]):
                    yield chunk._replace(text=text)


_JSON_NAMES = ("ranks", "level", "stream", "cell", "text", "isRegex")


class Tail:
    """The first batch has the log's recent lines and, before those, older ones that pass a filter."""

    def __init__(self, folder: Path, older: Filter) -> None:
        self.number = 0
        """Of the next batch."""
        self._folder, self._older = folder, older
        self._reader, self._timeline = LogReader(folder), Timeline()
        self._is_partial = False

    def next_batch(self) -> dict[str, Any] | None:
        """None if nothing is new."""
        if self.number == 0:
            chunks = self._read_older() + self._reader.read(RECENT_BYTES)
        else:
            chunks = self._skip_if_behind() + self._reader.read(BATCH_BYTES)
            if not chunks:
                return None
        settled = self._timeline.add(chunks)
        self.number += 1
        return {
            "number": self.number - 1,
            "settled": settled,
            "open": self._timeline.open,
            "isPartial": self._is_partial,
        }

    def _read_older(self) -> list[Chunk]:
        recent = LogReader(self._folder)
        recent.skip_to_last(RECENT_BYTES)
        self._is_partial = recent.position > 0
        if self._older.is_empty or not self._is_partial:
            self._reader = recent
            return []
        found: deque[Chunk] = deque()
        size, which, last_time = 0, "the lines", 0.0
        try:
            while (left := recent.position - self._reader.position) > 0:
                if not (chunks := self._reader.read(min(left, BATCH_BYTES))):
                    break
                last_time = chunks[-1].time
                for chunk in self._older.select(chunks):
                    found.append(chunk)
                    size += len(chunk.text)
                while size > RECENT_BYTES and len(found) > 1:
                    size, which = size - len(found.popleft().text), "the last lines"
        except re.error as error:  # The browser's dialect is a little wider.
            self._reader = recent
            return [_notice(0.0, f"older lines were not searched, as Python rejects the pattern: {error}")]
        return [*found, _notice(last_time, f"up to here, only {which} that matched the search were loaded")]

    def _skip_if_behind(self) -> list[Chunk]:
        """Nothing tells a widget that its browser is falling behind, so the rate has to be bounded here."""
        before = self._reader.position
        self._reader.skip_to_last(MOST_BEHIND_BYTES)
        if self._reader.position == before:
            return []
        self._reader.skip_to_last(BATCH_BYTES)
        self._is_partial = True
        size, chunks = self._reader.position - before, self._reader.read(BATCH_BYTES)
        text = f"{size / 1e6:,.0f} MB came too fast to show, and are only in the log"
        return [_notice(chunks[0].time - 0.001 if chunks else time.time(), text), *chunks]


def _notice(when: float, text: str) -> Chunk:
    return Chunk(when, NO_RANK, NOTICE, logging.INFO, 0, "", f"... {text}\n")
