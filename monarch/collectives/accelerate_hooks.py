"""What ranks must agree on in Hugging Face's Accelerate, on which `transformers.Trainer` is built.

Nothing here imports it. `tests/libraries/test_hugging_face.py` pins each attribute that is used.
"""

import functools
import os
import sys
from collections.abc import Callable, Hashable, Mapping
from types import ModuleType
from typing import Any

import torch

from monarch.collectives import stamps
from monarch.runtime.imports import when_imported


def distribute_on_cpu(has_group: Callable[[], bool]) -> None:
    """Unless each rank has a GPU. With none, Accelerate would have each train alone, and with too few it would fail."""

    def prepare(module: ModuleType) -> None:
        construct, has_gpus = module.PartialState.__init__, functools.cache(_has_gpu_for_each_rank)

        @functools.wraps(construct)
        def joining(state: Any, cpu: bool = False, **options: Any) -> None:
            construct(state, cpu or (not has_gpus() and has_group()), **options)

        module.PartialState.__init__ = joining

    when_imported("accelerate.state", prepare)


def _has_gpu_for_each_rank() -> bool:
    may_share = os.environ.get("ACCELERATE_BYPASS_DEVICE_MAP", "").lower() == "true"
    needed = 1 if may_share else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return torch.accelerator.is_available() and torch.accelerator.device_count() >= needed


def stamp_loaders() -> None:
    when_imported("accelerate.data_loader", lambda module: stamps.stamp_instances(module.DataLoaderShard))


def batches_accumulated() -> tuple[int, bool]:
    """How many batches have been taken towards the next step, and whether `optimizer.step()` would act now."""
    accelerators = _accelerators()
    count = sum(each.step % each.gradient_accumulation_steps for each in accelerators)
    return count, all(each.sync_gradients for each in accelerators)


def restart_accumulation() -> None:
    for accelerator in _accelerators():
        accelerator.step, accelerator.sync_gradients = 0, True


def epochs() -> dict[Hashable, int]:
    """A loader's epoch can seed its shuffling. Ranks that shuffle differently take overlapping parts of the data."""
    return {name: loader.iteration for name, loader in _loaders().items()}


def set_epochs(wanted: Mapping[Hashable, int]) -> None:
    for name, loader in _loaders().items() if wanted else ():
        if name in wanted:
            loader.set_epoch(wanted[name])


def _accelerators() -> list[Any]:
    return _instances("accelerate.accelerator", "Accelerator", "step")


def _loaders() -> dict[Any, Any]:
    return stamps.by_name(_instances("accelerate.data_loader", "DataLoaderShard", "iteration"), lambda _: "loader")


def _instances(module: str, name: str, attribute: str) -> list[Any]:
    """An object whose constructor raised lives on in the traceback, but lacks the attribute."""
    kind = getattr(sys.modules.get(module), name, None)
    return [each for each in stamps.instances(kind) if attribute in vars(each)] if kind else []
