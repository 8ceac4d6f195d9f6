"""Turning users' values into a pickle and its out-of-band buffers, and back."""

import functools
import importlib
import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from monarch.runtime import definitions
from monarch.runtime.tensors import Span, TensorReducer

_SCALARS = frozenset({type(None), bool, int, float})
_CLOUDPICKLES_REDUCERS, _REGISTERED_REDUCERS = cloudpickle.Pickler.dispatch_table.maps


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


class Delivery(NamedTuple):
    """Who is to load a payload. One that `is_urgent` must not keep them waiting, so the sender waits instead."""

    name: str
    addresses: Sequence[str]
    ranks: Sequence[int]
    is_call: bool = False
    is_urgent: bool = False


class HeldElsewhere(TypeError):
    """Pickling met a value that the receivers hold themselves. `hand_over` pickles again, knowing who they are."""

    def __init__(self, message: str, hand_over: Callable[[Callable[[], Payload], Delivery], Payload]) -> None:
        super().__init__(message)
        self.hand_over = hand_over


class NotYet(Exception):
    """Loading a payload would block an event loop. Its argument is a Future, after which it can be loaded."""


def dump(value: Any, *, to_cpu: bool = False, receiver_has: Collection[str] = (), defer_torch: bool = False) -> Payload:
    """Serialise a value. `receiver_has` holds the ids of definitions that need not be sent.

    With `defer_torch`, functions that name torch's modules import them only when they first use one.
    """
    if type(value) in _SCALARS:
        return Payload(pickle.dumps(value, 5))
    stream = io.BytesIO()
    buffers = _Buffers()
    pickler = (_DeferringPickler if defer_torch else _Pickler)(stream, buffers, to_cpu, receiver_has)
    pickler.dump(value)
    if buffers.parts and pickler.tensors:
        pickler.tensors.close_gaps()
    return Payload(stream.getvalue(), buffers.parts)


def dump_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
    if not kwargs and _SCALARS.issuperset(map(type, args)):
        return Payload(pickle.dumps((args, kwargs), 5))
    return dump((args, kwargs))


def dump_call(function: Callable[..., object], *args: object) -> Payload:
    """A payload whose value is what the function returns, or raises, when the payload is loaded."""
    return dump(Call(function, args))


def dump_error(error: Exception) -> Payload:
    return dump_call(_raise, error)


class Call:
    """Loading it calls the function."""

    def __init__(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _raise(error: Exception) -> None:
    raise error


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
        # It is looked up for every object, and a miss in cloudpickle's ChainMap costs more than pickling one.
        self.dispatch_table = {**_REGISTERED_REDUCERS, **_CLOUDPICKLES_REDUCERS}
        super().__init__(file, protocol=5, buffer_callback=buffers.add)
        self._buffers = buffers
        self._receiver_has = receiver_has
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)
        self.tensors = TensorReducer(to_cpu) if hasattr(sys.modules.get("torch"), "nn") else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Span:
            self._buffers.next_span = value
            return _same, (pickle.PickleBuffer(bytearray()),)
        if self.tensors and kind in self.tensors.kinds:
            return self.tensors.reduce(value)
        if kind is OrderedDict and not vars(value):  # A module has a dozen, and their own method is slow.
            return kind, (), None, None, iter(value.items())
        if kind is self._array:
            return _reduce_array(value)
        if kind in definitions.REDUCERS:
            return definitions.REDUCERS[kind](value)
        if kind is not FunctionType and not issubclass(kind, type):
            return NotImplemented
        reduced = definitions.take_apart(value, super().reducer_override)
        return reduced if reduced is NotImplemented else definitions.reduce(value, reduced, self._receiver_has)


class _DeferringPickler(_Pickler):
    @functools.cached_property
    def _deferred(self) -> _Imports:
        return _Imports()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch":
            return _DeferredModule, (value.__name__, self._deferred)
        return super().reducer_override(value)


class _Imports(list[str]):
    """The modules that are imported together, since a function may reach a submodule through its package."""


class _DeferredModule:
    def __init__(self, name: str, imports: _Imports) -> None:
        imports.append(name)
        vars(self).update(_name=name, _imports=imports)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._load(), attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        setattr(self._load(), attribute, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self._name,)

    def _load(self) -> ModuleType:
        while self._imports:
            importlib.import_module(self._imports.pop())
        return importlib.import_module(self._name)


def _reduce_array(array: Any) -> Any:
    """NumPy would put an array with gaps into the stream, which copies it three more times."""
    if array.flags.forc or array.dtype.hasobject:
        return NotImplemented
    widest_first = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    return NotImplemented if array.transpose(widest_first).flags.c_contiguous else array.copy().__reduce_ex__(5)


def _same(span: Span) -> Span:
    return span


def _nested(stream: memoryview, *buffers: memoryview | Span) -> Payload:
    return Payload(stream, buffers)
