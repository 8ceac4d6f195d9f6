"""A worker that a launcher or a job starts. It says where it listens, since schedulers do not tell that dependably."""

import argparse
import contextlib
import json
import os
import selectors
import socket
import sys

from monarch.hosts import interfaces
from monarch.hosts.worker import Worker
from monarch.links import key
from monarch.links.endpoint import Endpoint

READY = "monarch-worker"
"""Begins the line that has the host's name and the address, in JSON."""

_UNCLAIMED_SECONDS = 300


def main(*arguments: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--addr", help="by default, any port of the address that other hosts most likely reach")
    parser.add_argument("--once", action="store_true", help="end when the first client has left, or if none comes")
    parser.add_argument("--tunnel", help="for ssh: listen at this path too, read the key from stdin, and end with that")
    options = parser.parse_args(arguments)
    try:
        with contextlib.ExitStack() as cleanup:
            secret = key.parse(sys.stdin.buffer.readline(), "The standard input") if options.tunnel else key.load()
            worker = Worker(secret, _UNCLAIMED_SECONDS if options.once else None, options.once)
            public = worker.listen(Endpoint.parse(options.addr) if options.addr else _any_port())
            if options.tunnel:
                os.mkdir(folder := os.path.dirname(options.tunnel), 0o700)
                cleanup.callback(os.rmdir, folder)
                worker.listen(Endpoint(options.tunnel, None))
                _end_with_input(worker)
            print(READY, json.dumps([socket.gethostname(), str(public)]), flush=True)
            worker.serve()
    except (OSError, ValueError) as error:
        sys.exit(str(error))


def _any_port() -> Endpoint:
    return Endpoint(interfaces.public_address(), 0)


def _end_with_input(worker: Worker) -> None:
    """sshd leaves a command running when its client has gone."""

    def read() -> None:
        if not os.read(0, 4096):
            worker.selector.unregister(0)
            worker.end("lost its ssh connection")

    worker.selector.register(0, selectors.EVENT_READ, read)


if __name__ == "__main__":
    main(*sys.argv[1:])
