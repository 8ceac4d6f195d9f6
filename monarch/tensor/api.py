"""The public names of distributed tensors, which `monarch` loads on first use."""

from monarch.tensor.activation import get_active_mesh, no_mesh
from monarch.tensor.collectives import reduce, reduce_, slice_mesh, to_mesh
from monarch.tensor.compiling import coalescing, compile
from monarch.tensor.failure import RemoteException
from monarch.tensor.mesh import DeviceMesh, spawn_tensor_engine
from monarch.tensor.plots import show
from monarch.tensor.reading import fetch_shard, inspect
from monarch.tensor.remote_functions import call_on_shard_and_fetch, remote
from monarch.tensor.streams import Stream, get_active_stream
from monarch.tensor.tensor import Tensor

__all__ = [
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
]
