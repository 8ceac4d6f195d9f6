"""Where this process serves a torch store and listens for gloo, so that the other ranks can reach it."""

from typing import NamedTuple

from monarch.hosts import interfaces
from monarch.runtime import addresses
from monarch.runtime.node import local_node


class Network(NamedTuple):
    address: str
    interface: str


def network() -> Network:
    if addresses.is_remote(local_node().address):
        address = interfaces.address_for_gloo()
        return Network(address, interfaces.interface_of(address))
    return Network(interfaces.LOOPBACK, interfaces.LOOPBACK_INTERFACE)
