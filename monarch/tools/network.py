"""Host names and their addresses."""

import enum
import socket

from monarch.links.endpoint import Endpoint


class AddrType(enum.Enum):
    Default = enum.auto()
    IPv4 = enum.auto()
    IPv6 = enum.auto()


def get_ipaddr(hostname: str, port: int = 0, addr_type: AddrType = AddrType.Default) -> str:
    family = {AddrType.IPv4: socket.AF_INET, AddrType.IPv6: socket.AF_INET6}.get(addr_type, socket.AF_UNSPEC)
    return str(socket.getaddrinfo(hostname, port, family, socket.SOCK_STREAM)[0][4][0])


def get_sockaddr(hostname: str, port: int) -> str:
    """As in "10.0.0.1:26600" or "[::1]:26600"."""
    try:
        return str(Endpoint(hostname, port).resolved()).removeprefix("tcp://")
    except socket.gaierror as error:
        raise RuntimeError(f"The host {hostname} is unknown: {error.strerror}. Check its name.") from None
