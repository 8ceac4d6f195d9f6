"""Stacks and tracebacks, as the user should see them: their own code and their libraries', never ours."""

import asyncio
import itertools
import linecache
import os
import re
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType

import IPython

from monarch.runtime.frames import hide, is_hidden, is_users, visibility
from monarch_kernel.protocol import Frame

_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
# `torch.compiler.disable` wraps our collectives and hooks in a function of this file.
_WRAPPER = os.path.join("torch", "_dynamo", "eval_frame.py")

hide(os.path.dirname(__file__), os.path.dirname(IPython.__file__))


def is_left_out(filename: str) -> bool:
    """From a traceback. The event loop is there only because we run a cell's `await` in one."""
    return is_hidden(filename) or filename.endswith((asyncio.base_events.__file__, asyncio.events.__file__, _WRAPPER))


def visible(places: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """Frames from (file, line, function), outermost first. What ours call, such as a queue, is left out too."""
    stack = [place for place in places if not place[0].endswith(_WRAPPER)]
    shown = itertools.compress(stack, visibility(filename for filename, _, _ in stack))
    return tuple(Frame(file, line, function, linecache.getline(file, line).strip()) for file, line, function in shown)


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
