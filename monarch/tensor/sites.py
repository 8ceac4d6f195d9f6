"""The client's stack for each operation, which a rank puts in its report if the operation fails."""

import os
import traceback
from types import CodeType, FrameType

import torch

from monarch.runtime import frames

_MOST_FRAMES = 6
_MOST_SITES = 20_000
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING, _LIBRARY, _USERS = range(3)


class _Kinds(dict[str, int]):
    def __missing__(self, filename: str) -> int:
        is_plumbing = frames.is_hidden(filename) or frames.is_standard(filename) or is_torch(filename)
        return self.setdefault(
            filename, _PLUMBING if is_plumbing else _USERS if frames.is_users(filename) else _LIBRARY
        )


_kinds = _Kinds()
_sites: dict[tuple[int, ...], tuple[str, list[CodeType]]] = {}
"""Each holds its code objects, so that their ids stay theirs."""


def is_torch(filename: str) -> bool:
    return filename.startswith(_TORCH)


def site_of(frame: FrameType | None) -> str:
    """The user's innermost frames, with the libraries that they call. Each distinct stack is formatted once."""
    shown: list[FrameType] = []
    key: list[int] = []
    inner_kind = _LIBRARY
    while frame is not None:
        code = frame.f_code
        if kind := _kinds[code.co_filename]:
            if kind < inner_kind:
                break
            inner_kind = kind
            shown.append(frame)
            key += (id(code), frame.f_lasti)
            if code.co_name == "<module>" or len(shown) == _MOST_FRAMES:
                break
        frame = frame.f_back
    site = _sites.get(place := tuple(key))
    if site is None:
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        stack = traceback.StackSummary.extract((each, each.f_lineno) for each in reversed(shown))
        site = _sites[place] = ("".join(stack.format()), [each.f_code for each in shown])
    return site[0]
