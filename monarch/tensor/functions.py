"""On a rank: the user's functions, and checking their results against what the client was told to expect."""

import contextlib
import pkgutil
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from monarch.runtime import context
from monarch.runtime.serialize import Payload, dump
from monarch.runtime.shape import Dims
from monarch.tensor import slots, torch_hooks
from monarch.tensor.exchanges import group_of
from monarch.tensor.failure import require_sound
from monarch.tensor.interpreter import Action, Interpreter
from monarch.tensor.layout import Layout, with_copied_storage
from monarch.tensor.peers import Members

_PLAIN = (type(None), bool, int, float, complex, str)

is_inside: ContextVar[bool] = ContextVar("is_inside", default=False)
"""Whether a remote function, or its stand-in on the client, is running. Others that it calls are plain functions."""


@dataclass
class Function(Action):
    """Its payload is the function or its dotted name, its arguments and its keywords."""

    inputs: tuple[Layout, ...]
    ranks: Members
    dims: Dims
    groups: tuple[tuple[Members, ...], ...]

    def call(self, rank: Interpreter, tensors: list[torch.Tensor], payload: Payload, groups: Sequence[Any] = ()) -> Any:
        own = context.Context(context.context().actor_instance, self.ranks.index(rank.rank), self.dims)
        previous, outside = context.current.set(own), is_inside.set(True)
        try:
            if torch.cuda.is_initialized():
                rank.device(torch.device("cuda"))
            function, args, kwargs = slots.load(slots.snapshot(payload), tensors, groups)
            with torch.enable_grad():
                result = (pkgutil.resolve_name(function) if isinstance(function, str) else function)(*args, **kwargs)
        except BaseException as error:
            own.exit(error)
            raise
        else:
            own.exit(None)
        finally:
            is_inside.reset(outside)
            context.current.reset(previous)
        return result

    def call_together(self, rank: Interpreter, values: list[Any], payload: Payload) -> Any:
        if not self.groups:
            require_sound(values)
            return self.call(rank, views(self.inputs, values), payload)
        mine = [group_of(rank.rank, groups) for groups in self.groups]
        on_gpu = any(layout.device.type == "cuda" for layout in self.inputs)
        with rank.peers.together(dict.fromkeys(mine), values, on_gpu, runs_users_code=True) as connections:
            handles = {connection.members: connection.handle for connection in connections}
            return self.call(rank, views(self.inputs, values), payload, [handles[members] for members in mine])


@dataclass
class Compute(Function):
    """Its results become distributed tensors."""

    expected: Any = None
    writes: tuple[int, ...] = ()

    def run(self, rank: Interpreter, values: list[Any], payload: Payload) -> Sequence[Any]:
        return take_results(rank, self.expected, self.call_together(rank, values, payload))


class Answer(Function):
    """Its result goes to the client."""

    def run(self, rank: Interpreter, values: list[Any], payload: Payload) -> Sequence[Any]:
        return [dump(self.call_together(rank, values, payload), to_cpu=True)]


class Trial(Function):
    """Finds out what a function returns and changes, on copies of its inputs."""

    def run(self, rank: Interpreter, values: list[Any], payload: Payload) -> Sequence[Any]:
        require_sound(values)
        copies = views(self.inputs, list(map(with_copied_storage, values)))
        states = RandomState().run(rank, [], None)
        try:
            with watching(copies) as writes:
                result = self.call(rank, copies, payload)
        finally:
            RandomState().run(rank, list(states), None)
        return [(outline(result), tuple(writes))]


class RandomState(Action):
    """Saves the states of the rank's generators, or restores those that it is given."""

    def run(self, rank: Interpreter, values: list[Any], extra: None) -> Sequence[Any]:
        require_sound(values)
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            generators.append(torch.cuda.default_generators[rank.device(torch.device("cuda")).index])
        if not values:
            return [[generator.get_state() for generator in generators]]
        for generator, state in zip(generators, values[0], strict=False):
            generator.set_state(state)
        return ()


class Seed(Action):
    def run(self, rank: Interpreter, values: list[Any], seed_or_state: int | bytes) -> Sequence[Any]:
        if isinstance(seed_or_state, int):
            torch.manual_seed(seed_or_state)
        else:
            torch.default_generator.set_state(torch.frombuffer(bytearray(seed_or_state), dtype=torch.uint8))
        return ()


def views(layouts: Sequence[Layout], values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For users' code, which may reshape them in place."""
    return [layout.on(whole).detach() for layout, whole in zip(layouts, values, strict=True)]


@contextlib.contextmanager
def watching(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """A list that afterwards holds the positions of the tensors that were changed in place."""
    before = [(torch_hooks.version_of(tensor), tensor.shape, tensor.stride()) for tensor in tensors]
    writes: list[int] = []
    yield writes
    for at, (tensor, (version, *geometry)) in enumerate(zip(tensors, before, strict=True)):
        if [tensor.shape, tensor.stride()] != geometry:
            raise TypeError("A remote function cannot reshape its argument in place. Return the reshaped tensor.")
        if torch_hooks.version_of(tensor) != version:
            writes.append(at)


def outline(result: Any) -> Any:
    """A result with a layout in place of each tensor."""

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, (torch.Tensor, *_PLAIN)):
            raise TypeError(
                f"A remote function's results become distributed tensors, but one is a {type(leaf).__name__}. "
                "Return tensors in tuples, lists and dicts, or use `.call()` to get any value."
            )
        return Layout.fresh(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return torch_hooks.tree_map(describe, result)


def plain(tree: Any) -> Any:
    """An outline in containers that any rank can unpickle."""
    if isinstance(tree, dict):
        return {key: plain(each) for key, each in tree.items()}
    return [plain(each) for each in tree] if isinstance(tree, tuple | list) else tree


def take_results(rank: Interpreter, expected: Any, result: Any, where: str = "result") -> list[torch.Tensor]:
    """Copies of the tensors in a result. The function may have returned an argument, or keep what it returned."""
    if expected is None:
        return []
    if isinstance(expected, Layout):
        if expected.describes(result):
            return [expected.allocate(rank.device(expected.device)).copy_(result.detach())]
    elif isinstance(expected, dict | list):
        keys: Any = expected.keys() if isinstance(expected, dict) else range(len(expected))
        is_dict = isinstance(expected, dict) and isinstance(result, dict) and result.keys() == keys
        if is_dict or (isinstance(expected, list) and isinstance(result, tuple | list) and len(result) == len(keys)):
            return [
                each for key in keys for each in take_results(rank, expected[key], result[key], f"{where}[{key!r}]")
            ]
    elif isinstance(result, _PLAIN) and result == expected:
        return []
    actual = torch_hooks.tree_map(lambda leaf: Layout.fresh(leaf) if torch.is_tensor(leaf) else leaf, result)
    raise TypeError(
        f"The function's {where} is {actual!r:.200}, where `propagate` led the client to expect {expected}."
    )
