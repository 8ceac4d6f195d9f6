"""The models and optimizers of one rank: surveying them after a failure, and carrying out repairs."""

import functools
import inspect
import zlib
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer, lr_scheduler

from monarch.collectives import accelerate_hooks, guards, model_hooks, stamps
from monarch.collectives.copying import copy_state, find_scalers, schedulers_of
from monarch.collectives.repair import ModelState, OptimizerState, Repairs, Survey, replaced_reason
from monarch.collectives.steps import StepLog, checksum, parameters_of, sample
from monarch.collectives.world import World
from monarch.logs import orders

_NO_RESET = (
    "This model was in use when the mesh recovered from a failure, and this version of torch has no way to "
    "reset it. Wrap its module again, in a new DistributedDataParallel or with fully_shard."
)
_UNKNOWN_MODEL = (
    "Warning: a model is in training outside DDP and FSDP. If the ranks hold copies of it, give the replaced ones "
    "its weights and optimizer state before going on."
)


class Training:
    def __init__(self, world: World) -> None:
        self._world = world
        self.steps = StepLog(self._unwaited_collectives, self._follow_on_gpu)
        self._watch_ddp_construction()
        composite = (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler, lr_scheduler.ReduceLROnPlateau)
        for kind in (Optimizer, lr_scheduler.LRScheduler, *composite, torch.amp.GradScaler):
            stamps.stamp_instances(kind)
        accelerate_hooks.stamp_loaders()

    def survey(self) -> Survey:
        models, optimizers = self._find()
        optimized = [model for each in optimizers.values() for model in _holders(models.values(), each)]
        trusted = {name: each for name, each in optimizers.items() if not guards.is_distrusted(each)}
        return Survey(
            [group.spec for group in self._world.groups.values()],
            self._world.can_reconnect(),
            {name: self._model_state(model, model in optimized) for name, model in models.items()},
            {name: self._optimizer_state(each, models) for name, each in trusted.items()},
            {name: (each.state_dict(), model_hooks.is_scaler_mid_step(each)) for name, each in find_scalers().items()},
            accelerate_hooks.batches_accumulated(),
            accelerate_hooks.epochs(),
            orders.counts(),
            dist.group.WORLD.group_name if dist.group.WORLD else None,
        )

    def repair(self, repairs: Repairs) -> None:
        models, optimizers = self._find()
        for name, model in models.items():
            if name in repairs.reset:
                self._reset(model)
            if name in repairs.distrust:
                guards.distrust(model, repairs.distrust[name])
            if name in repairs.sync_buffers:
                model.require_forward_param_sync = True
            if name in repairs.reset or name in repairs.partial_gradients:
                _require_fresh_start(model, name in repairs.partial_gradients)
        for name, scaler in find_scalers().items() if repairs.scalers else ():
            if name in repairs.scalers:
                model_hooks.load_scaler(scaler, repairs.scalers[name])
        if repairs.restarts_iteration:
            accelerate_hooks.restart_accumulation()
        accelerate_hooks.set_epochs(repairs.epochs)
        for name, source in repairs.copy_from.items():
            if optimizer := optimizers.get(name):
                holders = _holders(models.values(), optimizer)
                copy_state(parameters_of(optimizer), [optimizer], source, holders[0].process_group)
                for model in holders:
                    _require_fresh_start(model, gradients_are_partial=True)
        for name, reason in repairs.distrust.items():
            if optimizer := optimizers.get(name):
                for subject in (optimizer, *_holders(models.values(), optimizer)):
                    guards.distrust(subject, reason)

    def distrust_shared_with(self, replaced: Collection[int]) -> list[str]:
        """Guard what had a part on the replaced ranks. Returns what the user should be told."""
        notes = []
        models, optimizers = self._find()
        shared: list[Any] = [model for model in models.values() if not set(_members(model)).isdisjoint(replaced)]
        for optimizer in optimizers.values():
            kind, members = self._classify(optimizer, models.values())
            if kind != "local" and not set(members).isdisjoint(replaced):
                shared.append(optimizer)
            elif kind == "local" and self.steps.has_ever_stepped(optimizer):
                notes = [_UNKNOWN_MODEL]
        for subject in shared:
            guards.distrust(subject, replaced_reason(replaced))
        return [replaced_reason(replaced, "A model")] * bool(shared) + notes

    def _find(self) -> tuple[dict[Hashable, Any], dict[Hashable, Optimizer]]:
        found = stamps.instances(DDP, FSDPModule, Optimizer)
        # An object whose constructor raised lives on in the traceback.
        ddp = [each for each in found if isinstance(each, DDP) and hasattr(each, "_comm_hooks")]
        self.steps.ddp_models.update(ddp)
        ddp = [model for model in ddp if self._world.find(model.process_group)]
        sharded: list[Any] = [each for each in found if isinstance(each, FSDPModule)]
        inner = {id(part) for each in sharded for part in each.modules() if part is not each}
        roots = [each for each in sharded if id(each) not in inner or model_hooks.is_fsdp_root(each)]
        models: dict[Any, Any] = stamps.by_name([*ddp, *roots], _describe_model)
        optimizers = [each for each in found if isinstance(each, Optimizer) and not model_hooks.is_wrapper(each)]
        optimizers = [each for each in optimizers if getattr(each, "param_groups", None)]

        def describe(optimizer: Optimizer) -> Hashable:
            return (
                type(optimizer).__name__,
                *self._classify(optimizer, models.values()),
                _shapes(parameters_of(optimizer)),
            )

        named: dict[Any, Optimizer] = stamps.by_name(optimizers, describe)
        return models, named

    def _classify(self, optimizer: Optimizer, models: Collection[Any]) -> tuple[str, tuple[int, ...]]:
        parameters, holders = parameters_of(optimizer), _holders(models, optimizer)
        meshes = {each.device_mesh for each in parameters if isinstance(each, DTensor)}
        groups = [_members(model) for model in holders] + [mesh.mesh.flatten().tolist() for mesh in meshes]
        members = tuple(sorted({rank for group in groups for rank in group}))
        if not members:
            is_fsdp1 = any(map(model_hooks.is_fsdp1_parameter, parameters))
            return "sharded" if is_fsdp1 else "local", tuple(range(self._world.size))
        replicated = {id(each) for model in holders if isinstance(model, DDP) for each in _replicated(model)}
        is_plain = (
            not meshes
            and replicated.issuperset(map(id, parameters))
            and len({model.process_group for model in holders}) == 1
            and not hasattr(optimizer, "consolidate_state_dict")  # ZeroRedundancyOptimizer
        )
        return "replicated" if is_plain else "sharded", members

    def _model_state(self, model: Any, has_optimizer: bool) -> ModelState:
        is_hand_updated = isinstance(model, DDP) and not has_optimizer and not guards.is_distrusted(model)
        return ModelState(
            _members(model),
            not model_hooks.can_reset(model) or model_hooks.is_mid_iteration(model),
            any(each.grad is not None for each in _parameters(model)),
            getattr(model, "require_forward_param_sync", True),
            checksum(map(sample, _replicated(model))) if is_hand_updated else None,
        )

    def _optimizer_state(self, optimizer: Optimizer, models: dict[Hashable, Any]) -> OptimizerState:
        kind, members = self._classify(optimizer, models.values())
        steps = self.steps.of(optimizer)
        is_mid_step = self._world.backlog.is_spoiled(optimizer) or steps.started > steps.finished
        samples = {0: checksum(steps.at_start, steps.rates_at_start)}
        if kind == "replicated":
            if steps.before_last is not None:
                samples[steps.started] = checksum([steps.before_last])
            if not is_mid_step:
                samples[steps.finished + 1] = checksum([steps.sample_before(steps.finished + 1)])
        holders = [model for model in _holders(models.values(), optimizer) if isinstance(model, DDP)]
        return OptimizerState(
            kind,
            members,
            steps.finished,
            is_mid_step,
            {name: getattr(each, "last_epoch", 0) for name, each in schedulers_of(optimizer).items()},
            samples,
            checksum(map(sample, steps.parameters)) if kind == "replicated" else 0,
            steps.is_synced,
            steps.collectives,
            self._unwaited_collectives(holders[-1]) if holders else 0,
        )

    def _reset(self, model: Any) -> None:
        if model_hooks.can_reset(model):
            model_hooks.reset(model)
        else:
            guards.distrust(model, _NO_RESET)

    def _unwaited_collectives(self, model: DDP) -> int:
        group = self._world.find(model.process_group)
        return group.issued() if group and not group.can_abandon_waits else 0

    def _follow_on_gpu(self, optimizer: Optimizer) -> None:
        if self._world.has_nccl and (gpu := _gpu_of(self.steps.of(optimizer).parameters)):
            self._world.backlog.follow_step(optimizer, gpu)

    def _watch_ddp_construction(self) -> None:
        construct, signature = DDP.__init__, inspect.signature(DDP.__init__)

        @functools.wraps(construct)
        def watched(model: DDP, *args: Any, **kwargs: Any) -> None:
            arguments = signature.bind(model, *args, **kwargs)
            if self._world.is_replaying:
                arguments.arguments["init_sync"] = False  # The other ranks are not there to broadcast.
            construct(*arguments.args, **arguments.kwargs)
            stamps.stamp(model)
            self.steps.ddp_models.add(model)

        DDP.__init__ = watched  # type: ignore[method-assign, assignment]


def _parameters(model: Any) -> list[torch.Tensor]:
    return list(model.parameters()) if isinstance(model, DDP) else model_hooks.fsdp_parameters(model)


def _replicated(model: DDP) -> list[torch.Tensor]:
    return [each for name, each in model.module.named_parameters() if name not in model.parameters_to_ignore]


def _members(model: Any) -> tuple[int, ...]:
    if isinstance(model, DDP):
        return tuple(dist.get_process_group_ranks(model.process_group))
    return model_hooks.fsdp_members(model)


def _holders(models: Collection[Any], optimizer: Optimizer) -> list[Any]:
    held = set(map(id, parameters_of(optimizer)))
    return [model for model in models if not held.isdisjoint(map(id, _parameters(model)))]


def _shapes(parameters: Sequence[torch.Tensor]) -> int:
    shapes = [() if torch.nn.parameter.is_lazy(each) else tuple(each.shape) for each in parameters]
    return zlib.crc32(repr(shapes).encode())


def _describe_model(model: Any) -> Hashable:
    return type(model).__name__, _members(model), _shapes(_parameters(model))


def _require_fresh_start(model: Any, gradients_are_partial: bool) -> None:
    parameters = _parameters(model)
    if isinstance(model, DDP):
        entries, leaves = [model, model.module], parameters
    else:
        entries = [each for each in model.modules() if isinstance(each, FSDPModule)]
        leaves = model_hooks.fsdp_unsharded_parameters(model)
    guards.require_fresh_start(model, entries, parameters, leaves, gradients_are_partial)


def _gpu_of(parameters: Sequence[torch.Tensor]) -> torch.device | None:
    """Where they are on the CPU, a step has had to wait for its gradients."""
    return parameters[0].device if parameters and parameters[0].is_cuda else None
