"""Deciding what to do about models and optimizers after a failed cell. This module does not import torch."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from monarch.logs.orders import Site
from monarch.runtime.selector import name_ranks

_WAYS_OUT = (
    "Nothing was changed. Load a checkpoint into the model and its optimizer on every rank, or build both again. "
    "With DDP, `copy_replica(model, optimizer, source=RANK)` copies one rank's to all; `trust(model, optimizer)` "
    "goes on with them as they are. Both are in monarch.replicas."
)


class ModelState(NamedTuple):
    members: tuple[int, ...]
    is_mid_iteration: bool
    has_gradients: bool
    syncs_buffers: bool
    hand_updated_weights: int | None
    """A checksum, for a DDP model that has no optimizer to count the steps of."""


class OptimizerState(NamedTuple):
    kind: str
    """"replicated" (plain DDP), "sharded", or "local" (no model that we know)."""
    members: tuple[int, ...]
    steps: int
    """Finished during this cell."""
    is_mid_step: bool
    schedules: dict[Hashable, int]
    """How far each of its schedulers has got."""
    samples: dict[int, int]
    """Checksums of some weights before a step, by its number. 0 is the start of the cell."""
    weights: int
    """A checksum of some of each parameter, now."""
    is_synced: bool
    """Whether the gradients of its last step were averaged."""
    collectives_at_step: int
    collectives: int
    """With NCCL, how many had been issued at the last step, and by now. With gloo, 0."""


class Survey(NamedTuple):
    """What one rank holds."""

    groups: list[Any]
    can_reconnect: bool
    models: dict[Hashable, ModelState]
    optimizers: dict[Hashable, OptimizerState]
    scalers: dict[Hashable, tuple[dict[str, Any], bool]]
    """The state of each GradScaler, and whether it is in the middle of a step."""
    accumulation: tuple[int, bool]
    """Where Accelerate is between two steps."""
    epochs: dict[Hashable, int]
    """Of Accelerate's data loaders."""
    orders: dict[Site, int]
    default_group: str | None


@dataclass
class Repairs:
    """What every rank is to do. Models and optimizers are given by name and members."""

    reset: set[Hashable] = field(default_factory=set)
    partial_gradients: set[Hashable] = field(default_factory=set)
    sync_buffers: set[Hashable] = field(default_factory=set)
    copy_from: dict[Hashable, int] = field(default_factory=dict)
    distrust: dict[Hashable, str] = field(default_factory=dict)
    scalers: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    epochs: dict[Hashable, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def restarts_iteration(self) -> bool:
        return bool(self.partial_gradients or self.copy_from)

    def __bool__(self) -> bool:
        return any(vars(self).values())


def replaced_reason(ranks: Collection[int], subject: str = "This model") -> str:
    return f"{subject} was in training when {name_ranks(ranks)} was replaced, which lost its part. {_WAYS_OUT}"


def plan(surveys: Mapping[int, Survey], selected: Collection[int], reconnected: bool, is_uneven: bool) -> Repairs:
    """`selected` are the ranks that ran the cell: the others cannot have missed a step of it. `is_uneven` says
    that they did not all end it at the same place.
    """
    repairs = Repairs()
    for name, models in _across({rank: survey.models for rank, survey in surveys.items()}):
        mid_iteration = any(model.is_mid_iteration for model in models.values())
        if mid_iteration or reconnected:
            repairs.reset.add(name)
        elif len({model.syncs_buffers for model in models.values()}) > 1:
            repairs.sync_buffers.add(name)
        ran = [model.has_gradients for rank, model in models.items() if rank in selected]
        if mid_iteration or len(set(ran)) > 1:
            repairs.partial_gradients.add(name)
        if is_uneven and len({model.hand_updated_weights for rank, model in models.items() if rank in selected}) > 1:
            _distrust(repairs, name, "its replicas differ, and it has no optimizer to show which is right")
    for name, states in _across({rank: survey.optimizers for rank, survey in surveys.items()}):
        members = next(iter(states.values())).members
        if states.keys() == set(members) and states.keys() <= set(selected):
            _plan_optimizer(repairs, name, states, is_uneven)
    _plan_accelerate(repairs, surveys)
    _plan_scalers(repairs, surveys)
    repairs.notes = list(dict.fromkeys(repairs.notes))
    return repairs


def _across[T](by_rank: Mapping[int, Mapping[Hashable, T]]) -> Iterator[tuple[Hashable, dict[int, T]]]:
    for name in dict.fromkeys(name for named in by_rank.values() for name in named):
        yield name, {rank: named[name] for rank, named in by_rank.items() if name in named}


def _plan_optimizer(repairs: Repairs, name: Hashable, states: dict[int, OptimizerState], is_uneven: bool) -> None:
    first = next(iter(states.values()))
    schedulers = set.intersection(*(set(state.schedules) for state in states.values()))
    progress = {
        rank: (state.steps, sum(map(state.schedules.__getitem__, schedulers))) for rank, state in states.items()
    }
    # NCCL lets a rank run ahead of its GPU, and so step on the garbage that an aborted collective leaves.
    matched = min(state.collectives for state in states.values())
    whole = [rank for rank, state in states.items() if not state.is_mid_step and state.collectives_at_step <= matched]
    same_weights = first.kind == "replicated" and len({state.weights for state in states.values()}) == 1
    if len(set(progress.values())) == 1 and (len(whole) == len(states) or same_weights):
        return
    source = max(whole, key=progress.__getitem__, default=None)
    furthest = max((progress[rank] for rank in whole), default=None)
    behind = [rank for rank in states if rank not in whole or progress[rank] != furthest]
    only_scheduler = source is not None and all(
        rank in whole and states[rank].steps == states[source].steps for rank in behind
    )
    missed = f"{name_ranks(behind)} did not finish {'scheduler' if only_scheduler else 'optimizer'}.step()"
    if first.kind == "local":
        if is_uneven:
            repairs.notes.append(f"Warning: {missed}. If the ranks hold copies of one model, those now differ.")
    elif (obstacle := _obstacle(states, source, whole, behind)) or source is None:
        if not same_weights:  # As after DDP's join(), which evens them out itself.
            _distrust(repairs, name, f"{missed}, and {obstacle}")
    else:
        repairs.copy_from[name] = source
        repairs.notes.append(
            f"{missed.capitalize()}, so parameters, optimizer and scheduler state were copied from rank {source}."
        )


def _plan_accelerate(repairs: Repairs, surveys: Mapping[int, Survey]) -> None:
    if len({survey.accumulation for survey in surveys.values()}) > 1:
        repairs.partial_gradients |= _all_models(surveys)
    for name, epochs in _across({rank: survey.epochs for rank, survey in surveys.items()}):
        if len(set(epochs.values())) > 1:
            repairs.epochs[name] = max(epochs.values())


def _plan_scalers(repairs: Repairs, surveys: Mapping[int, Survey]) -> None:
    is_restarting = repairs.restarts_iteration
    for name, scalers in _across({rank: survey.scalers for rank, survey in surveys.items() if survey.models}):
        first, *others = scalers.values()
        if any(each != first for each in others) or (is_restarting and first[1]):
            repairs.scalers[name] = first[0]  # Any scale is right, so long as all ranks have the same.
            repairs.partial_gradients |= _all_models(surveys)


def _all_models(surveys: Mapping[int, Survey]) -> set[Hashable]:
    return {name for survey in surveys.values() for name in survey.models}


def _distrust(repairs: Repairs, name: Hashable, why: str) -> None:
    repairs.distrust[name] = f"This model is out of step: {why}. {_WAYS_OUT}"
    repairs.notes.append(f"A model is out of step: {why}. {_WAYS_OUT}")


def _obstacle(states: dict[int, OptimizerState], source: int | None, whole: list[int], behind: list[int]) -> str:
    """Why no copy is known to be right, or nothing if the source's is."""
    if source is None:
        return "no rank has a whole step to copy"
    leader = states[source]
    if leader.kind == "sharded":
        return "its state is sharded, so no other rank has a copy"
    shared_past = all(
        leader.steps - states[rank].steps <= 1
        and all(leader.samples.get(step, sample) == sample for step, sample in states[rank].samples.items())
        for rank in whole
    )
    shared_start = len({state.samples[0] for state in states.values()}) == 1
    leaders_agree = all(states[rank].weights == leader.weights for rank in states if rank not in behind)
    if leader.is_synced and shared_start and shared_past and leaders_agree:
        return ""
    return "its replicas differed before that, as if they were meant to"
