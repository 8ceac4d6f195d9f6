"""Running a user's callback on each proc, before any actor and before torch has read its settings."""

import asyncio
import inspect
import pickle
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import Any

from monarch.hosts import protocol
from monarch.runtime import actor_mesh
from monarch.runtime.actor import Actor
from monarch.runtime.context import context
from monarch.runtime.dispatch import SETUP_NAME
from monarch.runtime.errors import Raised
from monarch.runtime.messages import SetUp
from monarch.runtime.node import local_node
from monarch.runtime.serialize import Payload, dump
from monarch.runtime.shape import Shape

Setup = Callable[[], object] | Callable[[Any], object]

AWAITS_SETUP = "MONARCH_AWAITS_SETUP"
"""A variable for the proc. A message could be overtaken by that of another process, which was sent the mesh."""


class _Setup(Actor):
    def __init__(self, callback: Payload, wants_context: bool) -> None:
        node, actor, error = local_node(), context().actor_instance, None
        try:
            outcome = callback.load()(*[context()] * wants_context)
            if inspect.iscoroutine(outcome):
                asyncio.run(outcome)
        except BaseException as raised:  # User code: `initialized` raises it, and so does every call.
            error = node.pack(dump(Raised.of(raised)), [node.address])
        if not actor.origin.group:
            protocol.finish_starting(node.address)
        node.send(node.address, SetUp(actor.origin.group, error))


def prepare(callback: Setup) -> Callable[[Shape, Sequence[str], str], None]:
    """Check a callback before any proc is started. Returns the function that sends it to them."""
    if not callable(callback):
        raise TypeError(f"A setup or bootstrap callback must be a function, not {callback!r}.")
    signature = inspect.signature(callback, annotation_format=Format.STRING)
    takes = [count for count in (0, 1) if _can_bind(signature, count)]
    if not takes:
        raise TypeError(f"A setup or bootstrap callback takes no argument, or only the context, not {signature}.")
    try:
        # The callback may set a variable and then use torch, which merely unpickling it must not import.
        payload = dump(callback, defer_torch=True)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"The setup or bootstrap callback cannot be pickled: {error}") from error

    def send(shape: Shape, procs: Sequence[str], group: str) -> None:
        mesh_id, args = actor_mesh.new_actor_id(SETUP_NAME), (payload, bool(takes[0]))
        actor_mesh.spawn(mesh_id, _Setup, (args, {}), shape, procs, on_main_thread=not group, group=group)

    return send


def _can_bind(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
