"""The environment that torchrun gives its workers. This module does not import torch."""

import os

from monarch.hosts.interfaces import LOOPBACK_INTERFACE
from monarch.runtime.shape import Point


def default_variables(threads: int) -> dict[str, str]:
    """For every rank, unless its host has them. Libraries read them at import, so they go to the fork server."""
    return {
        # Otherwise NCCL's watchdog ends the process when a peer dies or aborts a collective.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        # Or it writes a trace to disk then, and an abort waits for that.
        "TORCH_FR_DUMP_ON_TIMEOUT": "0",
        "OMP_NUM_THREADS": str(threads),
    }


def local_variables(threads: int | None) -> dict[str, str]:
    """For every rank of a mesh on this machine. `threads` is None if the user has chosen."""
    unset = {name: value for name, value in default_variables(threads or 1).items() if name not in os.environ}
    return unset | dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], LOOPBACK_INTERFACE)


def rank_variables(point: Point, address: str, port: int, has_store: bool = True) -> dict[str, str]:
    """The last dimension is the one within a host. Unless the address already `has_store`, rank 0 serves one."""
    size = point.extent.nelements
    local_size = point.extent.sizes[-1] if len(point) else 1
    values = {
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "RANK": point.rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": point.rank % local_size,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": point.rank // local_size,
        "GROUP_WORLD_SIZE": size // local_size,
        "ROLE_NAME": "rank",
        "ROLE_RANK": point.rank,
        "ROLE_WORLD_SIZE": size,
        "TORCHELASTIC_USE_AGENT_STORE": has_store,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_RUN_ID": port,
    }
    return {name: str(value) for name, value in values.items()}
