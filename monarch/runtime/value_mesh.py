"""The result of a call: one value for each rank."""

import html
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from monarch.runtime.shape import Extent, MeshView, Point, Shape

_CELL_CHARACTERS = 2000


class ValueMesh[T](MeshView):
    """Values laid out like the mesh that they came from. Iterating gives `(Point, value)` pairs."""

    def __init__(self, shape: Shape, by_rank: Mapping[int, T]) -> None:
        self._shape = shape
        self._by_rank = by_rank

    @classmethod
    def of(cls, extent: Extent, values: Iterable[T]) -> Self:
        return cls(Shape.whole(extent), dict(enumerate(values)))

    def _view(self, shape: Shape) -> Self:
        return type(self)(shape, {rank: self._by_rank[rank] for rank in shape.ranks})

    def item(self, **coordinates: int) -> T:
        """The value at one point. Every dimension must be given."""
        if coordinates.keys() != set(self.extent):
            raise KeyError(f"item() needs exactly the dimensions {self.extent.labels}, not {list(coordinates)}")
        return self.slice(**coordinates)[0]

    def get(self, rank: int) -> T:
        """The value at a flat rank of this mesh."""
        return self[Point(rank, self.extent).rank]

    def values(self) -> list[T]:
        return [self._by_rank[rank] for rank in self._shape.ranks]

    def items(self) -> Iterator[tuple[Point, T]]:
        return ((Point(at, self.extent), value) for at, value in enumerate(self.values()))

    def __getitem__(self, rank: int) -> T:
        try:
            return self._by_rank[self._shape.ranks[rank]]
        except IndexError:
            raise IndexError(f"This ValueMesh holds {len(self)} values, numbered from 0, so none is {rank}.") from None

    def __iter__(self) -> Iterator[tuple[Point, T]]:
        return self.items()

    def __repr__(self) -> str:
        pairs = "\n".join(f"({point}, {value!r})" for point, value in self)
        return f"ValueMesh({self.extent}):\n{textwrap.indent(pairs, '  ')}"

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Iterable[Any]) -> str:
            style = "text-align: left; white-space: pre-wrap"
            return "".join(f'<{tag} style="{style}">{html.escape(_shorten(str(cell)))}</{tag}>' for cell in cells)

        rows = [row("th", [*self.extent, "value"])]
        rows += [row("td", [*point.values(), repr(value)]) for point, value in self]
        return "<table>" + "".join(f"<tr>{cells}</tr>" for cells in rows) + "</table>"


def _shorten(text: str) -> str:
    return text if len(text) <= _CELL_CHARACTERS else text[:_CELL_CHARACTERS] + " ..."
