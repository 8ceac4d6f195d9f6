"""Real workers on loopback, and a real TCP relay whose connections can be cut."""

import contextlib
import os
import re
import selectors
import signal
import socket
import subprocess
import threading

import psutil

from tests.support import MONARCH


class Worker:
    def __init__(self, address="tcp://127.0.0.1:0", prefix=(), command=(MONARCH, "worker"), cwd=None, **variables):
        self.process = subprocess.Popen(
            [*prefix, *command, "--addr", address],
            stdout=subprocess.PIPE,
            text=True,
            cwd=cwd,
            env=os.environ | variables,
        )
        self.address = re.search(r"Listening at (.+), for", self.process.stdout.readline())[1]
        self._own = psutil.Process(self.process.pid)
        while prefix and self._own.name() == "nsenter":
            (self._own,) = self._own.children()

    def signal(self, number):
        self._own.send_signal(number)

    def stop(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.signal(signal.SIGTERM)
        self.process.communicate(timeout=30)


class Relay:
    """It counts the bytes towards the worker, and keeps them."""

    def __init__(self, worker):
        self.sent = bytearray()
        self._target = ("127.0.0.1", int(worker.address.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._cut_every = self._since_cut = self.cuts = 0
        self._is_open = True
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def cut_every(self, size):
        self._cut_every = size

    def close(self):
        self._is_open = False
        self._thread.join()

    def _serve(self):
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while self._is_open:
                for ready, _ in selector.select(0.05)[:1]:
                    if ready.fileobj is self._listener:
                        self._accept(selector)
                    elif not self._pass_on(ready.fileobj, *ready.data):
                        for end in (ready.fileobj, ready.data[0]):
                            selector.unregister(end).fileobj.close()
            for left in list(selector.get_map().values()):
                left.fileobj.close()

    def _accept(self, selector):
        near, far = self._listener.accept()[0], socket.create_connection(self._target)
        selector.register(near, selectors.EVENT_READ, (far, True))
        selector.register(far, selectors.EVENT_READ, (near, False))

    def _pass_on(self, source, target, is_towards_worker):
        with contextlib.suppress(ConnectionError):
            data = source.recv(1 << 16)
            self.sent += data * is_towards_worker
            self._since_cut += len(data)
            if self._cut_every and self._since_cut > self._cut_every:
                self._since_cut, self.cuts = 0, self.cuts + 1
                return False
            target.sendall(data)
            return bool(data)
        return False
