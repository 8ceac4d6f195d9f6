"""What a process has one of for as long as its node lasts. A forked child has another node, and so gets its own."""

import os
import threading
import weakref
from collections.abc import Callable

from monarch.runtime.node import Node, local_node


class PerNode[T]:
    """Calling it returns the local node's, which `create` makes on first use."""

    def __init__(self, create: Callable[[Node], T]) -> None:
        self._create = create
        self.made: weakref.WeakKeyDictionary[Node, T] = weakref.WeakKeyDictionary()
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)  # Another thread may have held it.

    def __call__(self) -> T:
        node = local_node()
        if node not in self.made:
            with self._creating:
                if node not in self.made:
                    self.made[node] = self._create(node)
        return self.made[node]

    def _renew_lock(self) -> None:
        self._creating = threading.Lock()
