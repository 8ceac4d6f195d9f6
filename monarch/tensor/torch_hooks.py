"""Every use of the private API of torch's dispatcher. `tests/tensor/test_hooks.py` pins each."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
"""Takes the class, size, stride, offset, memory format, dtype, layout and device. The tensor has no data."""

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
DEPENDS_ON_DATA = (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException)

without_dispatch: Callable[[], contextlib.AbstractContextManager[None]] = torch._C._DisableTorchDispatch
modes = _get_current_dispatch_mode_stack


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that hides a mode from dynamo costs as much as the rest of an operation.


def push_mode(mode: Mode) -> None:
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_mode() -> None:
    torch._C._pop_torch_dispatch_stack(None)


def lift_on_cpu(is_on: bool) -> None:
    """Have `torch.tensor(data, device=...)` build on the CPU and then dispatch the move, where a mode sees it."""
    torch._C._set_only_lift_cpu_tensors(is_on)


@contextlib.contextmanager
def faking(mode: Any = None) -> Iterator[Any]:
    """Tensors that are made within this have shapes and devices, but no data. To go on with them, pass its mode."""
    mode = mode or fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    log = logging.getLogger(fake_tensor.__name__)  # It logs each error of the user's that it also raises.
    was_disabled, log.disabled = log.disabled, True
    try:
        with torch.inference_mode(False), torch.no_grad(), mode:
            yield mode
    finally:
        log.disabled = was_disabled


def without_autocast() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = torch._C._DisableAutocast()
    return guard


def schema_of(op: OpOverload) -> Any:
    return op._schema


def kernel_of(op: OpOverload) -> Callable[..., Any]:
    return op._op


def is_composite(op: OpOverload) -> bool:
    """Whether it is written in terms of other operators. Only in inference mode does it reach Python whole."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(op.name()) and has(op.name(), _COMPOSITE) and not has(op.name(), "CPU")


def decompose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def set_bits(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_parameter(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_param", False))
