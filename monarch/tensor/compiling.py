"""Sending many operations at once, and recording a function so that one message runs it again."""

import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, overload

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from monarch.runtime.serialize import Payload
from monarch.tensor import outbox, slots, torch_hooks
from monarch.tensor.aliasing import Aliased
from monarch.tensor.engine import Engine, live_engines, storage_ids
from monarch.tensor.interpreter import Instruction
from monarch.tensor.layout import Layout
from monarch.tensor.operators import Define, Replay
from monarch.tensor.outbox import Team
from monarch.tensor.state import active
from monarch.tensor.storage import Handle, Storage, check, misuse, storage_problem, wrap

_MOST_LOAD = 64
"""What a replay counts for at most, so that the client can be some way ahead of the ranks."""
_MOST_PROGRAMS = 256
_REPLAY = Replay().encode()


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Hold the operations within this back, and send them together at its end."""
    token, depth = object(), active.coalescing
    try:
        outbox.holders.append(token)
        active.coalescing = depth + 1
        yield
    finally:
        active.coalescing = depth
        if token in outbox.holders:
            outbox.holders.remove(token)
        if not depth:
            for engine in live_engines():
                engine.outbox.catch_up()


class Recording:
    """Notes what a function issues while it runs in the usual way."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._given = {tensor._held for tensor in arguments}
        self._derived = {id(tensor): tensor for tensor in arguments}
        self.is_ambiguous = False
        """It reached an argument's storage in another way too, which a replay could not tell apart."""
        self.changed: dict[int, weakref.ref[torch.Tensor]] = {}
        self.engine: Engine | None = None
        self.steps: list[tuple[Team, Instruction]] = []
        self.own: dict[int, weakref.ref[Storage]] = {}
        self.outside: dict[int, Storage] = {}
        self.written: set[int] = set()
        self.exposed: set[int] = set()
        self.refusal: str | None = None
        self.settings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Of the modules and optimizers that it has run."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def note(used: Any, *_: object) -> None:
            if active.recording is self:
                self.settings.setdefault(used, _settings_of(used))

        with register_module_forward_pre_hook(note), register_optimizer_step_pre_hook(note):
            try:
                active.recording = self
                yield
            finally:
                active.recording = None

    def add(self, engine: Engine, team: Team, instruction: Instruction) -> None:
        if engine is not (self.engine or engine):
            self.refuse("it uses procs that were spawned apart")
        self.engine = engine
        self.steps.append((team, instruction))

    def made(self, storage: Storage) -> None:
        if storage.lender is None:
            self.own[storage.id] = weakref.ref(storage)

    def has_made(self, storage: Storage) -> bool:
        return storage.id in self.own

    def derive(self, view: Any) -> None:
        if view._held in self._given:
            self._derived[id(view)] = view

    def use(self, tensors: Sequence[Any], writes: Collection[int]) -> None:
        for at, tensor in enumerate(tensors):
            if not self.has_made(storage := tensor._held):
                self.is_ambiguous |= storage in self._given and id(tensor) not in self._derived
                self.outside.setdefault(storage.id, storage)  # The lender comes before its alias.
                if at in writes:
                    self.written.add(storage.id)
                    self.changed[storage.id] = weakref.ref(torch_hooks.base_of(tensor))

    def expose(self, storages: Sequence[Storage]) -> None:
        self.exposed.update(storage.id for storage in storages)

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def kept(self, returned: Collection[int]) -> bool:
        """Whether a tensor that it made lives on, other than as a result."""
        return any(storage() is not None for each, storage in self.own.items() if each not in returned)


class _Program:
    """A recording, as the ranks hold it. Its inputs are the arguments' storages, and then those that it captured."""

    def __init__(self, recording: Recording, arguments: list[Storage], result: Any) -> None:
        given = [storage.id for storage in arguments]
        captured = [storage for each, storage in recording.outside.items() if each not in given]
        self.inputs = [*given, *(storage.id for storage in captured)]
        self.captured = [weakref.ref(storage) for storage in captured]
        self.departures = [storage.departures for storage in captured]
        self.writes = [at for at, each in enumerate(self.inputs) if each in recording.written]
        self.forgets = [at for at, each in enumerate(self.inputs) if each in recording.written | recording.exposed]
        self.changed = [tensor for each, tensor in recording.changed.items() if each not in given]
        self.made: dict[int, tuple[Any, Any, int]] = {}
        self.result = torch_hooks.tree_map(functools.partial(self._outline, recording), result)
        self.engine, self.steps = recording.engine, recording.steps
        self.settings = recording.settings
        self.is_verified = False
        self.id: int | None = None

    def _outline(self, recording: Recording, leaf: Any) -> Any:
        if not isinstance(leaf, Handle):
            return leaf
        storage = leaf._held
        if recording.has_made(storage):
            self.made[storage.id] = (storage.mesh, storage.stream, storage.nbytes)
            return _Output(len(self.inputs) + list(self.made).index(storage.id), leaf._layout)
        return _Output(self.inputs.index(storage.id), leaf._layout)

    def holds_for(self, arguments: list[Storage], captured: list[Storage]) -> bool:
        """Whether the function would still do what it did. `captured` are those of its own that are left."""
        return (
            [storage.departures for storage in captured] == self.departures
            and not (self.engine and self.engine.ended)
            # An argument that it also uses from outside would be two inputs, where there is one.
            and not any(storage in captured for storage in arguments)
            and all(_settings_of(used) == settings for used, settings in self.settings.items())
        )

    def difference(self, other: _Program) -> str | None:
        """Where two recordings of one function part."""
        if self.captured != other.captured:
            return "it used other tensors from outside"
        for mine, theirs in zip(self._canonical(), other._canonical(), strict=False):
            if mine[1:] != theirs[1:]:
                return f"it issued another operation, or the same with other numbers, here:\n{theirs[0]}"
        if len(self.steps) != len(other.steps):
            return f"it issued {len(other.steps)} operations, where it had issued {len(self.steps)}"
        return None if repr(self.result) == repr(other.result) else "it returned something else"

    def _canonical(self) -> Iterator[tuple[Any, ...]]:
        names = {each: at for at, each in reversed(list(enumerate(self.inputs)))}
        for team, (code, site, reads, outputs, extra) in self.steps:
            ids = [names.setdefault(each, len(self.inputs) + len(names)) for each in (*reads, *outputs)]
            yield site, team, code, ids, slots.contents(extra) if isinstance(extra, Payload) else repr(extra)

    def define(self) -> None:
        assert self.engine
        results = [*self.made, *(self.inputs[at] for at in self.writes)]
        steps: list[tuple[Sequence[int], Instruction | int]] = []
        ranks = tuple(sorted({rank for team, _ in self.steps for rank in team.ranks}))
        later = {*self.inputs, *self.made}
        for team, instruction in reversed(self.steps):  # Each temporary is freed after its last use.
            last_used = {*instruction[2], *instruction[3]} - later
            steps += [*((ranks, each) for each in last_used), (team.ranks, instruction)]
            later |= last_used
        self.team, self.load = self.engine.outbox.team(ranks), min(len(self.steps), _MOST_LOAD)
        program = next(storage_ids)
        self.engine.outbox.free_with(self, self.team, program)
        self.engine.issue(self.team, Define().encode(), (), (program,), (self.inputs, steps[::-1], results))
        self.id = program

    def replay(self, name: str, storages: list[Storage]) -> Any:
        for at, storage in enumerate(storages):
            if not storage.is_plain and (problem := storage_problem(storage, at in self.writes, storage.stream)):
                raise misuse(name, problem[0], f"A tensor that it uses {problem[1]}")
        for at in self.forgets:
            storages[at].known = None
        made = [Storage(*each) for each in self.made.values()]
        if self.engine:
            if self.id is None:
                self.define()
            outputs = [storage.id for storage in (*made, *(storages[at] for at in self.writes))]
            self.engine.issue(
                self.team, _REPLAY, [self.id or 0, *(each.id for each in storages)], outputs, None, self.load
            )
        storages += made
        if type(self.result) is _Output:
            return self.result.on(storages)
        return torch_hooks.tree_map(lambda leaf: leaf.on(storages) if type(leaf) is _Output else leaf, self.result)


class _Output:
    def __init__(self, index: int, layout: Layout) -> None:
        self._index, self._layout = index, layout

    def on(self, storages: list[Storage]) -> Any:
        return wrap(storages[self._index], self._layout)

    def __repr__(self) -> str:
        return f"{self._index} {self._layout.fields}"


class _Compiled:
    def __init__(self, function: Callable[..., Any], verify: bool) -> None:
        self._function, self._verify = function, verify
        self._name = getattr(function, "__name__", repr(function))
        self._programs: dict[tuple[Any, ...], _Program] = {}
        self._refusals: dict[tuple[Any, ...], int] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if active.recording:
            return self._function(*args, **kwargs)
        tensors: list[Any] = []
        parts = [active.mesh, active.stream, torch.is_grad_enabled(), torch.get_default_dtype()]
        parts += [torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"), bool(kwargs)]
        self._describe((args, kwargs) if kwargs else args, parts, tensors, {})
        key, storages = tuple(parts), [tensor._held for tensor in tensors]
        program = self._programs.get(key)
        if program:
            captured = [storage for each in program.captured if (storage := each()) is not None]
            if not program.holds_for(storages, captured):
                program = None
            elif program.is_verified:
                result = program.replay(self._name, [*storages, *captured])
                if program.writes:  # So that autograd refuses a graph that needs their old values.
                    changed = [tensors[at] for at in program.writes if at < len(tensors)]
                    changed += [tensor for each in program.changed if (tensor := each()) is not None]
                    torch.autograd.graph.increment_version(changed)
                return result
        if self._refusals.get(key, 0) > 1:
            return self._run_uncompiled(args, kwargs)
        return self._record(key, program, tensors, args, kwargs)

    def _run_uncompiled(self, args: Any, kwargs: dict[str, Any]) -> Any:
        with coalescing():
            return self._function(*args, **kwargs)

    def _record(
        self, key: tuple[Any, ...], earlier: _Program | None, tensors: list[Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        aliased = Aliased((args, kwargs), tensors)
        if aliased.splits_container:
            return self._run_uncompiled(args, kwargs)
        args, kwargs = aliased.arguments
        recording, storages = Recording(list(aliased.aliases.values())), [tensor._held for tensor in tensors]
        with aliased.passing_changes_on(), coalescing(), recording.running():
            result = self._function(*args, **kwargs)
            ids = self._check_result(recording, result)
        if aliased.has_changed_container:
            recording.refuse("it changes a list or dict that it is given")
        if recording.is_ambiguous:
            return result
        if not recording.refusal and recording.kept(ids):
            gc.collect()
        if recording.kept(ids):
            recording.refuse(
                "tensors that it makes live on without being returned, as a `.grad` that is not reset does"
            )
        if recording.refusal:
            # The first call may only have made state, such as an optimizer's.
            self._refusals[key] = self._refusals.get(key, 0) + 1
            if self._refusals[key] > 1:
                warnings.warn(
                    f"{self._name} cannot be replayed, so it runs uncompiled: {recording.refusal}.", stacklevel=4
                )
            return result
        program = _Program(recording, storages, result)
        if earlier and (difference := earlier.difference(program)):
            del self._programs[key]
            raise RuntimeError(
                f"{self._name} cannot be compiled, as two like calls did different things: {difference}\n"
                "Pass whatever varies as a distributed tensor."
            )
        program.is_verified = earlier is not None or not self._verify
        if len(self._programs) >= _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        return result

    def _check_result(self, recording: Recording, result: Any) -> set[int]:
        """Returns the ids of its storages."""
        ids = set()
        for leaf in torch_hooks.tree_leaves(result):
            if isinstance(leaf, Handle):
                self._refuse_grad(leaf, "result")
                check(self._name, [leaf], any_stream=True)
                ids.add(leaf._held.id)
            elif isinstance(leaf, torch.Tensor):
                recording.refuse("it returns a local tensor")
        return ids

    def _describe(self, values: Any, key: list[Any], tensors: list[Any], firsts: dict[int, int]) -> None:
        for value in values:
            if isinstance(value, Handle):
                self._refuse_grad(value, "argument")
                storage = value._held
                key += (value._layout, storage.mesh, storage.stream, firsts.setdefault(storage.id, len(tensors)))
                tensors.append(value)
            elif isinstance(value, torch.Tensor):
                raise misuse(self._name, "LOCAL_TENSOR", "Copy its argument with `monarch.to_mesh(tensor, mesh)`.")
            elif isinstance(value, tuple | list | dict):
                key += (type(value), len(value), *(value if isinstance(value, dict) else ()))
                self._describe(value.values() if isinstance(value, dict) else value, key, tensors, firsts)
            elif isinstance(value, float | complex):  # 0.0 equals -0.0, and a NaN equals nothing.
                key += (type(value), repr(value))
            elif type(value).__hash__ is None:
                raise TypeError(
                    f"An argument of a compiled function must be hashable, unlike a {type(value).__name__}."
                )
            else:
                key += (type(value), value, getattr(value, "training", None))

    def _refuse_grad(self, tensor: torch.Tensor, role: str) -> None:
        if tensor.requires_grad:
            explanation = f"Autograd cannot follow a replay, so no {role} may require grad. Use `detach()`."
            raise misuse(self._name, "REQUIRES_GRAD", explanation)


def _settings_of(used: Any) -> Any:
    """The Python values that a training loop changes from outside. A distributed tensor is an input like any other."""
    if isinstance(used, torch.nn.Module):
        return used.training
    return [
        id(value) if isinstance(value, Handle) else value.tolist() if isinstance(value, torch.Tensor) else value
        for group in used.param_groups
        for value in torch_hooks.tree_leaves({**group, "params": len(group["params"])})
    ]


@overload
def compile[**P, R](function: Callable[P, R], verify: bool = True) -> Callable[P, R]: ...
@overload
def compile[**P, R](*, verify: bool = True) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def compile(function: Any = None, verify: bool = True) -> Any:
    """Record a function's operations, and from then on have the ranks repeat them, without running its body.

    There is a recording for each set of argument values and tensor layouts. With `verify`, the second call records
    again, and raises if it did anything else.
    """
    if function is None:
        return functools.partial(compile, verify=verify)
    compiled = _Compiled(function, verify)
    return functools.wraps(function)(lambda *args, **kwargs: compiled.call(args, kwargs))
