"""This host's network interfaces."""

import contextlib
import ipaddress
import os
import socket
import sys

import psutil

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


def all_addresses() -> dict[str, str]:
    """The interface of each address that is in use, IPv4 first. Link-local ones are left out."""
    is_up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        each.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, assigned in psutil.net_if_addrs().items()
        for each in assigned
        if each.family == family and name in is_up and not ipaddress.ip_address(each.address).is_link_local
    }


def address_for_gloo() -> str:
    """Where other ranks reach this one. Procs of an attached host always have the variable."""
    wanted = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0].strip()
    return next((address for address, name in all_addresses().items() if name == wanted), LOOPBACK)


def public_address() -> str:
    """The address at which other hosts most likely reach this one."""
    candidates = [address_for_gloo(), *os.environ.get("SSH_CONNECTION", "").split()[2:3]]
    with contextlib.suppress(socket.gaierror):
        candidates += [str(each[4][0]) for each in socket.getaddrinfo(socket.gethostname(), None)]
    known = all_addresses()
    usable = (each for each in [*candidates, *known] if each in known and not ipaddress.ip_address(each).is_loopback)
    return next(usable, LOOPBACK)


def interface_of(address: str) -> str:
    """For the address by which a client knows this host, which may be that of a router in front of it."""
    known = all_addresses()
    return known.get(address) or known[public_address()]
