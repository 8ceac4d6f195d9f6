"""Hooks that keep training from going on silently wrong. They exist only after a failure, and only until
the danger has passed."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from monarch.collectives import model_hooks


class OutOfStep(RuntimeError):
    """A model or optimizer may differ between ranks in a way that could not be mended."""

    __module__ = "monarch.replicas"


class _Guard:
    def __init__(self) -> None:
        self.is_armed = True
        self.handles: list[Any] = []
        _guards.add(self)

    def disarm(self, *_: object) -> None:
        # Hooks cannot be removed while torch loops over them, so `sweep` does that later.
        self.is_armed = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a model, or a checkpoint of it, is not in training on the mesh.
        return _Disarmed, ()


class _Disarmed:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object) -> None:
        pass


class _Refusal(_Guard):
    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason

    @torch.compiler.disable
    def refuse(self, *_: object) -> None:
        if self.is_armed:
            raise OutOfStep(self.reason)


class _FreshStart(_Guard):
    """Until a model's next forward, refuses what would build on the iteration that failed."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], gradients_are_partial: bool
    ) -> None:
        super().__init__()
        self.parameters = [weakref.ref(each) for each in parameters]
        self.leaves = [weakref.ref(each) for each in leaves]
        self.gradients_are_partial = gradients_are_partial

    @torch.compiler.disable
    def on_forward(self, *_: object) -> None:
        if self.is_armed and torch.is_grad_enabled():
            self.disarm()
            # From here on, torch itself refuses a graph that saved one of them before now.
            torch.autograd.graph.increment_version(_alive(self.leaves))
            if self.gradients_are_partial:
                for parameter in _alive(self.parameters):
                    parameter.grad = None

    def on_gradient(self, _: torch.Tensor) -> None:
        if self.is_armed:
            raise OutOfStep(
                "This backward() belongs to a forward pass from before the mesh recovered from a failure, so its "
                "gradients would not be averaged across ranks. Run the forward pass again."
            )


def _alive(references: Iterable[weakref.ref[torch.Tensor]]) -> list[torch.Tensor]:
    return [each for reference in references if (each := reference()) is not None]


_guards: weakref.WeakSet[_Guard] = weakref.WeakSet()
_refusals: weakref.WeakKeyDictionary[Any, _Refusal] = weakref.WeakKeyDictionary()
_fresh_starts: weakref.WeakKeyDictionary[torch.nn.Module, _FreshStart] = weakref.WeakKeyDictionary()


def distrust(subject: torch.nn.Module | Optimizer, reason: str) -> None:
    """Make a model's forward, or an optimizer's step, raise until it is loaded from a checkpoint or trusted."""
    trust(subject)
    guard = _refusals[subject] = _Refusal(reason)
    if isinstance(subject, Optimizer):
        guard.handles += [subject.register_load_state_dict_post_hook(guard.disarm)]
    else:
        weights = subject.module if isinstance(subject, DDP) else subject
        guard.handles += [subject.register_forward_pre_hook(guard.refuse, prepend=True)]
        guard.handles += [weights.register_load_state_dict_post_hook(guard.disarm)]


def trust(*subjects: torch.nn.Module | Optimizer) -> None:
    """Let models and optimizers that raise `OutOfStep` be used as they are."""
    for subject in subjects:
        # A compiled model wraps the one that is guarded.
        for part in subject.modules() if isinstance(subject, torch.nn.Module) else [model_hooks.unwrapped(subject)]:
            if guard := _refusals.pop(part, None):
                guard.disarm()


def is_distrusted(subject: torch.nn.Module | Optimizer) -> bool:
    return subject in _refusals and _refusals[subject].is_armed


def require_fresh_start(
    model: torch.nn.Module,
    entries: Iterable[torch.nn.Module],
    parameters: Sequence[torch.Tensor],
    leaves: Sequence[torch.Tensor],
    gradients_are_partial: bool,
) -> None:
    """`entries` are the modules whose forward starts an iteration. `leaves` are what backward reaches."""
    if (earlier := _fresh_starts.get(model)) and earlier.is_armed:
        gradients_are_partial |= earlier.gradients_are_partial
        earlier.disarm()
    guard = _fresh_starts[model] = _FreshStart(parameters, leaves, gradients_are_partial)
    guard.handles += [entry.register_forward_pre_hook(guard.on_forward, prepend=True) for entry in entries]
    on_gradient = torch.utils.hooks.unserializable_hook(lambda gradient: guard.on_gradient(gradient))
    guard.handles += [leaf.register_hook(on_gradient) for leaf in leaves if leaf.requires_grad]


def check_before_step(optimizer: Optimizer) -> None:
    if not _guards:
        return
    if not optimizer.state and not any(group.get("lr") for group in optimizer.param_groups):
        return  # torch.distributed.checkpoint takes such a step, to create the state that it then loads.
    if refusal := _refusals.get(optimizer):
        refusal.refuse()
    for guard in _fresh_starts.values():
        if guard.is_armed and guard.gradients_are_partial:
            partial = {id(each) for each in _alive(guard.parameters) if each.grad is not None}
            if any(id(each) in partial for group in optimizer.param_groups for each in group["params"]):
                raise OutOfStep(
                    "These gradients are left from an iteration that failed, and may differ between ranks. "
                    "Run the forward and backward pass again before optimizer.step()."
                )


def sweep() -> None:
    """Remove the hooks that have done their work."""
    if not _guards:
        return
    for guard in [guard for guard in _guards if not guard.is_armed]:
        _guards.discard(guard)
        for handle in guard.handles:
            handle.remove()
    for model in [model for model, guard in _fresh_starts.items() if not guard.is_armed]:
        del _fresh_starts[model]
