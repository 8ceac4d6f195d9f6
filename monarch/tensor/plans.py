"""Working out what an operator does to tensors of certain layouts, by running it once on fake ones.

That takes a hundred times as long as looking the plan up again, so `describe` reduces a call to a key.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from monarch.tensor import torch_hooks
from monarch.tensor.layout import Layout
from monarch.tensor.operators import Operator, Slot, flatten
from monarch.tensor.storage import Handle
from monarch.tensor.torch_hooks import OpOverload

# What schemas leave unsaid.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_UNDECLARED_WRITES = {"running_mean", "running_var"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"}
_FILLS = {"fill_", "zero_", "copy_"}
_ELEMENTWISE = {*_FILLS, "full", "full_like", "scalar_tensor", "zeros", "ones", "_to_copy", "clone", "zeros_like"}
_RESIZES = {"resize_", "resize_as_"}

_MOST_PLANS = 20_000


class Traits:
    """What is true of an operator whatever its arguments."""

    def __init__(self, op: OpOverload) -> None:
        schema, tags = torch_hooks.schema_of(op), op.tags
        self.op, self.name = op, str(op)
        self.short_name = name = schema.name.partition("::")[2]
        self.is_composite = torch_hooks.is_composite(op)
        self.is_elementwise = torch.Tag.pointwise in tags or name.startswith("_foreach_") or name in _ELEMENTWISE
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        has_sizes = any("List[int]" in str(argument.type) for argument in schema.arguments)
        is_simple = self.is_elementwise or name.startswith("_fused_")
        self.takes_any_number = op.namespace == "aten" and is_simple and not has_sizes
        """The values of its numbers have no bearing on the layouts of its results."""
        self.only_reshapes = torch.Tag.inplace_view in tags and name not in _RESIZES
        self.parameters: list[str] = [argument.name for argument in schema.arguments]
        self.written = {each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write}
        self.is_view = not self.written and (
            name in _UNDECLARED_VIEWS or any(result.alias_info for result in schema.returns)
        )


class Result(NamedTuple):
    """A tensor that an operator returns. A new one has no `source`, and the source itself has no `layout`."""

    source: int | None
    layout: Layout | None


class Plan:
    code: bytes | None
    """None if the ranks have nothing to do."""
    writes: tuple[int, ...]
    overwrites: bool
    reshaped: list[tuple[int, int, Layout]]
    """The inputs that get another layout, each with the input whose storage it then has."""
    results: Any
    fresh: Layout | None
    view: Layout | None
    """These two are for the commonest plans, which only make one new tensor, or one view of the first."""
    is_knowable: bool
    operator: Operator

    def moved(self, tensors: list[Any]) -> Plan:
        """The plan for views that lie elsewhere in their storages, as the next batch of some data does."""
        plan = copy.copy(self)
        plan.code = dataclasses.replace(self.operator, inputs=tuple(tensor._layout for tensor in tensors)).encode()
        plan.is_knowable = False
        return plan


known: dict[tuple[Any, ...], Plan] = {}
_movable: dict[tuple[Any, ...], Plan] = {}


def describe(values: Iterable[Any], key: list[Any], tensors: list[Any], numbers: list[Any], any_number: bool) -> None:
    """Add to a call's key, and collect its tensors and the numbers that are sent with it."""
    for value in values:
        kind = type(value)
        if kind is Handle.public:
            tensors.append(value)
            key.append(value._layout)
        elif kind is int and not any_number:
            key.append(value)
        elif kind is float or kind is int or kind is complex:
            numbers.append(value)
            key.append(kind if any_number else (kind, value))
        elif kind is list or kind is tuple:
            key.append(list)
            describe(value, key, tensors, numbers, any_number)
            key.append(tuple)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
        else:
            key.append((value,) if kind is bool else value)


def add_plan(
    key: tuple[Any, ...], args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Any], numbers: int
) -> Plan:
    """The key begins with the operator's traits."""
    if len(known) >= _MOST_PLANS:
        known.clear()
        _movable.clear()
    anywhere = tuple(part.fields[:4] + part.fields[5:] if isinstance(part, Layout) else part for part in key)
    if similar := _movable.get(anywhere):
        return known.setdefault(key, similar.moved(tensors))
    plan = known[key] = _make_plan(key[0], args, kwargs, tensors, numbers)
    if plan.code and not plan.reshaped and key[0].short_name not in _RESIZES:
        _movable[anywhere] = plan
    return plan


def _make_plan(
    traits: Traits, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Any], numbers: int
) -> Plan:
    template = _Template(len(tensors), numbers, traits)
    arg_slots = tuple(map(template.slot, args))
    kwarg_slots = {name: template.slot(value) for name, value in kwargs.items()}
    by_name = {**dict(zip(traits.parameters, arg_slots, strict=False)), **kwarg_slots}
    written = traits.written
    if traits.short_name in _BATCH_NORMS and dict(zip(traits.parameters, args, strict=False)).get("training", True):
        written = _UNDECLARED_WRITES
    writes = tuple(
        sorted(at for name in written & by_name.keys() for at in flatten(by_name[name]) if at < len(tensors))
    )

    layouts: list[Layout] = [tensor._layout for tensor in tensors]
    fakes, storages, result = _run_on_fakes(traits, args, kwargs, tensors)

    def source_of(fake: torch.Tensor) -> int:
        for at, storage in enumerate(storages):
            if fake.untyped_storage() is storage:
                return at
        raise NotImplementedError(f"{traits.name} replaces the storage of a distributed tensor, which it cannot.")

    plan = Plan()
    plan.writes, plan.reshaped = writes, []
    for at in writes:
        source = source_of(fakes[at])
        if (layout := tensors[source]._layout.like(fakes[at])) is not layouts[at] or source != at:
            plan.reshaped.append((at, source, layout))
            layouts[at] = layout

    def result_of(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(result_of, value)) if isinstance(value, list) else tuple(map(result_of, value))
        if not isinstance(value, torch.Tensor):
            return value
        if same := [at for at in writes if fakes[at] is value]:
            return Result(same[0], None)
        if traits.is_view:
            return Result(source_of(value), layouts[source_of(value)].like(value))
        return Result(None, Layout.fresh(value))

    plan.results = result_of(result)
    leaves = [(at, each) for at, each in enumerate(_leaves(plan.results)) if isinstance(each, Result)]
    outputs = tuple((at, layout) for at, (source, layout) in leaves if layout and source is None)
    single = plan.results if isinstance(plan.results, Result) and not writes else None
    plan.fresh = single.layout if single and single.source is None else None
    plan.view = single.layout if single and single.source == 0 else None
    plan.overwrites = traits.short_name in _FILLS and layouts[0].is_whole
    everything = [*layouts, *(layout for _, layout in outputs)]
    are_scalars = all(each.nbytes == each.dtype.itemsize and each.device.type == "cpu" for each in everything)
    plan.is_knowable = traits.is_elementwise and not traits.is_random and are_scalars and not plan.reshaped
    plan.code = None
    if not (traits.is_view or traits.only_reshapes) and (outputs or writes or result is None):
        has_float = any(type(each) in (float, complex) for each in torch_hooks.tree_leaves((args, kwargs)))
        is_promoted = has_float or any(_is_inexact(each) for _, each in outputs)
        from_default = is_promoted and not any(map(_is_inexact, layouts))
        plan.operator = Operator(
            traits.name,
            tuple(layouts),
            tuple(template.constants),
            arg_slots,
            kwarg_slots,
            outputs,
            writes=writes,
            resized=tuple(at for at, _, _ in plan.reshaped),
            overwrites=plan.overwrites,
            default_dtype=torch.get_default_dtype() if from_default else None,
        )
        plan.code = plan.operator.encode()
    return plan


def build(results: Any, make: Callable[[Result], Any]) -> Any:
    if isinstance(results, Result):
        return make(results)
    return type(results)(build(each, make) for each in results) if isinstance(results, tuple | list) else results


def _leaves(results: Any) -> Iterator[Any]:
    if isinstance(results, tuple | list) and not isinstance(results, Result):
        for each in results:
            yield from _leaves(each)
    else:
        yield results


def _is_inexact(layout: Layout) -> bool:
    return layout.dtype.is_floating_point or layout.dtype.is_complex


def _run_on_fakes(traits: Traits, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Any]) -> Any:
    """The fakes, the storages that they began with, and the result."""

    def run(mode: AbstractContextManager[Any], device: str | None = None) -> Any:
        with mode:
            fakes = [tensor._layout.fake(tensor._held.nbytes, device) for tensor in tensors]
            storages, unused = [fake.untyped_storage() for fake in fakes], iter(fakes)

            def faked(value: Any) -> Any:
                if type(value) in (list, tuple):
                    return [faked(each) for each in value]
                return next(unused) if isinstance(value, torch.Tensor) else value

            return fakes, storages, traits.op(*faked(args), **{name: faked(each) for name, each in kwargs.items()})

    try:
        # A view does not depend on the device, and a loop that indexes needs a new plan in each round.
        return run(torch_hooks.without_dispatch(), "meta") if traits.is_view else torch_hooks.with_fakes(run)
    except torch_hooks.DEPENDS_ON_DATA:
        raise RuntimeError(
            f"The result of {traits.name} depends on a distributed tensor's values, which only the ranks have. "
            "Use an operation of fixed shape, such as torch.where, or do this in a `monarch.remote` function."
        ) from None
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
        raise error.with_traceback(None) from None  # The frames of torch's shape functions are of no help.


class _Template:
    """Gives each argument its place, in the order in which `describe` meets them."""

    def __init__(self, tensors: int, numbers: int, traits: Traits) -> None:
        self._tensors, self._numbers = iter(range(tensors)), iter(range(tensors, tensors + numbers))
        self._first_constant, self._traits = tensors + numbers, traits
        self.constants: list[Any] = []

    def slot(self, value: Any) -> Slot:
        if type(value) in (list, tuple) and any(map(self._varies, value)):
            return tuple(map(self._place, value))
        return self._place(value)

    def _varies(self, value: Any) -> bool:
        is_number = type(value) in (float, complex) or (type(value) is int and self._traits.takes_any_number)
        return is_number or isinstance(value, torch.Tensor)

    def _place(self, value: Any) -> int:
        if self._varies(value):
            return next(self._tensors if isinstance(value, torch.Tensor) else self._numbers)
        if isinstance(value, torch.Generator):
            raise TypeError(
                f"{self._traits.name} cannot use a generator of the client's, as the ranks draw the numbers. "
                "Leave it out, and call torch.manual_seed while the mesh is active."
            )
        if isinstance(value, torch.UntypedStorage):
            raise TypeError(f"{self._traits.name} cannot give a distributed tensor a local storage.")
        self.constants.append(value)
        return self._first_constant + len(self.constants) - 1
