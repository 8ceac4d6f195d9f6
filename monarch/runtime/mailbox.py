"""The queue of an actor that has a thread."""

import collections
import os
import weakref


class Mailbox[T]:
    """For one reader, which sleeps on a pipe.

    A lock would be released with the GIL held. The reader would take the core, find the GIL taken and sleep again.
    """

    def __init__(self) -> None:
        self._items: collections.deque[T] = collections.deque()
        self._is_asleep = False
        self._bell, self._ringer = ends = os.pipe()
        for end in ends:  # Not sooner, as another thread may be about to ring.
            weakref.finalize(self, os.close, end).atexit = False

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._is_asleep:
            self._is_asleep = False
            os.write(self._ringer, b"!")

    def get(self) -> T:
        while not self._items:
            self._is_asleep = True
            if not self._items:
                os.read(self._bell, 64)
        return self._items.popleft()
