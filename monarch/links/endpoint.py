"""Where a worker listens, as users write it."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple, Self

DEFAULT_PORT = 26600

_TCP = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>\w[\w.-]*))(?:\s*:\s*(?P<port>[0-9]{1,5}))?/?", re.I | re.A)
_LONGEST_PATH = 100


class Endpoint(NamedTuple):
    host: str
    """Or the path of a Unix socket, which is abstract if it begins with @."""
    port: int | None
    """None for a Unix socket."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not isinstance(text, str):
            raise TypeError(f"A worker's address is a string such as 'tcp://host:{DEFAULT_PORT}', not {text!r}.")
        scheme, rest = ["tcp", *re.split(r"://|!", text.strip(), maxsplit=1)][-2:]
        scheme = scheme.strip().lower()
        if scheme in ("ipc", "unix") and rest:
            path = rest if rest.startswith("@") else os.path.abspath(rest)
            if len(os.fsencode(path)) > _LONGEST_PATH:
                raise ValueError(f"{path} is too long for a socket. Choose a path of at most {_LONGEST_PATH} bytes.")
            return cls(path, None)
        if scheme == "tcp" and rest.startswith("*"):
            raise NotImplementedError(f"{text} is not supported. For all interfaces, write tcp://0.0.0.0:PORT.")
        if scheme == "tcp" and (found := _TCP.fullmatch(rest.strip())) and int(found["port"] or 0) < 65536:
            return cls(found["ipv6"] or found["host"], int(found["port"] or DEFAULT_PORT))
        raise ValueError(
            f"{text!r} is not a worker's address. Write tcp://HOST:PORT, tcp://[IPV6]:PORT or ipc:///PATH."
        )

    def resolved(self) -> Self:
        """With a number for its host. libzmq would stop all traffic while it looked a name up."""
        if self.port is None:
            return self
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return self._replace(host=str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0]))

    @property
    def is_local_only(self) -> bool:
        return self.port is None or ipaddress.ip_address(self.resolved().host).is_loopback

    def __str__(self) -> str:
        if self.port is None:
            return f"ipc://{self.host}"
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"
