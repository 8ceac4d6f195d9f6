"""Turning users' values into a pickle and its out-of-band buffers, and back."""

import io
import pickle
import sys
from collections.abc import Collection
from types import CodeType
from typing import Any

import cloudpickle

from monarch.runtime import definitions
from monarch.runtime.tensors import Span, TensorReducer

_SCALARS = frozenset({type(None), bool, int, float})


class Payload:
    """A serialised value. Until it is sent, its buffers are the value's own memory.

    A payload can be part of another, for a receiver that wants to choose when and how to load it.
    """

    __slots__ = ("buffers", "stream")

    def __init__(self, stream: bytes | memoryview, buffers: Collection[memoryview | Span] = ()) -> None:
        self.stream = stream
        self.buffers = buffers

    def load(self, arrival: definitions.Arrival | None = None) -> Any:
        if arrival is None:
            return pickle.loads(self.stream, buffers=self.buffers)
        previous = definitions.arrival.set(arrival)
        try:
            return self.load()
        finally:
            definitions.arrival.reset(previous)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [self.stream, *self.buffers]
        return _nested, tuple(part if isinstance(part, Span) else pickle.PickleBuffer(part) for part in parts)


def dump(value: Any, *, to_cpu: bool = False, receiver_has: Collection[str] = ()) -> Payload:
    """Serialise a value. `receiver_has` holds the ids of definitions that need not be sent."""
    if type(value) in _SCALARS:
        return Payload(pickle.dumps(value, 5))
    stream = io.BytesIO()
    buffers = _Buffers()
    _Pickler(stream, buffers, to_cpu, receiver_has).dump(value)
    return Payload(stream.getvalue(), buffers.parts)


def dump_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
    if not kwargs and _SCALARS.issuperset(map(type, args)):
        return Payload(pickle.dumps((args, kwargs), 5))
    return dump((args, kwargs))


class _Buffers:
    """Collects out-of-band buffers. A span stands in the pickle as an empty one, as its size is not yet known."""

    def __init__(self) -> None:
        self.parts: list[memoryview | Span] = []
        self.next_span: Span | None = None

    def add(self, buffer: pickle.PickleBuffer) -> None:
        self.parts.append(self.next_span or buffer.raw())
        self.next_span = None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: _Buffers, to_cpu: bool, receiver_has: Collection[str]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.add)
        self._buffers = buffers
        self._receiver_has = receiver_has
        self._tensors = TensorReducer(to_cpu) if hasattr(sys.modules.get("torch"), "TypedStorage") else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Span:
            self._buffers.next_span = value
            return _same, (pickle.PickleBuffer(bytearray()),)
        if type(value) is CodeType:
            return definitions.reduce_code(value)
        if self._tensors and (reduced := self._tensors.reduce(value)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        return reduced if reduced is NotImplemented else definitions.reduce(value, reduced, self._receiver_has)


def _same(span: Span) -> Span:
    return span


def _nested(stream: memoryview, *buffers: memoryview | Span) -> Payload:
    return Payload(stream, buffers)
