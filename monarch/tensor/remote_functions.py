"""Running the user's own functions on the ranks."""

import dataclasses
import functools
import hashlib
import pkgutil
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from monarch.runtime import future as futures
from monarch.runtime.calls import Combine
from monarch.runtime.endpoints import Endpoint
from monarch.runtime.future import Future
from monarch.runtime.port import NO_RANK, NoPort, Port
from monarch.runtime.serialize import Payload, dump
from monarch.runtime.shape import Shape
from monarch.runtime.value_mesh import ValueMesh
from monarch.tensor import functions, propagation, reading, slots, torch_hooks
from monarch.tensor.dispatch import BYTES_AN_OPERATION
from monarch.tensor.functions import Answer, Compute, Trial
from monarch.tensor.outbox import Team
from monarch.tensor.propagation import Prediction

Propagate = Callable[..., Any] | str | None

_LOAD = 4
_MOST_PREDICTIONS = 4096

_random = random.SystemRandom()
_tried: dict[object, Prediction] = {}


class _Call:
    """A function with its arguments, as they are now."""

    def __init__(self, name: str, function: Callable[..., Any] | str, args: Any, kwargs: Any) -> None:
        def dump_all() -> Payload:
            try:
                return slots.snapshot(dump((function, args, kwargs)))
            except (TypeError, ValueError, RuntimeError, AttributeError) as error:
                raise TypeError(f"{name}() or its arguments cannot be pickled: {error}") from error

        self.name = name
        with torch_hooks.without_dispatch():
            self.payload, self.tensors, self.groups = slots.collect(dump_all)
        self.mesh = mesh = propagation.mesh_of(name, self.tensors, self.groups)
        self.reads = [tensor._held.id for tensor in self.tensors]
        layouts = tuple(tensor._layout for tensor in self.tensors)
        self.fields = (
            layouts,
            mesh.team.ranks,
            mesh.extent.dims,
            tuple(mesh.groups(each.dims) for each in self.groups),
        )
        if self.groups:
            mesh.engine.introduce_ranks()

    def issue(self, prediction: Prediction, team: Team | None = None) -> Any:
        expected, writes = prediction
        results, outputs = propagation.prepare(self.name, self.mesh, self.tensors, expected, writes)
        code = Compute(*self.fields, functions.plain(expected), writes).encode()
        load = _LOAD + slots.size_of(self.payload) // BYTES_AN_OPERATION
        self.mesh.engine.issue(self._whole(team), code, self.reads, outputs, self.payload, load)
        return results

    def ask(self, team: Team | None = None) -> list[Future[Any]]:
        reading.refuse_while_coalescing(f"The value of {self.name}")
        propagation.forget_values(self.tensors)
        replies = self.mesh.engine.ask(self._whole(team), Answer(*self.fields), self.reads, self.payload)
        return [reply.then(lambda answer: reading.answer_of(answer).load()) for reply in replies]

    def predict(self, propagate: Propagate, known: dict[object, Prediction]) -> Prediction:
        """Once for each kind of arguments. If their values make a difference after all, the ranks report that."""
        if propagate == "inspect":
            return None, ()
        if callable(propagate) and self.payload.buffers:
            return propagation.predict(propagate, self.payload, self.tensors, self.groups)
        key = (self.fields, hashlib.sha1(self.payload.stream, usedforsecurity=False).digest())
        if (prediction := known.get(key)) is None:
            if len(known) >= _MOST_PREDICTIONS:
                known.clear()
            if callable(propagate):
                prediction = propagation.predict(propagate, self.payload, self.tensors, self.groups)
            else:
                prediction = self._try_once()
            known[key] = prediction
        return prediction

    def _try_once(self) -> Prediction:
        if self.groups:
            raise TypeError(f"{self.name} takes a process group, so one rank cannot try it alone. Give it `propagate`.")
        first = reading.team_at(self.mesh, None, {})
        (reply,) = self.mesh.engine.ask(first, Trial(*self.fields), self.reads, self.payload)
        prediction: Prediction = reading.answer_of(futures.block_on(reply).get())
        return prediction

    def any_one(self) -> Team:
        return self.mesh.engine.outbox.team((_random.choice(self.mesh.team.ranks),))

    def _whole(self, team: Team | None) -> Team:
        if team and self.groups and len(team.ranks) < len(self.mesh):
            raise TypeError(f"{self.name} takes a process group, so it must run on every rank, not on one.")
        return team or self.mesh.team


class Remote[**P, R](Endpoint[P, R]):
    """A function that runs on the ranks. Calling it gives distributed tensors, and its adverbs give real values."""

    def __init__(self, function: Callable[P, R] | str, propagate: Propagate) -> None:
        if not (callable(function) or isinstance(function, str)):
            raise TypeError(f'remote takes a function or its dotted name, such as "torch.ones", not {function!r}.')
        if not (callable(propagate) or propagate in (None, "cached", "inspect", "mocked")):
            raise ValueError(f'propagate is a function, "inspect" or "cached", not {propagate!r}.')
        if callable(function):
            functools.update_wrapper(self, function, updated=())
        self._function, self._propagate = function, propagate
        self._predictions = {} if callable(propagate) else _tried
        self._name = function if isinstance(function, str) else getattr(function, "__name__", repr(function))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:  # type: ignore[override]
        result: R
        if functions.is_inside.get():
            function = self._function
            result = (pkgutil.resolve_name(function) if isinstance(function, str) else function)(*args, **kwargs)
            return result
        if self._propagate == "mocked":
            raise NotImplementedError('propagate="mocked" is not supported. Give a function, or leave it out.')
        call = self._bind(args, kwargs)
        result = call.issue(call.predict(self._propagate, self._predictions))
        return result

    rref = __call__

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        call = self._bind(args, kwargs)
        return _combined(call.ask(), functools.partial(ValueMesh, Shape.whole(call.mesh.extent)))

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        call = self._bind(args, kwargs)
        if len(call.mesh) != 1:
            raise ValueError(f"call_one requires exactly 1 rank, but the mesh has {len(call.mesh)}; slice it")
        return call.ask()[0]

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        call = self._bind(args, kwargs)
        return call.ask(call.any_one())[0]

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._bind(args, kwargs).issue((None, ()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (), {**vars(self), "_predictions": {}}

    def __repr__(self) -> str:
        return f"remote({self._name})"

    @property
    def _all(self) -> range:  # type: ignore[override]
        return range(0)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Call:
        return _Call(self._name, self._function, args, kwargs)

    def _gather(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], positions: Sequence[int], combine: Combine
    ) -> Future[Any]:
        return _combined(self._bind(args, kwargs).ask(), combine)

    def _each(self, args: tuple[Any, ...], kwargs: dict[str, Any], by_arrival: bool) -> list[Future[R]]:
        replies = self._bind(args, kwargs).ask()
        if not by_arrival:
            return replies
        ordered = [futures.pending() for _ in replies]
        places = iter(ordered)
        for reply in replies:
            reply.when_done(lambda reply=reply: futures.settle(next(places), reply.get))  # type: ignore[misc]
        return ordered

    def _send(self, args: tuple[Any, ...], kwargs: dict[str, Any], port: Port[R] | None, to_one: bool) -> None:
        call = self._bind(args, kwargs)
        team = call.any_one() if to_one else call.mesh.team
        if port is None or isinstance(port, NoPort):
            call.issue((None, ()), team)
            return
        for rank, reply in zip(team.ranks, call.ask(team), strict=True):
            position = call.mesh.team.ranks.index(rank) if port.rank == NO_RANK else port.rank
            forward = functools.partial(_forward, reply, dataclasses.replace(port, rank=position))
            reply.when_done(functools.partial(futures.in_thread, forward, "monarch-forward"))


@overload
def remote[**P, R](function: Callable[P, R], *, propagate: Propagate = None) -> Remote[P, R]: ...
@overload
def remote(function: str, *, propagate: Propagate = None) -> Remote[..., Any]: ...
@overload
def remote[**P, R](*, propagate: Propagate = None) -> Callable[[Callable[P, R]], Remote[P, R]]: ...
def remote(function: Any = None, *, propagate: Propagate = None) -> Any:
    """Make a function run on each rank, with that rank's own values for the distributed tensors that it is given.

    `propagate` tells the client what it returns. It is a function that does the same to fake tensors, or "inspect"
    for one that returns and changes nothing. By default the first rank tries it, once for each kind of arguments.
    """
    return functools.partial(Remote, propagate=propagate) if function is None else Remote(function, propagate)


def call_on_shard_and_fetch[R](
    function: Callable[..., R] | str, /, *args: Any, shard: Mapping[str, int] | None = None, **kwargs: Any
) -> Future[R]:
    """Run a function on one rank, by default the first, for a Future of whatever it returns."""
    call = (function if isinstance(function, Remote) else Remote(function, None))._bind(args, kwargs)
    return call.ask(reading.team_at(call.mesh, shard, {}))[0]


def _blank() -> Remote[..., Any]:
    """State comes after creation, so that a function may refer to itself."""
    return Remote.__new__(Remote)


def _combined(replies: list[Future[Any]], combine: Combine) -> Future[Any]:
    return futures.all_done(replies).then(lambda _: combine({at: reply.get() for at, reply in enumerate(replies)}))


def _forward[R](reply: Future[R], port: Port[R]) -> None:
    if isinstance(error := reply.exception(), Exception):
        port.exception(error)
    else:
        port.send(reply.get())
