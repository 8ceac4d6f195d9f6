"""Sending instructions to the ranks: in batches, in order, and to all that they concern or to none.

Ranks that got different parts of a program would pair the wrong collectives. So Ctrl-C must not cut a batch in two:
one whose sending was interrupted is sent again, and a rank that has it already drops it by its number.
"""

import collections
import queue
import threading
import time
import weakref
from typing import Any

from monarch.runtime import actor_mesh
from monarch.runtime import future as futures
from monarch.runtime.future import Future
from monarch.tensor.interpreter import ANSWER, Instruction
from monarch.tensor.worker import Worker

_BATCH = 256
_MOST_AHEAD = 16
"""In batches. It bounds what the ranks queue, and how long they go on after the user has stopped a loop."""
_BATCHES_A_RECEIPT = 4
_TICK_SECONDS = 0.004
_TICKS_UNTIL_IDLE = 25
_IDLE_SECONDS = 0.2

holders: list[object] = []
"""While there are any, nothing is sent unless somebody needs an answer."""


class Team:
    """Some ranks, and how much work they have been given."""

    def __init__(self, ranks: tuple[int, ...], workers: Worker) -> None:
        self.ranks, self.members = ranks, frozenset(ranks)
        self.workers = actor_mesh.take(workers, ranks)
        self.load = 0
        self.unreceipted = 0
        self.receipts: collections.deque[Future[None]] = collections.deque()


class _Free(weakref.ref[Any]):
    """Its callback is a list's `append`. One written in Python would swallow a Ctrl-C that landed in it."""

    __slots__ = ("id", "team")

    id: int
    team: Team


Entry = tuple[Team, Instruction | int]


class Outbox:
    def __init__(self, workers: Worker) -> None:
        self._workers = workers
        self._teams: dict[tuple[int, ...], Team] = {}
        self._parts: dict[frozenset[Team], list[tuple[Team, frozenset[Team]]]] = {}
        self._queue: list[Entry | _Free] = []
        self._enqueue = self._queue.append
        self._living: dict[int, _Free] = {}
        self._unsent: tuple[int, list[Entry]] | None = None
        self._batches = 0
        self._lock = threading.RLock()
        self._is_idle = False
        self._is_open = True
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send_meanwhile, name="monarch-tensors", daemon=True)
        self._thread.start()

    def team(self, ranks: tuple[int, ...]) -> Team:
        return self._teams.get(ranks) or self._teams.setdefault(ranks, Team(ranks, self._workers))

    def put(self, team: Team, instruction: Instruction | int, load: int = 1) -> None:
        self._enqueue((team, instruction))
        team.load += load
        if team.load >= _BATCH and not holders:
            self._pace(team)
        elif self._is_idle:
            self._is_idle = False
            self._wake.put(None)

    def free_with(self, holder: object, team: Team, storage: int) -> None:
        """Have the ranks free a storage once this object has gone."""
        free = _Free(holder, self._enqueue)
        free.id, free.team = storage, team
        self._living[storage] = free

    def flush(self, asked: Team | None = None, question: Instruction | None = None) -> list[Future[Any]]:
        """Send what is queued. Returns the answers of the ranks that are asked, in their order."""
        with self._lock:
            if self._unsent:
                self._send(*self._unsent, None)
                self._unsent = None
            queued = self._queue[:]
            entries = [each if isinstance(each, tuple) else (each.team, each.id) for each in queued]
            if asked:
                entries.append((asked, question or ANSWER))
            elif not entries:
                return []
            self._batches += 1
            # No signal handler runs between these two assignments.
            self._unsent, self._queue[: len(queued)] = (self._batches, entries), ()
            answers = self._send(self._batches, entries, asked)
            self._unsent = None
            for each in queued:
                if type(each) is _Free:
                    del self._living[each.id]
            return answers

    def catch_up(self) -> None:
        """After operations were held back."""
        for team in list(self._teams.values()):
            if team.load >= _BATCH and not holders:
                self._pace(team)
        self.flush()

    def close(self) -> None:
        self._is_open = False
        self._living.clear()
        self._wake.put(None)

    def join(self) -> None:
        self._thread.join()

    def _pace(self, team: Team) -> None:
        team.unreceipted, team.load = team.unreceipted + team.load, 0
        if team.unreceipted < _BATCH * _BATCHES_A_RECEIPT:
            self.flush()
            return
        team.unreceipted = 0
        team.receipts.append(futures.all_done(self.flush(team)))
        while len(team.receipts) >= _MOST_AHEAD // _BATCHES_A_RECEIPT:
            futures.block_on(team.receipts.popleft())

    def _send(self, batch: int, entries: list[Entry], asked: Team | None) -> list[Future[Any]]:
        teams = frozenset([team for team, _ in entries])
        answers: dict[int, Future[Any]] = {}
        parts = self._split(teams)
        # Those who are asked go first, since somebody waits for them.
        for receivers, theirs in sorted(parts, key=lambda part: asked not in part[1]):
            instructions = [instruction for team, instruction in entries if team in theirs]
            if asked in theirs:
                answers.update(zip(receivers.ranks, receivers.workers.run.call_each(batch, instructions), strict=True))
            else:
                receivers.workers.run.broadcast(batch, instructions)
        return [answers[rank] for rank in asked.ranks] if asked else []

    def _split(self, teams: frozenset[Team]) -> list[tuple[Team, frozenset[Team]]]:
        """The ranks that get the same part of a batch, with the teams that they are in."""
        if teams not in self._parts:
            alike = collections.defaultdict(list)
            for rank in sorted({rank for team in teams for rank in team.ranks}):
                alike[frozenset(team for team in teams if rank in team.members)].append(rank)
            if len(self._parts) > 1024:
                self._parts.clear()
            self._parts[teams] = [(self.team(tuple(ranks)), theirs) for theirs, ranks in alike.items()]
        return self._parts[teams]

    def _send_meanwhile(self) -> None:
        """Sends what no later operation pushes out. It polls while the client is busy, to spare that a wake-up."""
        quiet_ticks, seen = 0, 0
        while self._is_open:
            if quiet_ticks < _TICKS_UNTIL_IDLE:
                time.sleep(_TICK_SECONDS)
            else:
                self._is_idle = True
                try:
                    self._wake.get(timeout=_TICK_SECONDS if self._queue and not holders else _IDLE_SECONDS)
                    quiet_ticks = 0
                    continue
                except queue.Empty:  # Tensors may have been dropped, which wakes nobody.
                    pass
            if seen != self._batches:
                quiet_ticks, seen = 0, self._batches
            elif (self._queue or self._unsent) and not holders and self._is_open:
                self.flush()
                quiet_ticks, seen, self._is_idle = 0, self._batches, False
            else:
                quiet_ticks += 1
