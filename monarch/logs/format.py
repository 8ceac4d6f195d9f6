"""What a log is made of, and how that is stored. `docs/logs.md` describes the files.

Users keep these files, so every later version must still read this one.
"""

import os
from pathlib import Path
from typing import NamedTuple

VERSION = 1
DESCRIPTION = "log.json"
HEADER_START = "\x1e"

NOTICE, STDOUT, STDERR, TRACE, DISPLAY = range(5)
"""The streams. NOTICE is the log's own remarks. TRACE is only stored, and DISPLAY is only shown."""

NO_RANK = -1


class Chunk(NamedTuple):
    """Lines that one rank wrote at about one time."""

    time: float
    rank: int
    stream: int
    level: int
    cell: int
    """0 if no cell wrote them."""
    origin: str
    """The name of the actor that wrote them, if one did."""
    text: str
    """Whole lines, each with its newline."""

    def lines(self) -> list[str]:
        return self.text[:-1].split("\n")


def encode(chunk: Chunk) -> str:
    time, rank, stream, level, cell, origin, text = chunk
    origin, text = " ".join(origin.split()), text.replace(HEADER_START, "\N{SYMBOL FOR RECORD SEPARATOR}")
    return f"{HEADER_START}{time:.3f} {rank} {stream} {level} {cell} {origin}\n{text}"


def decode(header: str, text: str) -> Chunk:
    """`header` is without its first character."""
    time, rank, stream, level, cell, origin = header.split(" ", 5)
    return Chunk(float(time), int(rank), int(stream), int(level), int(cell), origin, text)


def segment_path(folder: Path, start: int) -> Path:
    """A segment is named by the bytes that came before it, which records how much has been trimmed."""
    return folder / f"{start:015d}.log"


def segment_starts(folder: Path) -> list[int]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError, NotADirectoryError:  # The log could not be made, or has expired.
        return []
    return sorted(int(name[:-4]) for name in names if name.endswith(".log") and name[:-4].isdigit())
