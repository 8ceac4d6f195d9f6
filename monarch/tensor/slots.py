"""Pickling values that hold distributed tensors, however deep, so that whoever loads them supplies real ones."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from monarch.runtime.serialize import Payload
from monarch.runtime.tensors import Span

TENSOR, GROUP = range(2)

Found = tuple[list[Any], list[Any]]
"""The distributed tensors in a value, and its process groups."""

_found: ContextVar[Found | None] = ContextVar("found", default=None)
_supplied: ContextVar[tuple[Sequence[Any], Sequence[Any]]] = ContextVar("supplied")


def collect(dump: Callable[[], Payload]) -> tuple[Payload, list[Any], list[Any]]:
    """What `dump` pickles, with slots in place of its distributed tensors and process groups, and those."""
    found: Found = ([], [])
    previous = _found.set(found)
    try:
        return dump(), *found
    finally:
        _found.reset(previous)


def reduce(kind: int, value: object, is_trainable: bool | None = None) -> tuple[Any, ...] | None:
    """For `__reduce__`. None, unless this is within `collect`. Only a parameter says if it `is_trainable`."""
    if (found := _found.get()) is None:
        return None
    found[kind].append(value)
    return _fill, (kind, len(found[kind]) - 1, is_trainable)


def load(payload: Payload, tensors: Sequence[Any], groups: Sequence[Any] = ()) -> Any:
    previous = _supplied.set((tensors, groups))
    try:
        return payload.load()
    finally:
        _supplied.reset(previous)


def snapshot(payload: Payload) -> Payload:
    """A payload that shares no memory with the value that it was made from, or with what is loaded from that."""
    buffers: list[memoryview | Span] = []
    for buffer in payload.buffers:
        if isinstance(buffer, Span):
            buffers.append(copy := Span.allocate(buffer.start, buffer.stop - buffer.start))
            copy.view()[:] = buffer.view()
        else:
            buffers.append(memoryview(bytearray(buffer)))
    return Payload(payload.stream, buffers)


def contents(payload: Payload) -> list[bytes]:
    return [
        bytes(payload.stream),
        *(bytes(each.view() if isinstance(each, Span) else each) for each in payload.buffers),
    ]


def size_of(payload: Payload) -> int:
    return sum(each.stop - each.start if isinstance(each, Span) else len(each) for each in payload.buffers)


def _fill(kind: int, index: int, is_trainable: bool | None) -> Any:
    value = _supplied.get()[kind][index]
    return value if is_trainable is None else torch.nn.Parameter(value, is_trainable)
