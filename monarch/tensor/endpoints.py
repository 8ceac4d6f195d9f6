"""On the client: distributed tensors as the arguments and results of actors' endpoints."""

import secrets
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from monarch.runtime.calls import Target
from monarch.runtime.endpoints import Endpoint
from monarch.runtime.node import local_node
from monarch.runtime.serialize import Delivery, Payload, dump_call
from monarch.tensor import functions, handover, propagation, reading, slots
from monarch.tensor.handover import CallEndpoint, HandOver
from monarch.tensor.mesh import DeviceMesh
from monarch.tensor.sites import site_of
from monarch.tensor.state import active
from monarch.tensor.storage import check, misuse

_LOAD = 16


def hand_over(dump_value: Callable[[], Payload], delivery: Delivery) -> Payload:
    """A payload in which each receiver finds its own rank's values."""
    payload, tensors, groups = slots.collect(dump_value)
    _refuse_what_cannot_come(delivery.name, groups)
    check(delivery.name, tensors, any_stream=True)
    mesh, ticket = tensors[0]._held.mesh, _new_ticket()
    ranks = _ranks_of(mesh, delivery.name, delivery.addresses, delivery.ranks)
    team, reads = mesh.engine.outbox.team(tuple(ranks)), [tensor._held.id for tensor in tensors]
    action = HandOver(*_inputs(tensors), writes=())
    if delivery.is_urgent:
        for reply in mesh.engine.ask(team, action, reads, ticket):
            reading.answer_of(reply.get())
    else:
        mesh.engine.issue(team, action.encode(), reads, (), ticket, _LOAD)
        mesh.engine.outbox.flush()
    return _taking(mesh, delivery.addresses, ranks, ticket, delivery.is_call, payload)


def rref(endpoint: Endpoint[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target: Target = endpoint._target
    propagate = endpoint._interface.propagate
    if not (callable(propagate) or propagate == "inspect"):
        raise NotImplementedError(
            f"{target.name}.rref needs to know the shapes of the results. Give the endpoint a function that makes "
            "tensors like them, as in `@endpoint(propagate=lambda x: x)`."
        )
    payload, tensors, groups = slots.collect(lambda: endpoint._interface.serialize(target, args, kwargs))
    _refuse_what_cannot_come(target.name, groups)
    mesh = propagation.mesh_of(target.name, tensors, groups)
    ranks = _ranks_of(mesh, target.name, target.addresses, target.shape.ranks)
    if len(ranks) != len(mesh):
        raise misuse(target.name, "WRONG_MESH", f"rref needs an actor on each rank of {mesh}, but has {len(ranks)}.")
    expected, writes = propagation.predict(propagate, payload, tensors, groups)
    results, outputs = propagation.prepare(target.name, mesh, tensors, expected, writes)
    positions = {rank: position for position, rank in enumerate(ranks)}
    code = CallEndpoint(*_inputs(tensors), writes, target, positions, functions.plain(expected)).encode()
    ticket, node = _new_ticket(), local_node()
    taking, site = _taking(mesh, target.addresses, ranks, ticket, True, payload), site_of(sys._getframe())

    def send() -> None:
        for position, address in enumerate(target.addresses):
            endpoint._cast(node, taking, [position], address, handover.reply_id_of(ticket, position))
        mesh.engine.outbox.flush(mesh.team, (code, site, [tensor._held.id for tensor in tensors], outputs, ticket))

    # Where Ctrl-C cannot part the two: the engine would wait for ever for an actor that was not called.
    sender = threading.Thread(target=send, name="monarch-rref")
    sender.start()
    sender.join()
    mesh.team.load += _LOAD
    mesh.engine.outbox.catch_up()
    return results


def _refuse_what_cannot_come(name: str, groups: Sequence[object]) -> None:
    if groups:
        raise TypeError(f"{name} cannot take a mesh's process group, which only a remote function can.")
    if active.recording:
        raise NotImplementedError(f"A compiled function cannot pass distributed tensors to an actor, as to {name}.")


def _ranks_of(mesh: DeviceMesh, name: str, addresses: Sequence[str], own_ranks: Sequence[int]) -> list[int]:
    """The engine's numbers for the receivers."""
    engine = mesh.engine
    if engine.ended:
        raise RuntimeError(engine.ended)
    by_address = {engine.procs[rank]: rank for rank in mesh.team.ranks}
    ranks = [
        -1 if address not in by_address else rank if engine.group else by_address[address]
        for address, rank in zip(addresses, own_ranks, strict=True)
    ]
    if not mesh.team.members.issuperset(ranks):
        explanation = f"A distributed tensor reaches only the procs of its mesh, {mesh}. Use `to_mesh`, or fetch it."
        raise misuse(name, "WRONG_MESH", explanation)
    return ranks


def _inputs(tensors: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    firsts: dict[int, int] = {}
    sharing = tuple(firsts.setdefault(tensor._held.id, at) for at, tensor in enumerate(tensors))
    return tuple(tensor._layout for tensor in tensors), sharing


def _taking(
    mesh: DeviceMesh, addresses: Sequence[str], ranks: Sequence[int], ticket: int, is_call: bool, payload: Payload
) -> Payload:
    by_address = None if mesh.engine.group else dict(zip(addresses, ranks, strict=True))
    return dump_call(handover.take, mesh.engine.id, by_address, ticket, is_call, payload)


def _new_ticket() -> int:
    return 1 + secrets.randbits(62)
