"""What the groups of one process have issued since they were last connected, and whether they may issue more."""

import threading
import time

from monarch.collectives.ledger import Key, Op
from monarch.collectives.work import Waits


class Activity:
    def __init__(self) -> None:
        self.waits = Waits()
        self.counts: dict[Key, int] = {}
        self.background: dict[Key, threading.Thread] = {}
        self.last_issued = 0.0
        self.stop_at_next = False
        """Makes the cell's next operation raise KeyboardInterrupt."""
        self.forbidden_threads: set[int] = set()
        self._main_thread = threading.main_thread().ident

    def admit(self, key: Key, name: str) -> None:
        self.waits.check(name)
        thread = threading.get_ident()
        # Threads that C++ started, such as autograd's, work for the cell.
        if thread == self._main_thread or threading.current_thread().name.startswith("Dummy"):
            if self.stop_at_next:
                self.stop_at_next = False
                raise KeyboardInterrupt
            self.background.pop(key, None)
        elif thread in self.forbidden_threads:
            raise RuntimeError(f"{name} cannot run here: it would pair with a collective of the running cell")
        else:
            self.background[key] = threading.current_thread()
        self.last_issued = time.monotonic()

    def threaded_groups(self) -> frozenset[str]:
        return frozenset(key.group for key, thread in self.background.copy().items() if thread.is_alive())

    def count(self, key: Key, name: str) -> Op:
        number = self.counts[key] = self.counts.get(key, 0) + 1
        return Op(key, number, name)
