"""Where a cell has started threads and jobs, and how many. Ranks that fail at different places differ in that."""

import dataclasses
import sys
import traceback
from collections.abc import Collection, Iterable, Mapping

from monarch.runtime import frames

Site = tuple[tuple[str, int], ...]
"""A stack, in terms that are the same on every host."""


@dataclasses.dataclass
class Order:
    """What one site has started, and all that those start in turn."""

    count: int = 0
    is_doubted: bool = False
    """Some rank lacks its counterpart, so it would pair with the work of a later cell."""


_orders: dict[Site, Order] = {}
_period: int | None = None


def begin(period: int) -> None:
    """A period ends whenever the ranks are known to be in step."""
    global _period
    if period != _period:
        _period = period
        _orders.clear()


def place() -> Order:
    """From the cell's thread."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    site = tuple((each.f_code.co_name, each.f_lasti) for each in stack if not frames.is_hidden(each.f_code.co_filename))
    order = _orders.setdefault(site, Order())
    order.count += 1
    return order


def counts() -> dict[Site, int]:
    return {site: order.count for site, order in _orders.items()}


def unequal(by_rank: Collection[Mapping[Site, int]]) -> set[Site]:
    return {site for own in by_rank for site, count in own.items() if any(each.get(site) != count for each in by_rank)}


def doubt(sites: Iterable[Site]) -> None:
    for site in _orders.keys() & sites:
        _orders[site].is_doubted = True
