"""Moving variables between a kernel's namespace and a rank's. This module imports neither torch nor IPython."""

import functools
import types
from collections.abc import Collection, Mapping
from typing import Any

from monarch.runtime import definitions
from monarch.runtime.definitions import Arrival
from monarch.runtime.errors import summarize
from monarch.runtime.serialize import Delivery, HeldElsewhere, Payload, dump
from monarch_kernel.errors import MonarchError

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
DEFINITIONS = (type, types.FunctionType)


def serialize(values: Mapping[str, Any], receiver_has: Collection[str] = (), to: Delivery | None = None) -> Payload:
    """All in one pickle, so that variables that share objects or storage go on sharing them.

    Each of the ranks that they go `to` gets its own shard of a distributed tensor.
    """
    try:
        return dump(dict(values), to_cpu=True, receiver_has=receiver_has)
    except Exception as error:  # Pickling runs user code.
        if to and isinstance(error, HeldElsewhere):
            return _hand_over(error, values, to)
        culprit = next(iter(values)) if len(values) == 1 else None
        if culprit is None:
            for name, value in values.items():
                serialize({name: value}, receiver_has)
        raise MonarchError(f"`{culprit or ', '.join(values)}` cannot be pickled ({summarize(error)}).") from None


def _hand_over(held: HeldElsewhere, values: Mapping[str, Any], to: Delivery) -> Payload:
    try:
        return held.hand_over(functools.partial(serialize, values), to)
    except TypeError as error:
        raise MonarchError(f"{error} `--ranks` selects the ranks that have it.") from None


def deserialize(payload: Payload, arrival: Arrival) -> dict[str, Any]:
    try:
        values: dict[str, Any] = payload.load(arrival)
        return values
    except Exception as error:  # So does unpickling.
        raise MonarchError(f"it cannot be unpickled ({summarize(error)}).") from None


def look_up(namespace: Mapping[str, Any], path: str) -> Any:
    """A variable, or an attribute of one, as in `model.module`."""
    name, *attributes = path.split(".")
    if name not in namespace:
        raise MonarchError(f"`{name}` is not defined.")
    try:
        return functools.reduce(getattr, attributes, namespace[name])
    except AttributeError as error:
        raise MonarchError(f"`{path}` is not defined ({error}).") from None


def split(name: str, value: Any, count: int) -> list[Any]:
    """Cut a value along its first axis. The first parts are one longer if it does not divide."""
    try:
        size, extra = divmod(len(value), count)
        edges = [part * size + min(part, extra) for part in range(count + 1)]
        return [value[edges[part] : edges[part + 1]] for part in range(count)]
    except TypeError, KeyError, IndexError:
        kind = type(value).__name__
        raise MonarchError(f"`{name}` cannot be scattered: this {kind} has no first axis to slice.") from None


def classes_in(namespace: Mapping[str, Any]) -> list[type]:
    return [
        value
        for name, value in list(namespace.items())
        if issubclass(type(value), type) and value.__module__ == "__main__" and value.__qualname__ == name
    ]


def share_new_classes(namespace: Mapping[str, Any], before: Collection[type], token: str) -> None:
    """Make the classes that one cell has defined in several processes count as the same ones."""
    for each in classes_in(namespace):
        if each not in before:
            definitions.claim(each, f"{token}:{each.__qualname__}")


class Inbox:
    """Takes pushed variables into a rank's namespace, in two steps, so that a push happens everywhere or nowhere.

    A pushed function runs on the rank's live globals. Those that the rank lacks are brought from the kernel. A
    later push brings constants and definitions up to date, but never replaces anything that may hold state.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._brought: dict[str, Any] = {}
        self._staged: dict[str, Any] = {}
        self._before: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._kept: set[str] = set()

    def stage(self, payload: Payload, refresh: Collection[str]) -> list[str]:
        """Returns the globals for which the rank keeps a value that may differ from the kernel's."""
        self._before, self._kept = (dict(self._namespace), dict(self._brought)), set()
        self._staged = deserialize(payload, Arrival(False, refresh, self._namespace, self._offer))
        return sorted(self._kept - self._staged.keys())

    def finish(self, commit: bool) -> None:
        if commit:
            self._namespace.update(self._staged)
        elif self._before:
            for name in self._namespace.keys() - self._before[0].keys():
                del self._namespace[name]
            self._namespace.update(self._before[0])
            self._brought = self._before[1]
        self._staged, self._before = {}, None

    def _offer(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            own = self._namespace.get(name, self)
            if own is self or self._brought.get(name, self) is own:
                self._namespace[name] = value
                if type(value) in _SCALARS or isinstance(value, (*DEFINITIONS, types.ModuleType)):
                    self._brought[name] = value
            elif own is not value and not (type(own) is type(value) in _SCALARS and own == value):
                self._kept.add(name)
