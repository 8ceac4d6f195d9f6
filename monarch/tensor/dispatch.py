"""From one of torch's operators on the client to an instruction for the ranks."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from monarch.runtime import frames
from monarch.tensor import interpreter, plans, reading, torch_hooks
from monarch.tensor.layout import Layout
from monarch.tensor.operators import Constant, from_bytes, to_bytes
from monarch.tensor.plans import Plan, Result, Traits, describe
from monarch.tensor.state import active
from monarch.tensor.storage import Handle, Storage, check, misuse, wrap
from monarch.tensor.torch_hooks import OpOverload

if TYPE_CHECKING:
    from monarch.tensor.mesh import DeviceMesh

aten = torch.ops.aten

BYTES_AN_OPERATION = 64 << 10

# Tensors that our own code makes stay local, but for these files, which call torch on the user's behalf.
_USERS_BEHALF = (os.path.join(os.path.dirname(__file__), "tensor.py"), torch_hooks.__file__)

Special = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]

_operators: dict[int, tuple[Traits, Special | None]] = {}
"""By id, as an operator's own hash is slow."""
_default_dtype = torch.get_default_dtype


@torch_hooks.hidden_from_dynamo
def dispatch(_: object, op: OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
    """`__torch_dispatch__`, of both the tensor and the mode."""
    traits, special = _operators.get(id(op)) or _learn(op)
    if special and (result := special(op, args, kwargs or {})) is not NotImplemented:
        return result
    key: list[Any] = [traits, _default_dtype()]
    tensors: list[Any] = []
    numbers: list[Any] = []
    describe(args, key, tensors, numbers, traits.takes_any_number)
    if kwargs:
        key += kwargs
        describe(kwargs.values(), key, tensors, numbers, traits.takes_any_number)

    stream, is_plain, reads = active.stream, not active.recording, []
    if tensors:
        try:
            mesh = tensors[0]._held.mesh
            for tensor in tensors:
                storage = tensor._held
                reads.append(storage.id)
                if not (storage.is_plain and storage.mesh is mesh and storage.stream is stream):
                    is_plain = False
        except AttributeError:
            return _mixed(traits, args, kwargs or {}, tensors)
        if not is_plain and any(tensor._held.mesh is not mesh for tensor in tensors):
            return _mixed(traits, args, kwargs or {}, tensors)
    elif (mesh := _mesh_for_factory(sys._getframe())) is None:
        return op(*args, **kwargs or {})
    else:
        is_plain = False

    plan = plans.known.get(whole := tuple(key)) or plans.add_plan(whole, args, kwargs or {}, tensors, len(numbers))
    if is_plain:
        if layout := plan.fresh:
            storage = Storage(mesh, stream, layout.nbytes)
            mesh.engine.issue(mesh.team, plan.code, reads, (storage.id,), numbers)
            return wrap(storage, layout)
        if (layout := plan.view) and not torch.is_inference_mode_enabled():
            return wrap(tensors[0]._held, layout)
    else:
        check(traits.name, tensors, () if traits.only_reshapes else plan.writes)
    return _carry_out(plan, mesh, tensors, reads, numbers, is_plain)


class MeshMode(torch_hooks.Mode):
    __torch_dispatch__ = dispatch


def upload(tensor: torch.Tensor, mesh: DeviceMesh) -> Any:
    """A copy of a local tensor on every rank of a mesh."""
    with torch_hooks.without_dispatch():
        layout, data = Layout.fresh(tensor), to_bytes(tensor.detach().cpu())
        storage = Storage(mesh, active.stream, layout.nbytes)
        if tensor.numel() == 1 and tensor.is_cpu:
            storage.known, storage.is_plain = from_bytes(layout, data), False
    mesh.engine.issue(
        mesh.team, Constant(layout).encode(), (), (storage.id,), data, 1 + len(data) // BYTES_AN_OPERATION
    )
    return wrap(storage, layout)


def rebind(tensor: Any, storage: Storage, layout: Layout) -> None:
    """Make an existing tensor another view, as `t.data = ...` does."""
    with torch_hooks.without_dispatch(), _inference_as_for(tensor):
        torch.Tensor.data.__set__(tensor, wrap(storage, layout))  # type: ignore[attr-defined]
    tensor._held.departures += 1
    tensor._held, tensor._layout = storage, layout
    if active.recording and not active.recording.has_made(storage):
        active.recording.refuse("it gives a tensor from outside another shape or storage")


def _carry_out(
    plan: Plan, mesh: DeviceMesh, tensors: list[Any], reads: list[int], numbers: list[Any], is_plain: bool
) -> Any:
    made: list[Storage] = []

    def make(result: Result) -> Any:
        source, layout = result
        if layout is None:
            return tensors[source or 0]
        if source is None:
            made.append(Storage(mesh, active.stream, layout.nbytes))
            return wrap(made[-1], layout)
        with _inference_as_for(tensors[source]):
            view = wrap(tensors[source]._held, layout)
        if active.recording:
            active.recording.derive(view)
        return view

    results = plans.build(plan.results, make)
    if plan.code:
        if not is_plain:
            _update_known(plan, tensors, numbers, made)
        outputs = reads[:1] if plan.overwrites else [storage.id for storage in made]
        mesh.engine.issue(mesh.team, plan.code, reads, outputs, numbers)
    for at, source, layout in plan.reshaped:
        storage = tensors[source]._held
        storage.nbytes = max(storage.nbytes, layout.nbytes)
        rebind(tensors[at], storage, layout)
    return results


def _update_known(plan: Plan, tensors: list[Any], numbers: list[Any], made: list[Storage]) -> None:
    """Repeat on the client what the ranks do to scalars that it knows."""
    values = [tensor._held.known_value() for tensor in tensors]
    written = [(tensors[at]._held, values[at]) for at in plan.writes]
    for storage, _ in written:
        storage.known = None
    if plan.is_knowable and all(value is not None for value in values):
        assert plan.code
        # If this fails, so will the ranks, which report it.
        with contextlib.suppress(RuntimeError), torch_hooks.without_dispatch(), torch.inference_mode():
            results = interpreter.decode(plan.code).run(None, values, numbers)  # type: ignore[arg-type]
            for storage, value in [*written, *zip(made, results, strict=False)]:
                storage.known, storage.is_plain = value, False


def _inference_as_for(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """A view is an inference tensor only if its base is."""
    is_inference = tensor.is_inference()
    is_same = is_inference == torch.is_inference_mode_enabled()
    return contextlib.nullcontext() if is_same else torch.inference_mode(is_inference)


def _mesh_for_factory(dispatching: FrameType) -> DeviceMesh | None:
    filename = dispatching.f_back.f_code.co_filename if dispatching.f_back else ""
    is_local = filename.startswith(torch_hooks.LOCAL_CODE) or (
        frames.is_runtime(filename) and filename not in _USERS_BEHALF
    )
    return None if is_local else active.mesh


def _mixed(traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]) -> Any:
    """For tensors that are not all on one mesh. A scalar can go along, as one on the CPU can with those on a GPU."""
    held = [tensor for tensor in tensors if isinstance(tensor, Handle)]
    if not held:
        return traits.op(*args, **kwargs)
    first = next((tensor for tensor in held if tensor._held.known_value() is None), held[0])
    written = torch_hooks.tree_leaves(
        [
            value
            for name, value in [*zip(traits.parameters, args, strict=False), *kwargs.items()]
            if name in traits.written
        ]
    )
    first = next((tensor for tensor in written if isinstance(tensor, Handle)), first)
    mesh = first._held.mesh

    def bring(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or (isinstance(value, Handle) and value._held.mesh is mesh):
            return value
        known = reading.known(value) if isinstance(value, Handle) else value
        may_come = value.dim() == 0 or (traits.op is aten.copy_.default and not isinstance(value, Handle))
        if known is None or not may_come or any(value is each for each in written):
            check(traits.name, [first, value])
        assert known is not None
        if value.requires_grad and torch.is_grad_enabled():
            raise misuse(traits.name, "LOCAL_TENSOR", "A local tensor cannot get a gradient from the ranks.")
        if active.recording and value.numel() > 1:
            active.recording.refuse("it copies a local tensor to the ranks")
        return upload(known, mesh)

    return dispatch(None, traits.op, (), *torch_hooks.tree_map(bring, (args, kwargs)))


def _lift(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`torch.tensor` and `torch.from_numpy` end in this."""
    mesh = None if isinstance(args[0], Handle) else _mesh_for_factory(sys._getframe(1))
    return upload(args[0], mesh) if mesh else args[0]


def _read(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return reading.scalar(args[0]) if isinstance(args[0], Handle) else NotImplemented


def _equal(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not any(isinstance(each, Handle) for each in args):
        return NotImplemented
    if op is aten.allclose.default:
        return reading.scalar(aten.all.default(_decompose(aten.isclose.default, args, kwargs)))
    return args[0].shape == args[1].shape and reading.scalar(aten.all.default(aten.eq.Tensor(*args)))


def _compatible(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return isinstance(args[0], Handle) == isinstance(args[1], Handle)


def _decompose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _mode_again():
        return torch_hooks.decompose(op, args, kwargs)


@contextlib.contextmanager
def _mode_again() -> Iterator[None]:
    """torch turns a mode off while it handles an operator."""
    if active.mesh is None:
        yield
        return
    torch_hooks.push_mode(MeshMode())
    try:
        yield
    finally:
        torch_hooks.pop_mode()


def _locally(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


_SPECIAL: dict[str, Special] = {
    "aten.lift_fresh.default": _lift,
    "aten._local_scalar_dense.default": _read,
    "aten.equal.default": _equal,
    "aten.allclose.default": _equal,
    "aten._has_compatible_shallow_copy_type.default": _compatible,
}


def _learn(op: OpOverload) -> tuple[Traits, Special | None]:
    traits = Traits(op)
    special = _SPECIAL.get(traits.name) or (_decompose if traits.is_composite else None)
    return _operators.setdefault(id(op), (traits, _locally if op.namespace == "profiler" else special))
