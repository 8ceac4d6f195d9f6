"""One-sided buffers: any process can read or write an actor's memory, while that actor goes on with its work.

The data moves by a direct copy between processes, by CUDA IPC, or through messages. It never uses InfiniBand.
"""

import warnings

from monarch.rdma.buffer import BACKEND, RDMAAction, RDMABuffer

__all__ = [
    "RDMAAction",
    "RDMABuffer",
    "RDMATcpFallbackWarning",
    "get_rdma_backend",
    "is_ibverbs_available",
    "is_rdma_available",
]


class RDMATcpFallbackWarning(UserWarning):
    """Never issued. Programs that are written for torchmonarch filter it."""


def get_rdma_backend() -> str:
    """Always "tcp", the API's name for working without RDMA hardware. `RDMABuffer.last_path` is more exact."""
    return BACKEND


def is_ibverbs_available() -> bool:
    return False


def is_rdma_available() -> bool:
    warnings.warn("is_rdma_available is deprecated: use is_ibverbs_available", DeprecationWarning, stacklevel=2)
    return is_ibverbs_available()
