"""Bringing the values of distributed tensors to the client."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from monarch.runtime.future import Future, block_on
from monarch.runtime.serialize import dump
from monarch.tensor import slots, torch_hooks
from monarch.tensor.failure import Failure
from monarch.tensor.layout import Layout
from monarch.tensor.operators import Fetch, from_bytes
from monarch.tensor.outbox import Team
from monarch.tensor.state import active
from monarch.tensor.storage import Handle, check

if TYPE_CHECKING:
    from monarch.tensor.mesh import DeviceMesh


NO_VALUE = (
    "A distributed tensor has a value on each rank, and none here. Fetch one with `monarch.inspect(tensor)`, "
    "as in `monarch.inspect(loss).item()`, or use torch.where in place of `if`."
)
_CPU = torch.device("cpu")


def fetch_shard[T](obj: T, shard: Mapping[str, int] | None = None, **coordinates: int) -> Future[T]:
    """A Future of `obj` with one rank's values, on the CPU, in place of its distributed tensors.

    `obj` is a tensor, or anything that holds some, such as a dict or a module. By default the rank is the first.
    """
    refuse_while_coalescing("fetch_shard")
    if isinstance(obj, Handle):
        payload, tensors = None, [obj]
    else:
        payload, tensors, _ = slots.collect(lambda: dump(obj))
        if not tensors:
            raise TypeError(
                f"There is no distributed tensor to fetch in this {type(obj).__name__}: it is local already."
            )
    check("fetch_shard", tensors, any_stream=True)
    mesh = tensors[0]._held.mesh
    (reply,), load = _ask(mesh, team_at(mesh, shard, coordinates), tensors)
    if payload is None:
        return reply.then(lambda answer: cast(T, load(answer)[0]))
    whole = slots.snapshot(payload)
    return reply.then(lambda answer: slots.load(whole, load(answer)))


def inspect[T](obj: T, shard: Mapping[str, int] | None = None, **coordinates: int) -> T:
    """`fetch_shard`, and wait for it."""
    return fetch_shard(obj, shard, **coordinates).get()


def team_at(mesh: DeviceMesh, shard: Mapping[str, int] | None, coordinates: Mapping[str, int]) -> Team:
    """The one rank at these coordinates, or the first."""
    if shard is not None and not isinstance(shard, Mapping):
        raise TypeError(f"A shard is given by its coordinates in {mesh.extent}, as keywords or a dict, not {shard!r}.")
    if not (point := {**(shard or {}), **coordinates}):
        return mesh.engine.outbox.team(mesh.team.ranks[:1])
    if unknown := point.keys() - mesh.extent.labels:
        raise KeyError(f"There is no dimension {min(unknown)!r} in {mesh.extent}.")
    if missing := [label for label in mesh.extent if label not in point]:
        raise ValueError(f"Give every coordinate in {mesh.extent}, or none for the first rank: {missing} are missing.")
    if not all(isinstance(index, int) for index in point.values()):
        raise TypeError(f"The coordinates of a shard are numbers, unlike {point}.")
    return mesh.slice(**point).team


def refuse_while_coalescing(operation: str) -> None:
    if active.coalescing:
        raise NotImplementedError(
            f"{operation} cannot be used within `coalescing` or a compiled function, whose work is sent at its end."
        )


def answer_of(answer: Any) -> Any:
    return answer.throw() if isinstance(answer, Failure) else answer


def known(tensor: Any) -> torch.Tensor | None:
    if (whole := tensor._held.known_value()) is None:
        return None
    with torch_hooks.without_dispatch():
        view: torch.Tensor = tensor._layout.on(whole)
        return view


def scalar(tensor: Any, is_any: bool = False) -> Any:
    """For torch's own code, which checks arguments and counts steps: the value, if all ranks have the same."""
    check("item", [tensor], any_stream=True)
    if (value := known(tensor)) is not None:
        copies = [value]
    else:
        if active.recording:
            active.recording.refuse("torch reads a tensor's value in it, as an optimizer does unless it is `fused`")
        mesh = tensor._held.mesh
        replies, load = _ask(mesh, mesh.team, [tensor])
        copies = [load(block_on(reply).get())[0] for reply in replies]
    with torch_hooks.without_dispatch():
        values = [copy.item() for copy in copies]
    if is_any:
        return any(values)
    if len(set(map(repr, values))) > 1:
        raise RuntimeError(
            f"torch needs the value of a distributed tensor here, but the ranks have different ones: {values!r:.200}. "
            "Do this in a `monarch.remote` function, which each rank runs for itself."
        )
    return values[0]


def _ask(
    mesh: DeviceMesh, team: Team, tensors: Sequence[Any]
) -> tuple[list[Future[Any]], Callable[[Any], list[torch.Tensor]]]:
    code, layouts = _fetch_of(tuple([tensor._layout for tensor in tensors]))

    def load(answer: Any) -> list[torch.Tensor]:
        with torch_hooks.without_dispatch():
            return [
                from_bytes(layout, each) if isinstance(each, bytes) else each
                for layout, each in zip(layouts, answer_of(answer), strict=True)
            ]

    return mesh.engine.ask(team, code, [tensor._held.id for tensor in tensors]), load


@functools.lru_cache(1024)
def _fetch_of(layouts: tuple[Layout, ...]) -> tuple[bytes, list[Layout]]:
    return Fetch(layouts).encode(), [Layout.contiguous(each.size, each.dtype, _CPU) for each in layouts]
