"""How the client learns what a function of the user's will return, without the values."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from monarch.runtime.serialize import Payload
from monarch.tensor import functions, slots, torch_hooks
from monarch.tensor.activation import get_active_mesh
from monarch.tensor.layout import Layout
from monarch.tensor.mesh import DeviceMesh, ProcessGroup
from monarch.tensor.state import active
from monarch.tensor.storage import Storage, check, misuse, wrap

Prediction = tuple[Any, tuple[int, ...]]
"""The outline of the result, and the positions of the tensors that are changed in place."""


def mesh_of(name: str, tensors: Sequence[Any], groups: Sequence[ProcessGroup]) -> DeviceMesh:
    """Where a function runs: on the mesh of its arguments, or else on the active one."""
    check(name, tensors)
    mesh: DeviceMesh = tensors[0]._held.mesh if tensors else groups[0].mesh if groups else get_active_mesh()
    for group in groups:
        if group.mesh is not mesh:
            raise misuse(name, "WRONG_MESH", f"A process group is of {group.mesh}, but the function runs on {mesh}.")
    return mesh


def predict(
    propagate: Callable[..., Any] | str, arguments: Payload, tensors: Sequence[Any], groups: Sequence[ProcessGroup]
) -> Prediction:
    """Run `propagate` on fake tensors. The payload ends in the arguments and keywords."""
    if isinstance(propagate, str):
        return None, ()

    def run(mode: AbstractContextManager[Any]) -> Prediction:
        functions.is_inside.set(True)
        with mode:
            fakes = [tensor._layout.fake(tensor._held.nbytes) for tensor in tensors]
        *_, args, kwargs = slots.load(slots.snapshot(arguments), fakes, groups)
        with mode, functions.watching(fakes) as writes:
            expected = functions.outline(propagate(*args, **kwargs))
        return expected, tuple(writes)

    return torch_hooks.with_fakes(run)


def prepare(
    name: str, mesh: DeviceMesh, tensors: Sequence[Any], expected: Any, writes: Sequence[int]
) -> tuple[Any, list[int]]:
    """The distributed tensors that stand for a function's results, and the ids of their storages."""
    check(name, tensors, writes)
    leaves = torch_hooks.tree_leaves(expected)
    if not any(isinstance(leaf, Layout) for leaf in leaves) and any(leaf is not None for leaf in leaves):
        raise TypeError(f"{name} returns {expected!r:.80}, which holds no tensor. Use `.call()` to get its value.")
    forget_values(tensors)
    torch.autograd.graph.increment_version([tensors[at] for at in writes])
    outputs = []

    def make(leaf: Any) -> Any:
        if not isinstance(leaf, Layout):
            return leaf
        storage = Storage(mesh, active.stream, leaf.nbytes)
        outputs.append(storage.id)
        return wrap(storage, leaf)

    return torch_hooks.tree_map(make, expected), outputs


def forget_values(tensors: Sequence[Any]) -> None:
    """A function may change more than it has declared."""
    for tensor in tensors:
        tensor._held.known = None
    if active.recording:
        active.recording.expose([tensor._held for tensor in tensors])
