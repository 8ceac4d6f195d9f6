"""Copying one rank's replica of a DDP model, with its optimizers and schedulers, to the other ranks."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from monarch.collectives import guards, model_hooks, stamps


def copy_replica(model: torch.nn.Module, *optimizers: Optimizer, source: int) -> None:
    """Give every rank the parameters and buffers, and the optimizer and scheduler state, of rank `source`.

    Call it on all the ranks of a `DistributedDataParallel` model. It ends `OutOfStep` for what it is given.
    """
    ddp = next((part for part in model.modules() if isinstance(part, DDP)), None)
    if ddp is None:
        raise TypeError("copy_replica needs a DistributedDataParallel model. Restore others from a checkpoint.")
    copy_state([*ddp.parameters(), *ddp.buffers()], optimizers, source, ddp.process_group)
    scalers = list(find_scalers().values())
    states = [[scaler.state_dict() for scaler in scalers]]
    dist.broadcast_object_list(states, source, ddp.process_group)
    for scaler, state in zip(scalers, states[0], strict=False):
        model_hooks.load_scaler(scaler, state)
    ddp.zero_grad()
    guards.trust(model, *optimizers)


def copy_state(
    tensors: Iterable[torch.Tensor], optimizers: Sequence[Optimizer], source: int, group: dist.ProcessGroup
) -> None:
    for tensor in tensors:
        dist.broadcast(tensor.detach(), source, group)
    holders: dict[Hashable, Any] = {}
    for position, optimizer in enumerate(optimizers):
        holders[position] = optimizer
        # By class and age, not by cell: a replaced rank may have made its own in another one.
        for age, scheduler in enumerate(schedulers_of(optimizer).values()):
            holders[position, type(scheduler).__name__, age] = scheduler
    is_source = dist.get_rank() == source
    states: list[Any] = [{name: _on_cpu(each.state_dict()) for name, each in holders.items()} if is_source else None]
    dist.broadcast_object_list(states, source, group)
    if not is_source:
        for name in holders.keys() & states[0].keys():
            holders[name].load_state_dict(states[0][name])


def schedulers_of(optimizer: Optimizer) -> dict[Any, LRScheduler]:
    whole = [each for each in stamps.instances(LRScheduler) if hasattr(each, "optimizer")]
    found = [each for each in whole if model_hooks.unwrapped(each.optimizer) is model_hooks.unwrapped(optimizer)]
    return stamps.by_name(found, lambda each: type(each).__name__)


def find_scalers() -> dict[Any, torch.amp.GradScaler]:
    """Their scale multiplies the gradients, so it has to agree across ranks too."""
    found = [each for each in stamps.instances(torch.amp.GradScaler) if each.is_enabled()]
    return stamps.by_name(found, lambda each: type(each).__name__)


def _on_cpu(state: Any) -> Any:
    """A pickled CUDA tensor would arrive on the source's GPU."""
    if isinstance(state, torch.Tensor):
        return state.cpu()
    if type(state) is dict:
        return {key: _on_cpu(value) for key, value in state.items()}
    return list(map(_on_cpu, state)) if type(state) is list else state
