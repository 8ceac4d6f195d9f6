"""Cutting a stream into lines, as a terminal would leave them once progress bars have stopped redrawing."""

import codecs
import re
import time
from dataclasses import dataclass

LONGEST_LINE = 1 << 20
SETTLE_SECONDS = 0.5

_MOST_ROWS = 100
_MOVES = re.compile(r"(\r|\n|\x1b\[\d{0,3}A|\x1b\[[02]?K)")


@dataclass
class _Row:
    text: str = ""
    is_drawn: bool = False
    """The cursor has come back to it, and may again."""
    is_below: bool = False
    """The cursor went up after drawing it. tqdm draws such a bar again at the top when it ends."""
    left_at: float = 0.0


class LineCutter:
    def __init__(self) -> None:
        self.was_cut = False
        """A line was ended early, so the newline that belongs to it may still come."""
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._rows = [_Row()]
        self._at = 0
        self._has_returned = False

    @property
    def is_empty(self) -> bool:
        return self._rows == [_Row()] and not self._decoder.getstate()[0]

    @property
    def is_settling(self) -> bool:
        return self._at > 0

    def unfinished(self) -> list[str]:
        return [row.text.rstrip() for row in self._rows if row.text.strip()]

    def feed(self, data: bytes) -> str:
        """Returns the lines that are now finished."""
        text = self._decoder.decode(data)
        if self.was_cut:
            text, self.was_cut = text.removeprefix("\n"), False
        is_plain = len(self._rows) == 1 and not self._rows[0].is_drawn and not self._has_returned
        may_be_a_move = not self._rows[0].text and not text.strip("\n")
        if (
            is_plain
            and not may_be_a_move
            and "\r" not in text
            and ("\x1b" not in text or not _MOVES.search(text.replace("\n", "")))
        ):
            finished, newline, self._rows[0].text = (self._rows[0].text + text).rpartition("\n")
            finished += newline
        else:
            finished = self._draw(text)
        return finished + self.finish() if len(self._rows[self._at].text) > LONGEST_LINE else finished

    def settle(self, seconds: float = SETTLE_SECONDS) -> str:
        """Returns the rows that the cursor has left for that long. Nested bars leave theirs only for a moment."""
        before = time.monotonic() - seconds
        return self._take(sum(row.left_at <= before for row in self._rows[: self._at]))

    def finish(self) -> str:
        """Returns all that is left."""
        finished = self._take(self._at)
        self._rows[0].text += self._decoder.decode(b"", final=True)
        self.was_cut = bool(self._rows[0].text)
        for row in self._rows:
            row.is_drawn = row.is_drawn or not row.text
        finished += self._take(len(self._rows))
        self._rows, self._at, self._has_returned = [_Row()], 0, False
        return finished

    def _draw(self, text: str) -> str:
        finished, rows, now = [], self._rows, time.monotonic()
        for part in filter(None, _MOVES.split(text)):
            row = rows[self._at]
            if part == "\r":
                self._has_returned = True
            elif part == "\n":
                row.left_at, self._has_returned = now, False
                self._at += 1
                if self._at == len(rows):
                    rows.append(_Row())
                if (row.text and not row.is_drawn) or self._at > _MOST_ROWS:
                    finished.append(self._take(self._at))
            elif not _MOVES.fullmatch(part):
                row.text = part if self._has_returned else row.text + part
                row.is_drawn |= self._has_returned
                row.is_below = self._has_returned = False
            elif part.endswith("A"):
                self._go_up(int(part[2:-1] or 1))
            elif self._has_returned or "2" in part:
                row.text = ""
        return "".join(finished)

    def _go_up(self, count: int) -> None:
        self._rows[self._at].is_below = True
        missing = max(0, min(count - self._at, _MOST_ROWS - len(self._rows)))
        self._rows[:0] = [_Row() for _ in range(missing)]
        start, self._at = self._at + missing, max(0, self._at + missing - count)
        for row in self._rows[self._at : start + 1]:
            row.is_drawn = True

    def _take(self, count: int) -> str:
        taken = self._rows[:count]
        del self._rows[:count]
        self._at -= count
        if any(row.is_drawn and row.text.strip() for row in taken):
            for row in self._rows:
                row.text = "" if row.is_below else row.text
        texts = (row.text.rstrip(" ") if row.is_drawn else row.text for row in taken)
        return "".join(f"{text}\n" for text, row in zip(texts, taken, strict=True) if text or not row.is_drawn)
