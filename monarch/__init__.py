"""An actor runtime for meshes of processes. Actors are in `monarch.actor`, and distributed tensors are here.

Those names are loaded on first use, since they need torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from monarch.runtime import __version__ as __version__

if TYPE_CHECKING:
    from monarch.tensor.api import *  # noqa: F403

_TENSOR_NAMES = (
    "DeviceMesh",
    "RemoteException",
    "Stream",
    "Tensor",
    "call_on_shard_and_fetch",
    "coalescing",
    "compile",
    "fetch_shard",
    "get_active_mesh",
    "get_active_stream",
    "inspect",
    "no_mesh",
    "reduce",
    "reduce_",
    "remote",
    "show",
    "slice_mesh",
    "spawn_tensor_engine",
    "to_mesh",
)

if not TYPE_CHECKING:
    __all__ = ["__version__", *_TENSOR_NAMES]

    def __getattr__(name: str) -> Any:
        if name not in _TENSOR_NAMES:
            raise AttributeError(f"module 'monarch' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module("monarch.tensor.api"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_TENSOR_NAMES})
