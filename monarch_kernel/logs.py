"""Finding the log that the user means, and turning their filters into a query."""

import logging
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, repeat

from monarch.logs import catalog, format, store
from monarch.logs.catalog import Log
from monarch.logs.query import Query
from monarch.logs.terminal import kernel_shell, write
from monarch.runtime.shape import Extent
from monarch_kernel.errors import MonarchError
from monarch_kernel.selection import Ranks, select

_MOST_NAMED = 12
# JupyterLab draws this much in seconds. Three times as much takes it minutes, and it loses its connection.
_MOST_BYTES, _MOST_LINES = 4_000_000, 100_000
_TAIL_LINES, _TAIL_WIDTH = 20, 2000
# Jupyter's server drops output above 3 MB in 3 s.
_BURST_BYTES, _PAUSE_SECONDS = 2_250_000, 3.1


def find(name: str) -> Log:
    """The log of the running mesh with that name, or else of the latest one. A script's is named after it."""
    logs, wanted = catalog.stored(), name.strip().casefold()
    matches = [log for log in logs if wanted in (log.name.casefold(), log.folder.name.casefold())]
    matches = matches or [log for log in logs if _script_of(log) == wanted.removesuffix(".py")]
    if not matches:
        names = list(dict.fromkeys(log.name for log in logs))[:_MOST_NAMED]
        known = f"The latest are: {', '.join(names)}." if names else "You have none."
        raise MonarchError(
            f"There is no log named {name!r}. {known} A log lasts {store.KEPT_DAYS} days, if anything was printed."
        )
    running = [log for log in matches if store.is_being_written(log.folder)]
    if len(running) > 1:
        raise MonarchError(f"{name!r} fits several meshes. Name one: {', '.join(log.name for log in running)}.")
    log = (running or matches)[0]
    if log.version > format.VERSION:
        raise MonarchError(f"The log {log.name} was written by a later version. Upgrade monarch-notebook to read it.")
    return log


def query_for(log: Log, ranks: Ranks, level: int | str | None, cell: int | str | None, grep: str | None) -> Query:
    try:
        pattern = None if grep is None else re.compile(grep)
    except (re.error, OverflowError, RecursionError) as error:
        advice = "To match a character such as `[` or `(` itself, put a backslash before it."
        raise MonarchError(f"{grep!r} is not a regular expression: {error}. {advice}") from None
    return Query(frozenset(select(ranks, Extent.of(log.sizes.items()))[0]), _level(level), _cell(cell), pattern)


def describe_if_ended(log: Log) -> str:
    if store.is_being_written(log.folder):
        return ""
    started = time.strftime("%Y-%m-%d at %H:%M", time.localtime(log.started))
    return f"The mesh {log.name}, which was started on {started}, has ended.\n"


def show_text(log: Log, texts: Iterable[str]) -> None:
    is_empty = True
    for descriptor, text in _for_notebook(log, texts) if kernel_shell() else zip(repeat(format.STDOUT), texts):
        write(descriptor, text)
        is_empty = is_empty and not text
    if is_empty:
        write(format.STDERR, "The log has no such lines.\n")


def _for_notebook(log: Log, texts: Iterable[str]) -> Iterator[tuple[int, str]]:
    """As much as a browser can draw, slowly enough that nothing is dropped, and then the count and the last lines."""
    lines = (line for text in texts for line in text.split("\n")[:-1])
    burst: list[str] = []
    total = unpaused = 0
    for line in islice(lines, _MOST_LINES):
        size = len(line.encode()) + 2  # In JSON a newline takes two bytes.
        if unpaused + size > _BURST_BYTES:
            yield format.STDOUT, "".join(burst)
            time.sleep(_PAUSE_SECONDS)
            burst, unpaused = [], 0
        burst.append(f"{line}\n")
        total, unpaused = total + size, unpaused + size
        if total > _MOST_BYTES:
            break
    yield format.STDOUT, "".join(burst)
    tail = deque(enumerate(lines), _TAIL_LINES)
    if tail and (count := tail[0][0]):
        notice = f"... {count:,} line{'s' * (count > 1)} left out, as more would freeze the page."
        advice = "Choose fewer with --ranks, --cell, --level or --grep, or save the whole log"
        yield format.STDERR, f"{notice} {advice}: !monarch logs {log.folder.name} > log.txt\n"
    yield format.STDOUT, "".join(f"{line[:_TAIL_WIDTH]}{'...' * (len(line) > _TAIL_WIDTH)}\n" for _, line in tail)


def _script_of(log: Log) -> str | None:
    script = re.fullmatch(r"(\w+)-\d{2,}(\.\d+)?", log.name)
    return script[1].casefold() if script else None


def _level(level: int | str | None) -> int:
    name = str(level or 0).strip().upper()
    if (number := int(name[:9]) if name.isdecimal() else logging.getLevelNamesMapping().get(name)) is None:
        raise MonarchError(f"There is no level {level!r}. Choose debug, info, warning, error or critical, or a number.")
    return number


def _cell(cell: int | str | None) -> int | None:
    if cell is None:
        return None
    if not (number := re.fullmatch(r"(?i)\s*(?:in)?\s*\[?\s*([0-9]{1,9})\s*\]?:?\s*", str(cell))):
        raise MonarchError(f"A cell is chosen by the number beside it, such as 3, not by {cell!r}.")
    return int(number[1])
