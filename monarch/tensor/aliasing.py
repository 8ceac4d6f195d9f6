"""Giving a function other objects for its tensors, from which a recording can tell how it came by each."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from monarch.tensor import torch_hooks
from monarch.tensor.dispatch import rebind


class Aliased:
    """A call's arguments, with aliases for the tensors, and so with copies of the lists and dicts that hold those."""

    def __init__(self, arguments: Any, tensors: Sequence[Any]) -> None:
        self._tensors = tensors
        self.aliases = {id(tensor): _alias(tensor) for tensor in tensors}
        self.arguments = torch_hooks.tree_map(lambda leaf: self.aliases.get(id(leaf), leaf), arguments)
        self._pairs = list(_pairs(arguments, self.arguments))
        self._containers = [(mine, copy, _items(copy)) for mine, copy in self._pairs if isinstance(mine, list | dict)]
        self.has_changed_container = False

    @property
    def splits_container(self) -> bool:
        """One that was given twice has become two."""
        return len({id(original) for original, _, _ in self._containers}) < len(self._containers)

    @contextlib.contextmanager
    def passing_changes_on(self) -> Iterator[None]:
        try:
            yield
        finally:
            for tensor in self._tensors:
                alias = self.aliases[id(tensor)]
                if (alias._held, alias._layout) != (tensor._held, tensor._layout):
                    rebind(tensor, alias._held, alias._layout)
            self._update_containers()

    def _update_containers(self) -> None:
        originals = {id(copy): original for original, copy in self._pairs}
        for original, copy, before in self._containers:
            if list(map(id, _items(copy))) != list(map(id, before)):
                self.has_changed_container = True
                values = [originals.get(id(each), each) for each in _values(copy)]
                original.clear()
                if isinstance(original, dict):
                    original.update(zip(copy, values, strict=True))
                else:
                    original.extend(values)


def _alias(tensor: Any) -> Any:
    with tensor.stream.activate():
        return tensor.detach()


def _pairs(original: Any, copy: Any) -> Iterator[tuple[Any, Any]]:
    if copy is not original:
        yield original, copy
        if isinstance(original, tuple | list | dict):
            for each in zip(_values(original), _values(copy), strict=True):
                yield from _pairs(*each)


def _values(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
