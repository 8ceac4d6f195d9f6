"""The logs that one agent writes. Those of an attached host are written on the user's machine, by its home."""

import time
from collections.abc import Callable, Collection, Sequence

from monarch.logs import catalog, store
from monarch.logs.format import Chunk
from monarch.logs.store import LogWriter
from monarch.runtime import addresses
from monarch.runtime.messages import Message, NewLog, Stored

_EXPIRY_SECONDS = 600


class Writers:
    """A log stays open while any agent holds it."""

    def __init__(self, agent: str, send: Callable[[str, Message], None]) -> None:
        self._agent, self._send = agent, send
        self._home = addresses.home_of(agent, agent) if addresses.is_remote(agent) else None
        self._holders: dict[NewLog, set[str]] = {}
        self._writers: dict[NewLog, LogWriter] = {}
        self._next_expiry = 0.0

    def hold(self, log: NewLog, holder: str) -> None:
        if log not in self._holders:
            if self._home:
                self.write(log, [])
            else:
                self._writers[log] = LogWriter(log._replace(folder=str(catalog.root() / log.folder)))
        self._holders.setdefault(log, set()).add(holder)

    def release(self, holder: str, but: Collection[NewLog] = ()) -> None:
        for log in self._holders.keys() - but:
            self._release(log, holder)

    def write(self, log: NewLog, chunks: Sequence[Chunk]) -> None:
        if self._home:
            self._send(self._home, Stored(self._agent, log, list(map(tuple, chunks))))
        else:
            self._writers[log].write(chunks)

    def problem(self, log: NewLog) -> str:
        return "" if self._home else self._writers[log].problem

    def take(self, stored: Stored) -> None:
        if stored.chunks is None:
            self._release(stored.log, stored.agent)
            return
        self.hold(stored.log, stored.agent)
        if stored.chunks:
            now = time.time()  # Lines are merged by their times, and hosts' clocks differ.
            self.write(stored.log, [Chunk(now, *chunk[1:]) for chunk in stored.chunks])

    def expire_old_logs(self) -> None:
        if self._writers and time.monotonic() > self._next_expiry:
            self._next_expiry = time.monotonic() + _EXPIRY_SECONDS
            for root in {(catalog.root() / log.folder).parent for log in self._writers}:
                store.expire(root)

    def _release(self, log: NewLog, holder: str) -> None:
        if self._holders.get(log) != {holder}:
            self._holders.get(log, set()).discard(holder)
            return
        del self._holders[log]
        if self._home:
            self._send(self._home, Stored(self._agent, log, None))
        else:
            self._writers.pop(log).close()
