"""torch's key-value store, which lives outside the ranks so that any of them can be replaced."""

import socket
from datetime import timedelta

import torch.distributed as dist

from monarch.collectives.c10d_hooks import PATIENCE
from monarch.collectives.environment import network

_TIMEOUT = timedelta(minutes=5)


def serve() -> dist.TCPStore:
    """Left to itself a TCPStore listens on every interface, so it is given a socket."""
    address = network().address
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=1024
    )
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect(address: str, port: int) -> dist.TCPStore:
    store = dist.TCPStore(address, port, timeout=_TIMEOUT)
    store.set_timeout(PATIENCE)
    return store
