"""On a rank: torch's own operators, constants, fetches and recorded programs."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from monarch.runtime import memory
from monarch.tensor import torch_hooks
from monarch.tensor.failure import Failure, require_sound
from monarch.tensor.interpreter import Action, Instruction, Interpreter, Storages
from monarch.tensor.layout import Layout

Slot = int | tuple[int, ...]
"""Where an argument is among the tensors, numbers and constants, in that order. A list has a place for each item."""


@dataclass
class Operator(Action):
    """One of torch's operators, for inputs of certain layouts."""

    name: str
    inputs: tuple[Layout, ...]
    constants: tuple[Any, ...]
    args: tuple[Slot, ...]
    kwargs: dict[str, Slot]
    outputs: tuple[tuple[int, Layout], ...]
    """Each new tensor, after its place among the flattened results."""
    resized: tuple[int, ...]
    """Inputs whose storage may have to grow."""
    overwrites: bool
    """It sets every element of its first input's storage, which is therefore sound again. That is its output."""
    default_dtype: torch.dtype | None
    """The client's, if a result depends on that."""
    writes: tuple[int, ...]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._views = [(at, layout) for at, layout in enumerate(self.inputs) if not layout.is_whole]
        self._pick = _picker(self.args)
        self._has_gpu = any(isinstance(each, torch.device) and each.type == "cuda" for each in self.constants)
        self._is_unusual = bool(self._has_gpu or self.resized or self.overwrites or self.default_dtype)
        self._is_exact = not self.outputs

    @functools.cached_property
    def _kernel(self) -> Callable[..., Any]:
        return torch_hooks.kernel_of(operator.attrgetter(self.name)(torch.ops))

    def run(self, rank: Interpreter, values: list[Any], numbers: Sequence[Any]) -> Sequence[Any]:
        """A `Failure` among the values makes torch raise, so the usual case need not look for one."""
        if self._is_unusual:
            return self._run_unusual(rank, values, numbers)
        return self._call([*values, *numbers, *self.constants])

    def _run_unusual(self, rank: Interpreter, values: list[Any], numbers: Sequence[Any]) -> Sequence[Any]:
        if self.overwrites and isinstance(values[0], Failure):
            values[0] = self.inputs[0].allocate(rank.device(self.inputs[0].device))
        for at in self.resized:
            if (storage := values[at].untyped_storage()).nbytes() < self.inputs[at].nbytes:
                storage.resize_(self.inputs[at].nbytes)
        constants: Iterable[Any] = self.constants
        if self._has_gpu:
            constants = [rank.device(each) if isinstance(each, torch.device) else each for each in constants]
        own_dtype = torch.get_default_dtype()
        if self.default_dtype in (None, own_dtype):
            results = self._call([*values, *numbers, *constants])
        else:
            torch.set_default_dtype(self.default_dtype)
            try:
                results = self._call([*values, *numbers, *constants])
            finally:
                torch.set_default_dtype(own_dtype)
        return values[:1] if self.overwrites else results

    def _call(self, pool: list[Any]) -> Sequence[Any]:
        for at, layout in self._views:
            pool[at] = layout.on(pool[at])
        if self.kwargs:
            result = self._kernel(*self._pick(pool), **{name: _take(pool, at) for name, at in self.kwargs.items()})
        else:
            result = self._kernel(*self._pick(pool))
        if not self.outputs:
            return ()
        if isinstance(result, torch.Tensor):
            results = [result]
        else:
            flat = flatten(result)
            results = [flat[at] for at, _ in self.outputs]
        return results if self._is_exact else self._conform(results, pool[: len(self.inputs)])

    def _conform(self, results: list[Any], inputs: list[torch.Tensor]) -> list[Any]:
        """Give results the layouts that the client predicted, since its views rely on those."""
        taken = {id(each.untyped_storage()): each.untyped_storage() for each in inputs}
        conformed = []
        for result, (at, layout) in zip(results, self.outputs, strict=True):
            if layout.describes(result):
                storage = result.untyped_storage()
                if id(storage) in taken or result.storage_offset() or not _lies_as(result, layout):
                    result = layout.allocate(result.device).copy_(result)
                taken[id(storage)] = storage
            elif at == 0 and result is not None:
                actual = f"a {result.dtype} tensor of shape {tuple(result.shape)}"
                raise RuntimeError(f"torch predicted that {self.name} gives {layout}, but it gave {actual}.")
            conformed.append(result)  # Later results may be scratch for the backward pass, of any shape.
        self._is_exact = all(map(operator.is_, conformed, results, strict=True))
        return conformed


def flatten(result: Any) -> list[Any]:
    """An operator returns a value, a list, or a tuple of those."""
    return [leaf for each in result for leaf in flatten(each)] if isinstance(result, tuple | list) else [result]


def _take(pool: list[Any], slot: Slot) -> Any:
    return pool[slot] if isinstance(slot, int) else [pool[at] for at in slot]


def _picker(slots: tuple[Slot, ...]) -> Callable[[list[Any]], Sequence[Any]]:
    places = [slot for slot in slots if isinstance(slot, int)]
    if len(places) == len(slots) > 1:
        return operator.itemgetter(*places)
    return lambda pool: [_take(pool, slot) for slot in slots]


def _lies_as(tensor: torch.Tensor, layout: Layout) -> bool:
    """Whether its memory holds its values in this layout. torch leaves some signs implied, and some zeros."""
    is_implied = tensor.is_conj() or tensor.is_neg() or torch_hooks.is_zero_tensor(tensor)
    return tensor.stride() == layout.stride and not is_implied


def to_bytes(tensor: torch.Tensor) -> bytes:
    """The storage of a CPU tensor, as `Layout.fresh` would have it."""
    layout = Layout.fresh(tensor)
    if not _lies_as(tensor, layout):
        tensor = layout.allocate(tensor.device).copy_(tensor)
    return bytes(memory.view_at(tensor.data_ptr(), layout.nbytes))


def from_bytes(layout: Layout, data: bytes) -> torch.Tensor:
    tensor = layout.allocate(torch.device("cpu"))
    memory.view_at(tensor.data_ptr(), layout.nbytes)[:] = data
    return tensor


@dataclass
class Constant(Action):
    layout: Layout

    def run(self, rank: Interpreter, values: list[Any], data: bytes) -> Sequence[Any]:
        return [from_bytes(self.layout, data).to(rank.device(self.layout.device))]


class Numbered(Action):
    def run(self, rank: Interpreter, values: list[Any], by_rank: dict[int, int]) -> Sequence[Any]:
        return [torch.tensor(by_rank[rank.rank], device="cpu")]


@dataclass
class Fetch(Action):
    layouts: tuple[Layout, ...]

    _SMALL_BYTES = 64 << 10

    def run(self, rank: Interpreter, values: list[Any], extra: None) -> Sequence[Any]:
        """Small tensors go as bytes, which is quicker than pickling them."""
        require_sound(values)
        answer: list[bytes | torch.Tensor] = []
        for layout, whole in zip(self.layouts, values, strict=True):
            tensor = layout.on(whole).cpu()
            if tensor.nbytes <= self._SMALL_BYTES and layout.describes(tensor):
                answer.append(to_bytes(tensor.contiguous()))
            else:
                answer.append(tensor if layout.is_whole else tensor.clone())
        return [answer]


class Define(Action):
    """Keeps a recorded program: the ids of its inputs, its instructions with their ranks, and its results' ids."""

    def run(
        self,
        rank: Interpreter,
        values: list[Any],
        program: tuple[Sequence[int], Sequence[tuple[Sequence[int], Instruction | int]], Sequence[int]],
    ) -> Sequence[Any]:
        inputs, steps, results = program
        return [(inputs, [instruction for ranks, instruction in steps if rank.rank in ranks], results)]


class Replay(Action):
    """A program has storages of its own, so its ids need no translation."""

    def run(self, rank: Interpreter, values: list[Any], extra: None) -> Sequence[Any]:
        inputs, instructions, results = values[0]
        storages = Storages(zip(inputs, values[1:], strict=True))
        rank.execute(instructions, storages)
        return [storages[each] for each in results]
