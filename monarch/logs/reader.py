"""Reading a log, while it is being written or afterwards."""

import contextlib
import logging
import re
import time
from bisect import bisect_right
from itertools import compress, count, groupby, repeat
from pathlib import Path

from monarch.logs import format
from monarch.logs.format import HEADER_START, NO_RANK, NOTICE, Chunk

COLOUR = re.compile(r"\x1b\[[0-9;]*m")

_NOTICE_HEADER = re.compile(rf"\n{HEADER_START}(\S+ {NO_RANK} {NOTICE} .*)\n(.*\n)")


class LogReader:
    """With a `pattern`, it reads only the lines in which that is found, and the log's notices."""

    def __init__(self, folder: Path, pattern: re.Pattern[str] | None = None) -> None:
        self._folder, self._pattern = folder, pattern
        self.position = 0
        """How many bytes of the log are behind it."""
        self._header = ""
        """Of the lines at `position`, with its newline."""

    def skip_to_last(self, size: int) -> None:
        """Go on from the first chunk that begins within the last `size` bytes."""
        if starts := format.segment_starts(self._folder):
            with contextlib.suppress(FileNotFoundError):
                end = starts[-1] + format.segment_path(self._folder, starts[-1]).stat().st_size
                if end - size > self.position:
                    self.position, self._header = end - size, ""

    def read(self, max_bytes: int = 4 << 20) -> list[Chunk]:
        """What is new, from about `max_bytes` of the log. It is empty only at the end, and never waits."""
        while starts := format.segment_starts(self._folder):
            if self.position < starts[0]:
                size, self.position = starts[0] - self.position, starts[0]
                text = f"... {size / 1e6:,.1f} MB of older lines were deleted, as the log was full\n"
                return [Chunk(time.time(), NO_RANK, NOTICE, logging.WARNING, 0, "", text)]
            at = bisect_right(starts, self.position) - 1
            if text := self._take(starts[at], max_bytes):
                if chunks := self._parse(text):
                    return chunks
            elif at + 1 < len(starts):
                self.position = starts[at + 1]
            else:
                break
        return []

    def _take(self, start: int, max_bytes: int) -> str:
        try:
            with open(format.segment_path(self._folder, start), "rb") as segment:
                segment.seek(self.position - start)
                data = segment.read(max_bytes) + segment.readline()
        except FileNotFoundError:  # It has just been trimmed.
            return ""
        data = data[: data.rfind(b"\n") + 1]
        self.position += len(data)
        return data.decode(errors="replace")

    def _parse(self, text: str) -> list[Chunk]:
        text = self._header + text
        if (last := text.rfind(HEADER_START)) < 0:
            return []
        self._header = text[last : text.index("\n", last) + 1]
        text = text[text.index(HEADER_START) :]
        if self._pattern:
            return _search(text, self._pattern)
        parts = (part.partition("\n") for part in text.split(HEADER_START))
        return [chunk for header, _, lines in parts if lines and (chunk := _decode(header, lines))]


def _decode(header: str, lines: str) -> Chunk | None:
    try:
        return format.decode(header, lines)
    except ValueError:  # The disk filled in the middle of it. A notice follows.
        return None


def _search(text: str, pattern: re.Pattern[str]) -> list[Chunk]:
    """Every loop over all lines runs in C. A slow job's log has a header for each."""
    lines = text[:-1].split("\n")
    plain = COLOUR.sub("", text[:-1]).split("\n") if "\x1b" in text else lines
    found = [at for at in compress(count(), map(pattern.search, plain)) if not lines[at].startswith(HEADER_START)]
    headers = list(compress(count(), map(str.startswith, lines, repeat(HEADER_START)))) if found else []
    chunks = [
        _decode(lines[headers[after - 1]][1:], "".join([f"{lines[at]}\n" for at in group]))
        for after, group in groupby(found, lambda at: bisect_right(headers, at))
    ]
    notices = [format.decode(*notice) for notice in _NOTICE_HEADER.findall(f"\n{text}")]
    matches = [chunk for chunk in chunks if chunk and chunk.stream != NOTICE]
    return sorted(notices + matches, key=lambda chunk: chunk.time) if notices else matches
