"""Closing the gaps between the elements of tensors that use little of the memory that they span.

It copies with NumPy, since an active mesh would take a torch operation for its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import numpy

Dims = tuple[int, ...]

ALIGNMENT = 64
# Past these, tensors are taken to overlap.
_MOST_PAIRS = 1000
_MOST_WORK_A_PAIR = 10_000


class Layout(NamedTuple):
    """Where a tensor's elements are. `start` and `width` count bytes, and `stride` elements."""

    start: int
    width: int
    size: Dims
    stride: Dims

    def axes(self) -> list[int]:
        """Those along which the address changes, from the shortest step to the longest."""
        moving = (axis for axis, count in enumerate(self.size) if count > 1 and self.stride[axis])
        return sorted(moving, key=self.stride.__getitem__)

    def extent(self) -> int:
        return self.width * (1 + sum((count - 1) * step for count, step in zip(self.size, self.stride, strict=True)))

    def closed(self, start: int) -> Layout:
        """The axes keep their order in memory, and expanded ones stay so."""
        stride, step = list(self.stride), 1
        for axis in self.axes():
            stride[axis], step = step, step * self.size[axis]
        return Layout(start, self.width, self.size, tuple(stride))

    def may_overlap_itself(self) -> bool:
        extent = 1
        for axis in self.axes():
            if self.stride[axis] < extent:
                return True
            extent += (self.size[axis] - 1) * self.stride[axis]
        return False

    def array_in(self, memory: memoryview, origin: int) -> Any:
        axes, element = self.axes()[::-1], f"u{self.width}" if self.width <= 8 else f"V{self.width}"
        shape, steps = [self.size[axis] for axis in axes], [self.stride[axis] * self.width for axis in axes]
        return numpy.ndarray(shape, element, memory, self.start - origin, steps)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def are_apart(layouts: Sequence[Layout], memory: memoryview, origin: int) -> bool:
    """Whether no two elements share a byte. Those that did would come apart in a copy."""
    if any(layout.may_overlap_itself() for layout in layouts):
        return False
    reaching: list[tuple[int, Layout]] = []
    pairs = 0
    for layout in sorted(layouts):
        reaching = [(stop, other) for stop, other in reaching if stop > layout.start]
        if (pairs := pairs + len(reaching)) > _MOST_PAIRS:
            return False
        for _, other in reaching:
            arrays = layout.array_in(memory, origin), other.array_in(memory, origin)
            if numpy.may_share_memory(*arrays, max_work=_MOST_WORK_A_PAIR):
                return False
        reaching.append((layout.start + layout.extent(), layout))
    return True


def close(layouts: Sequence[Layout], memory: memoryview, origin: int, target: memoryview) -> None:
    """Copy each tensor to the next aligned place in the target."""
    start = 0
    for layout in layouts:
        closed = layout.closed(start)
        stop = start + closed.extent()
        closed.array_in(target, 0)[...] = layout.array_in(memory, origin)
        start = aligned(stop)
        target[stop:start] = bytes(start - stop)
