"""The ways in which the Python API takes ranks."""

from collections.abc import Iterable

from monarch.runtime import selector
from monarch.runtime.selector import Selector, SelectorError
from monarch.runtime.shape import Extent
from monarch_kernel.errors import MonarchError

Ranks = int | str | Iterable[int] | Selector | None
"""A rank, some ranks, a selector such as "0-3,6", or None for all."""


def select(ranks: Ranks, extent: Extent) -> tuple[tuple[int, ...], bool]:
    """The ranks, and whether they were given as one number."""
    if ranks is None:
        return tuple(range(extent.nelements)), False
    is_list = not isinstance(ranks, int | str | Selector)
    try:
        if not isinstance(ranks, Selector):
            ranks = selector.parse(str(ranks) if isinstance(ranks, int | str) else ",".join(map(str, ranks)))
        return tuple(ranks.resolve(extent)), ranks.is_number and not is_list
    except SelectorError as error:
        raise MonarchError(str(error)) from None
