"""torch's key-value store, which lives outside the ranks so that any of them can be replaced."""

import socket
from datetime import timedelta

import torch.distributed as dist

from monarch.collectives.c10d_hooks import PATIENCE
from monarch.collectives.network import network
from monarch.runtime.actor import Actor, endpoint

_TIMEOUT = timedelta(minutes=5)
_KEPT_FOR_CHILDREN = 32


class Stores(Actor):
    """Serves the mesh's store, and those in which the ranks' children meet."""

    def __init__(self) -> None:
        self._for_children: dict[int, dist.TCPStore] = {}

    @endpoint
    def start_anew(self) -> tuple[str, int]:
        self._own = serve()
        self._for_children.clear()
        return self._own.host, self._own.port

    @endpoint
    def port_of(self, number: int) -> int:
        if number not in self._for_children:
            if len(self._for_children) == _KEPT_FOR_CHILDREN:
                del self._for_children[min(self._for_children)]
            self._for_children[number] = serve()
        return self._for_children[number].port


def serve(address: str | None = None) -> dist.TCPStore:
    """Left to itself a TCPStore listens on every interface, so it is given a socket."""
    address = address or network().address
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
