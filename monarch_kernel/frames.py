"""Stacks and tracebacks, as the user should see them: their own code and their libraries', never ours."""

import asyncio
import linecache
import os
import re
import site
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType

import IPython

from monarch.runtime.errors import is_runtime_file
from monarch_kernel.protocol import Frame

_HIDDEN = tuple(os.path.dirname(file) + os.sep for file in (__file__, IPython.__file__))
_EVENT_LOOP = tuple(os.path.join(os.path.dirname(asyncio.__file__), name) for name in ("base_events", "events"))
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def is_hidden(filename: str) -> bool:
    return is_runtime_file(filename) or filename.startswith(_HIDDEN) or filename.startswith(_EVENT_LOOP)


def register_source(filename: str, source: str) -> None:
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)


def visible(places: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """Frames from (file, line, function), outermost first. What ours call, such as a queue, is left out too."""
    frames: list[Frame] = []
    is_ours = True
    for filename, number, function in places:
        is_ours = is_hidden(filename) or (is_ours and filename.startswith((*_LIBRARIES, "<string>")))
        if not is_ours:
            frames.append(Frame(filename, number, function, linecache.getline(filename, number).strip()))
    return tuple(frames)


def stack_of(frame: FrameType) -> tuple[Frame, ...]:
    return _from_walk(reversed(list(traceback.walk_stack(frame))))


def stack_of_error(error: BaseException) -> tuple[Frame, ...]:
    return _from_walk(traceback.walk_tb(error.__traceback__))


def _from_walk(walk: Iterable[tuple[FrameType, int]]) -> tuple[Frame, ...]:
    return visible((frame.f_code.co_filename, number or 0, frame.f_code.co_name) for frame, number in walk)


def parse_dump(dump: str, thread: int) -> tuple[Frame, ...]:
    """One thread's stack, from the last of the dumps that `faulthandler` has written."""
    _, found, rest = dump.rpartition(f"hread 0x{thread:016x}")
    matches = map(_DUMPED_FRAME.fullmatch, rest.partition("\n\n")[0].splitlines()) if found else ()
    return visible(reversed([(match[1], int(match[2]), match[3]) for match in matches if match]))


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) and not is_hidden(filename)


def users_place(stack: Sequence[Frame]) -> Frame | None:
    """The innermost line that the user wrote."""
    return next((frame for frame in reversed(stack) if is_users(frame.filename)), None)


def describe_place(place: Frame | None, cell_filename: str | None) -> str:
    if place is None:
        return ""
    file = "" if place.filename == cell_filename else f" of {place.filename}"
    return f" on line {place.line_number}{file}" + (f": {place.text}" if place.text else "")


def format_stack(stack: Sequence[Frame]) -> str:
    return "".join(traceback.format_list(list(stack))).rstrip()
