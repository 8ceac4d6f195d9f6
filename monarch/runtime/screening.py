"""Refusing a malformed message before a process stores any of it, and then trips over it at a later time."""

import functools
from collections.abc import Callable
from typing import Any

from monarch.runtime.messages import Message, NewLog

_TESTS: dict[object, Callable[[Any], bool]] = {
    str: lambda value: isinstance(value, str),
    str | None: lambda value: isinstance(value, str | None),
    int: lambda value: isinstance(value, int),
    float: lambda value: isinstance(value, int | float),
    NewLog: lambda value: isinstance(value, NewLog),
    tuple[str, ...]: lambda value: isinstance(value, tuple) and all(isinstance(each, str) for each in value),
    tuple[int, ...]: lambda value: isinstance(value, tuple) and all(isinstance(each, int) for each in value),
}


def require_well_formed(message: Message) -> None:
    """Of its addresses, names and numbers."""
    kind: type = type(message)
    for (name, test), value in zip(_tests_for(kind), message, strict=True):
        if test and not test(value):
            raise TypeError(f"{kind.__name__}.{name} cannot be {value!r:.100}")


@functools.cache
def _tests_for(kind: type) -> list[tuple[str, Callable[[Any], bool] | None]]:
    # A reason is the user's, and is only ever shown.
    return [(name, None if name == "reason" else _TESTS.get(hint)) for name, hint in kind.__annotations__.items()]
