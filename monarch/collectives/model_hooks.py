"""Every use of the private API of DDP, FSDP2, optimizers and GradScaler, pinned by tests/collectives/test_hooks.py."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from monarch.collectives import c10d_hooks

_DDP_HOOKS = (
    "DDP._ddp_init_helper",
    "DDP._build_params_for_reducer",
    "DDP._build_debug_param_to_name_mapping",
    "Reducer._remove_autograd_hooks",
    "Reducer._check_reducer_finalized",
    "Reducer._set_manual_finalization_required",
)
_FSDP_HOOKS = ("FSDPModule.reset_iter_state", "FSDPModule._get_fsdp_state")


def can_reset(model: torch.nn.Module) -> bool:
    roots = {"DDP": DDP, "Reducer": dist.Reducer, "FSDPModule": FSDPModule}
    return c10d_hooks.has(*(_DDP_HOOKS if isinstance(model, DDP) else _FSDP_HOOKS), roots=roots)


def is_fsdp_root(model: Any) -> bool:
    """Known only after the first forward."""
    return bool(model._get_fsdp_state()._is_root)


def is_fsdp1_parameter(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


def fsdp_members(model: Any) -> tuple[int, ...]:
    meshes = [group.mesh_info.mesh for group in _param_groups(model)]
    return tuple(sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}))


def fsdp_parameters(model: Any) -> list[torch.Tensor]:
    """The sharded parameters, which optimizers hold. After a failed forward the module may show others."""
    return [param.sharded_param for group in _param_groups(model) for param in group.fsdp_params]


def fsdp_unsharded_parameters(model: Any) -> list[torch.Tensor]:
    params = [param for group in _param_groups(model) for param in group.fsdp_params]
    return [param._unsharded_param for param in params if hasattr(param, "_unsharded_param")]


def is_wrapper(optimizer: Optimizer) -> bool:
    """Accelerate's, Lightning's and others are subclasses that skip the constructor, and so take no hooks."""
    return "_optimizer_load_state_dict_post_hooks" not in vars(optimizer)


def unwrapped(optimizer: Optimizer) -> Optimizer:
    inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
    return unwrapped(inner[0]) if inner and is_wrapper(optimizer) else optimizer


def is_scaler_mid_step(scaler: Any) -> bool:
    return bool(scaler._per_optimizer_states)


def load_scaler(scaler: Any, state: dict[str, Any]) -> None:
    """`load_state_dict` alone leaves it believing that it has unscaled the gradients."""
    scaler.load_state_dict(state)
    scaler._per_optimizer_states.clear()


def is_mid_iteration(model: Any) -> bool:
    if isinstance(model, DDP):
        try:
            model.reducer._check_reducer_finalized()
        except RuntimeError:
            return True
        # A static graph's first backward reduces only at its very end, and shows nothing until then.
        return model.static_graph and not model._has_rebuilt_buckets
    states = _states(model)
    parts = [*states, *(group for state in states for group in state._fsdp_param_groups)]
    contexts = [state._state_ctx for state in states]
    if any(each.manual_backward_finalization_active or each.gradient_reduction_pending for each in contexts):
        return True
    return any(part._training_state.name != "IDLE" for part in parts)


def reset(model: Any) -> None:
    """Forget the iteration that was under way. It needs no other rank."""
    if isinstance(model, DDP):
        _replace_reducer(model)
        return
    for group in _param_groups(model):
        group._all_gather_result = None  # The reset would wait for it.
    if is_fsdp_root(model):
        # The reset drops even whole gradients, and the next step would do nothing. The guards refuse partial ones.
        gradients = [(each, each.grad) for each in fsdp_parameters(model)]
        model.reset_iter_state()
        for parameter, gradient in gradients:
            parameter.grad = gradient


def _replace_reducer(model: Any) -> None:
    """A new reducer has the same buckets on every rank, a replaced one included. Unequal buckets abort gloo."""
    model.reducer._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    model.require_forward_param_sync = True
    model.reducer._set_manual_finalization_required(model.require_manual_backward_finalization)
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    if model.mixed_precision is not None:
        model.reducer._set_mixed_precision_param_dtype(model.mixed_precision.param_dtype)


def _states(model: Any) -> list[Any]:
    states = [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]
    return list({id(state): state for state in states}.values())


def _param_groups(model: Any) -> list[Any]:
    return [group for state in _states(model) for group in state._fsdp_param_groups]
