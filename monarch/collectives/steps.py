"""Following optimizer steps, to know after a failure which ranks finished one.

A step costs two hooks and, under DDP, a copy of eight weights. Those show whether the replicas were equal
before the step, without which copying one over the others would destroy something.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from monarch.collectives import guards

_SAMPLE_SIZE = 8


@dataclass
class Steps:
    """One optimizer's steps during one period, which is usually one cell."""

    period: int
    parameters: list[torch.Tensor]
    models: list[weakref.ref[DDP]]
    started: int = 0
    finished: int = 0
    at_start: list[torch.Tensor] = field(default_factory=list)
    rates_at_start: str = ""
    before_last: torch.Tensor | None = None
    is_synced: bool = True
    collectives: int = 0

    def sample_before(self, step: int) -> torch.Tensor:
        """A different parameter for each step."""
        return sample(self.parameters[step % len(self.parameters)])


class StepLog:
    def __init__(self, unwaited_collectives: Callable[[DDP], int], on_step: Callable[[Optimizer], None]) -> None:
        self.period = 0
        self.ddp_models: weakref.WeakSet[DDP] = weakref.WeakSet()
        self._unwaited_collectives, self._on_step = unwaited_collectives, on_step
        self._steps: weakref.WeakKeyDictionary[Optimizer, Steps] = weakref.WeakKeyDictionary()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        register_optimizer_step_pre_hook(torch.compiler.disable(lambda optimizer, *_: self._before(optimizer)))
        register_optimizer_step_post_hook(torch.compiler.disable(lambda optimizer, *_: self._after(optimizer)))

    def of(self, optimizer: Optimizer) -> Steps:
        steps = self._steps.get(optimizer)
        if steps is None or steps.period != self.period:
            parameters = parameters_of(optimizer)
            models = _owners(self.ddp_models, parameters)
            steps = self._steps[optimizer] = Steps(self.period, parameters, list(map(weakref.ref, models)))
            if models:
                steps.at_start = list(map(sample, parameters))
                steps.rates_at_start = repr([group.get("lr") for group in optimizer.param_groups])
        return steps

    def has_ever_stepped(self, optimizer: Optimizer) -> bool:
        return optimizer in self._stepped

    def _before(self, optimizer: Optimizer) -> None:
        guards.check_before_step(optimizer)
        steps = self.of(optimizer)
        # A subclass's step may call its parent's, or an earlier one may have raised and been caught.
        steps.started = steps.finished + 1
        for reference in steps.models:
            if model := reference():
                steps.is_synced = model.require_forward_param_sync
                steps.collectives = self._unwaited_collectives(model)
        if steps.models:
            steps.before_last = steps.sample_before(steps.started)

    def _after(self, optimizer: Optimizer) -> None:
        steps = self.of(optimizer)
        self._on_step(optimizer)
        steps.finished = steps.started
        if steps.finished == 1:
            self._stepped.add(optimizer)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _owners(models: Iterable[DDP], parameters: Iterable[torch.Tensor]) -> list[DDP]:
    held = set(map(id, parameters))
    return [model for model in models if any(id(each) in held for each in model.parameters())]


def sample(parameter: torch.Tensor) -> torch.Tensor:
    """A few weights from across a parameter. It does not wait for a GPU."""
    weights = parameter.detach()
    if type(weights) is not torch.Tensor or weights.layout is not torch.strided:
        return torch.empty(0)
    count = min(_SAMPLE_SIZE, weights.numel())
    stride = (weights.numel() - 1) // max(1, count - 1) if 0 not in weights.stride() else 0
    return weights.as_strided((count,), (max(stride, 0),)).clone()


def checksum(samples: Iterable[torch.Tensor], extra: str = "") -> int:
    return zlib.crc32((repr([each.tolist() for each in samples]) + extra).encode())
