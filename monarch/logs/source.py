"""One proc's output, as the agent turns it from bytes into chunks of lines."""

import time

from monarch.logs import tags
from monarch.logs.format import DISPLAY, STDERR, STDOUT
from monarch.logs.lines import LineCutter
from monarch.logs.tags import BEGIN_CELL, PLAIN_LEVELS, Tag
from monarch.runtime.messages import Unfinished

Written = tuple[float, Tag, str]

_LONGEST_ROW = 300


class Source:
    def __init__(self) -> None:
        self._cells = {STDOUT: 0, STDERR: 0}
        self._cutters: dict[Tag, LineCutter] = {}
        self._displays: dict[tuple[Tag, int], bytearray] = {}
        self._written: list[Written] = []

    @property
    def is_settling(self) -> bool:
        return any(cutter.is_settling for cutter in self._cutters.values())

    def feed(self, descriptor: int, data: bytes) -> None:
        for tag, part in tags.unwrap(data):
            tag = tag or Tag(descriptor, PLAIN_LEVELS[descriptor], self._cells[descriptor], "")
            if tag.stream == BEGIN_CELL:
                self._cells[descriptor] = tag.cell
                continue
            self._keep_in_order(tag, descriptor)
            if tag.stream == DISPLAY:
                self._feed_display(tag, descriptor, part)
            else:
                cutter = self._cutters.pop(tag, None) or LineCutter()
                self._add(tag, cutter.feed(part))
                if not cutter.is_empty or cutter.was_cut:
                    self._cutters[tag] = cutter

    def settle(self) -> None:
        for tag, cutter in self._cutters.items():
            self._add(tag, cutter.settle())

    def end_cell(self) -> None:
        ended, self._cells = set(self._cells.values()) - {0}, dict.fromkeys(self._cells, 0)
        self._cutters = {tag: cutter for tag, cutter in self._cutters.items() if not cutter.is_empty}
        for tag, cutter in self._cutters.items():
            if tag.cell in ended:
                self._add(tag, cutter.finish())

    def finish(self) -> None:
        for tag, cutter in self._cutters.items():
            self._add(tag, cutter.finish())

    def take(self) -> list[Written]:
        written, self._written = self._written, []
        return written

    def unfinished(self) -> Unfinished:
        rows = ((tag.cell, row) for tag, cutter in self._cutters.items() for row in cutter.unfinished())
        return [(cell, row[:_LONGEST_ROW]) for cell, row in rows]

    def _keep_in_order(self, tag: Tag, descriptor: int) -> None:
        """An author that goes on to a record or a display is not in the middle of drawing."""
        for other, cutter in self._cutters.items():
            if other != tag and (other.stream, other.cell, other.origin) == (descriptor, tag.cell, tag.origin):
                self._add(other, cutter.settle(0))

    def _add(self, tag: Tag, text: str) -> None:
        if text:
            self._written.append((time.time(), tag, text))

    def _feed_display(self, tag: Tag, descriptor: int, data: bytes) -> None:
        """A display runs from a carriage return to a newline. Stop can leave one without its end.

        It has no level, so that field tells which descriptor it came by.
        """
        held = self._displays.pop((tag, descriptor), bytearray())
        held += data
        if b"\n" in data:
            *whole, held = held.split(b"\n")
            text = "".join(line.rpartition(b"\r")[2].decode(errors="replace") + "\n" for line in whole)
            self._add(tag._replace(level=descriptor), text)
        if held:
            self._displays[tag, descriptor] = held
