"""Telling which objects on different ranks are the same one: they were made by the same cell, in the same order."""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

Name = tuple[Hashable, int, int]

_stamps: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
_order = itertools.count()

cell = 0
"""The number of the cell that is running."""


def stamp(instance: object) -> None:
    _stamps[instance] = (cell, next(_order))


def stamp_instances(kind: type[Any]) -> None:
    construct = kind.__init__

    @functools.wraps(construct)
    def stamping(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        stamp(self)

    kind.__init__ = stamping


def instances(*kinds: type) -> list[Any]:
    """All live instances. The fork server's objects are frozen, so only the user's are searched."""
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def by_name[T](objects: Iterable[T], describe: Callable[[T], Hashable]) -> dict[Name, T]:
    """Name objects by their description and cell, counting alike ones from the newest."""
    named: dict[Name, T] = {}
    for each in sorted(objects, key=lambda each: _stamps.get(each, (0, 0)), reverse=True):
        description, made_in = describe(each), _stamps.get(each, (0, 0))[0]
        age = next(age for age in itertools.count() if (description, made_in, age) not in named)
        named[description, made_in, age] = each
    return named
