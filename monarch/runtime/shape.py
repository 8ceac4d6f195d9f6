"""Labelled n-dimensional shapes, and the views of them that every kind of mesh offers."""

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

Dims = tuple[tuple[str, int], ...]
"""Labels with their sizes, outermost first: the form in which an extent travels."""

Index = int | slice


class UnknownDimension(KeyError, ValueError):
    def __str__(self) -> str:
        return str(self.args[0])


class Extent:
    """The labels and sizes of a mesh's dimensions."""

    __slots__ = ("dims", "nelements")

    def __init__(self, labels: Iterable[str], sizes: Iterable[int]) -> None:
        self.dims: Dims = tuple(zip(labels, sizes, strict=True))
        if len(dict(self.dims)) != len(self.dims):
            raise ValueError(f"dimension labels must differ, but they are {self.labels}")
        self.nelements = math.prod(self.sizes)

    @classmethod
    def of(cls, dims: Iterable[tuple[str, int]]) -> Self:
        pairs = list(dims)
        return cls([label for label, _ in pairs], [size for _, size in pairs])

    @property
    def labels(self) -> list[str]:
        return [label for label, _ in self.dims]

    @property
    def sizes(self) -> list[int]:
        return [size for _, size in self.dims]

    def keys(self) -> list[str]:
        return self.labels

    def __getitem__(self, label: str) -> int:
        for known, size in self.dims:
            if known == label:
                return size
        raise UnknownDimension(f"there is no dimension {label!r} in {self}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and self.dims == other.dims

    def __hash__(self) -> int:
        return hash(self.dims)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{label}: {size}" for label, size in self.dims) + "}"

    def flat_ranks(self, choices: Sequence[Iterable[int]]) -> list[int]:
        """The row-major ranks of every combination of indices, given the indices for each dimension."""
        ranks = [0]
        for size, indices in zip(self.sizes, choices, strict=True):
            ranks = [outer * size + index for outer, index in itertools.product(ranks, indices)]
        return ranks


NO_DIMENSIONS = Extent([], [])


class Point(Mapping[str, int]):
    """One position in an extent: a mapping from label to index, with its row-major `rank`."""

    __slots__ = ("extent", "rank")

    def __init__(self, rank: int, extent: Extent) -> None:
        if not 0 <= rank < extent.nelements:
            raise ValueError(f"rank {rank} is out of range for {extent}")
        self.rank = rank
        self.extent = extent

    def size(self, label: str) -> int:
        return self.extent[label]

    def __getitem__(self, label: str) -> int:
        size = self.extent[label]
        inner = self.extent.sizes[self.extent.labels.index(label) + 1 :]
        return self.rank // math.prod(inner) % size

    def __iter__(self) -> Iterator[str]:
        return iter(self.extent)

    def __len__(self) -> int:
        return len(self.extent)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Point) and (self.rank, self.extent) == (other.rank, other.extent)

    def __hash__(self) -> int:
        return hash((self.rank, self.extent))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{label!r}: {self[label]}/{size}" for label, size in self.extent.dims) + "}"


@dataclass(frozen=True)
class Shape:
    """An extent laid over ranks of a root mesh.

    The ranks are listed, not strided, so that a view can hold any set of them.
    """

    extent: Extent
    ranks: tuple[int, ...]
    root: Extent

    @classmethod
    def whole(cls, extent: Extent) -> Self:
        return cls(extent, tuple(range(extent.nelements)), extent)

    def take(self, positions: Sequence[int], label: str = "ranks") -> Shape:
        """A one-dimensional view of the elements at these flat positions."""
        return Shape(Extent([label], [len(positions)]), tuple(self.ranks[at] for at in positions), self.root)

    def slice(self, indices: Mapping[str, Index]) -> Shape:
        if unknown := indices.keys() - self.extent.labels:
            raise TypeError(f"there is no dimension {min(unknown)!r} to slice in {self.extent}")
        choices, kept = [], []
        for label, size in self.extent.dims:
            index = indices.get(label, slice(None))
            choices.append(_choose(label, size, index))
            if isinstance(index, slice):
                kept.append((label, len(choices[-1])))
        return Shape(Extent.of(kept), tuple(self.ranks[at] for at in self.extent.flat_ranks(choices)), self.root)

    def split(self, arguments: Mapping[str, Sequence[str] | int]) -> Shape:
        sizes = {name: size for name, size in arguments.items() if isinstance(size, int)}
        splits = {label: names for label, names in arguments.items() if not isinstance(names, int)}
        if unknown := splits.keys() - self.extent.labels:
            raise UnknownDimension(f"there is no dimension {min(unknown)!r} in {self.extent}")
        dims: list[tuple[str, int]] = []
        for label, size in self.extent.dims:
            dims += _divide(label, size, splits[label], sizes) if label in splits else [(label, size)]
        if unused := sizes.keys() - itertools.chain(*splits.values()):
            raise ValueError(f"unused size constraints: {sorted(unused)}")
        return self._relabelled(Extent.of(dims))

    def flatten(self, label: str) -> Shape:
        if self.ranks != tuple(range(self.ranks[0], self.ranks[0] + len(self.ranks))):
            raise ValueError("cannot flatten sparse mesh: its ranks are not consecutive")
        return self._relabelled(Extent([label], [len(self.ranks)]))

    def _relabelled(self, extent: Extent) -> Shape:
        return Shape(extent, self.ranks, extent if self.extent == self.root else self.root)


def _choose(label: str, size: int, index: Index) -> range:
    if isinstance(index, slice):
        chosen = range(size)[index]
        if chosen.step < 0 or not chosen:
            raise ValueError(f"{label}={index} must select at least one of {size} indices, in rising order")
        return chosen
    position = operator.index(index)
    if not 0 <= position < size:
        raise IndexError(f"{label}={position} is out of range: {label} has size {size}")
    return range(position, position + 1)


def _divide(label: str, size: int, names: Sequence[str], sizes: Mapping[str, int]) -> list[tuple[str, int]]:
    if isinstance(names, str):
        raise ValueError(f"expected a sequence of names to split {label!r} into, not the string {names!r}")
    inferred = [name for name in names if name not in sizes]
    if len(inferred) > 1:
        raise ValueError(f"cannot infer the size of both {inferred[0]!r} and {inferred[1]!r}")
    given = [sizes[name] for name in names if name in sizes]
    known = math.prod(given)
    if any(part < 1 for part in given) or size % known or (not inferred and known != size):
        raise ValueError(f"{label!r}, of size {size}, does not divide evenly into {tuple(names)} with {sizes}")
    return [(name, sizes.get(name, size // known)) for name in names]


ONE_PLACE = Shape.whole(NO_DIMENSIONS)
"""Of a single host, proc or actor."""


class MeshView(ABC):
    """Shape operations. Each returns a view of the same kind of mesh."""

    _shape: Shape

    @abstractmethod
    def _view(self, shape: Shape) -> Self: ...

    def slice(self, **indices: Index) -> Self:
        """Select along dimensions: a number drops its dimension, and a `slice` keeps it."""
        return self._view(self._shape.slice(indices))

    def split(self, **arguments: Sequence[str] | int) -> Self:
        """Replace a dimension with several, as in `split(gpus=("dp", "tp"), tp=2)`."""
        return self._view(self._shape.split(arguments))

    def flatten(self, name: str) -> Self:
        """Join all dimensions into one."""
        return self._view(self._shape.flatten(name))

    def rename(self, **names: str) -> Self:
        """Relabel dimensions, as in `rename(gpus="dp")`."""
        return self.split(**{old: (new,) for old, new in names.items()})

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """The number of elements in all, along one dimension, or along several."""
        if dim is None:
            return len(self)
        return math.prod(self.extent[label] for label in ([dim] if isinstance(dim, str) else dim))

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.extent.dims)

    @property
    def extent(self) -> Extent:
        return self._shape.extent

    def __len__(self) -> int:
        return len(self._shape.ranks)
