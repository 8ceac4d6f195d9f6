"""Every use of the private API of torch's dispatcher. `tests/tensor/test_hooks.py` pins each."""

import concurrent.futures
import contextlib
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

_FAKING = "monarch-shapes"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
"""Takes the class, size, stride, offset, memory format, dtype, layout and device. The tensor has no data."""

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
DEPENDS_ON_DATA = (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException)

UNREAD_IN_RNG_STATE = slice(5016, 5024)
"""Bytes of the CPU generator's state, for a field that torch no longer uses."""
REDRAWING_FUNCTION = "_no_grad_trunc_normal_"
"""It draws again while any value is out of bounds."""
LOCAL_CODE = tuple(
    os.path.join(os.path.dirname(torch.__file__), name)
    for name in ("_utils.py", "storage.py", "serialization.py", "utils/data/")
)
"""Tensors that these files make are the client's own business: they unpickle, or choose the next batch."""

without_dispatch: Callable[[], contextlib.AbstractContextManager[None]] = torch._C._DisableTorchDispatch
modes = _get_current_dispatch_mode_stack

# It logs each error of the user's that it also raises.
logging.getLogger(fake_tensor.__name__).addFilter(lambda record: record.threadName != _FAKING)


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that hides a mode from dynamo costs as much as the rest of an operation.


def hidden_from_dynamo[F: Callable[..., Any]](function: F) -> F:
    """Keep `torch.compile` from tracing a function and all that it calls, at no cost to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return function


def push_mode(mode: Mode) -> None:
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_mode() -> None:
    torch._C._pop_torch_dispatch_stack(None)


def lift_on_cpu(is_on: bool) -> None:
    """Have `torch.tensor(data, device=...)` build on the CPU and then dispatch the move, where a mode sees it."""
    torch._C._set_only_lift_cpu_tensors(is_on)


def with_fakes[T](work: Callable[[contextlib.AbstractContextManager[Any]], T]) -> T:
    """Give `work` a mode within which tensors have shapes and devices, but no data.

    It runs on a thread of its own. The caller's modes, such as autocast, do not apply there, and Ctrl-C cannot leave
    the caller's tensors fake.
    """
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work(fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)))
        except BaseException as error:  # It may be user code. The caller raises it.
            outcome.set_exception(error)

    threading.Thread(target=run, name=_FAKING, daemon=True).start()
    return outcome.result()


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


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Such a tensor, which some gradients are, has no memory."""
    return tensor._is_zerotensor()


def is_parameter(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_param", False))
