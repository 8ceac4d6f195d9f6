"""Streams, and borrowing a tensor from one for another."""

import weakref
from typing import Any, Self

import torch

from monarch.tensor.activation import Activation
from monarch.tensor.state import active
from monarch.tensor.storage import Storage, check, wrap


class Stream:
    """A sequence of operations. A tensor belongs to the stream that made it, and others must borrow it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def activate(self) -> Activation[Self]:
        return Activation("stream", as_held(self), self)

    def borrow(self, tensor: torch.Tensor, mutable: bool = False) -> tuple[Any, Borrow]:
        """An alias of a tensor for use in this stream, and the borrow, which must be ended.

        Meanwhile, neither side may change the tensor. With `mutable` this side may, and the other may not read it.
        """
        lent: Any = tensor
        check("borrow", [lent], [0] if mutable else [], any_stream=True)
        lender: Storage = lent._held
        alias = Storage(lender.mesh, as_held(self), lender.nbytes, lender)
        alias.is_read_only, alias.is_plain = not mutable, False
        lender.known, lender.is_plain, lender.aliases = None, False, weakref.WeakSet([alias, *lender.aliases])
        return wrap(alias, lent._layout), Borrow(alias)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


class Borrow:
    def __init__(self, alias: Storage) -> None:
        self._alias = alias

    def drop(self) -> None:
        """End the borrow. The alias and its views can no longer be used."""
        end_borrow(self._alias)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.drop()


DEFAULT = Stream("main")


def get_active_stream() -> Stream:
    return active.stream or DEFAULT


def as_held(stream: Stream) -> Stream | None:
    return None if stream is DEFAULT else stream


def end_borrow(alias: Storage) -> None:
    if (lender := alias.lender) is None:
        return
    if alias.aliases:
        raise RuntimeError("This borrow cannot end yet: its alias is borrowed in turn. Drop that borrow first.")
    alias.dropped, alias.lender = "its borrow has ended", None
    lender.aliases = weakref.WeakSet(each for each in lender.aliases if each is not alias)
