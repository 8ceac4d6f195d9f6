"""Finding the main thread's frames, and telling the user's from ours and from libraries' by their file."""

import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())

_hidden: tuple[str, ...] = (_PACKAGE,)


def main_thread_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def hide(*folders: str) -> None:
    """Count more code as ours, in this process."""
    global _hidden
    _hidden += tuple(folder + os.sep for folder in folders)


def is_runtime(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def is_hidden(filename: str) -> bool:
    return filename.startswith(_hidden)


def is_standard(filename: str) -> bool:
    return filename.startswith(_STANDARD) and not filename.startswith(_INSTALLED)


def is_installed(filename: str) -> bool:
    return filename.startswith(_INSTALLED)


def is_users(filename: str) -> bool:
    return not filename.startswith((*_hidden, *_STANDARD, *_INSTALLED))


def visibility(filenames: Iterable[str]) -> Iterator[bool]:
    """For a stack, outermost first: which frames to show. Ours are left out, with the standard code they call."""
    is_ours = True
    for position, filename in enumerate(filenames):
        is_entry = position == 0 and filename == "<string>"
        is_ours = is_entry or is_hidden(filename) or (is_ours and is_standard(filename))
        yield not is_ours
