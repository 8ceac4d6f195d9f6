"""What the groups of one process have issued since they were last connected, and whether they may issue more."""

import threading
import time
from collections.abc import Collection

from monarch.collectives.ledger import Key, Op
from monarch.collectives.work import CollectiveAbandoned, Waits, works_for_cell
from monarch.logs import authors, orders


class Activity:
    def __init__(self) -> None:
        self.waits = Waits()
        self.counts: dict[Key, int] = {}
        self.background: dict[Key, tuple[threading.Thread, authors.Errand]] = {}
        self.last_issued = 0.0
        self.stop_at_next = False
        """Makes the cell's next operation raise KeyboardInterrupt."""
        self.forbidden_threads: set[int] = set()
        self._reconnected_at: dict[str, float] = {}
        self._doubting = threading.Lock()

    def admit(self, key: Key, name: str) -> None:
        if self.waits.is_released(key.group):
            self.waits.check(name)
        if works_for_cell():
            if self.stop_at_next:
                self.stop_at_next = False
                raise KeyboardInterrupt
            self.background.pop(key, None)
        elif threading.get_ident() in self.forbidden_threads:
            raise RuntimeError(f"{name} cannot run here: it would pair with a collective of the running cell")
        else:
            self._admit_thread(key, name, authors.errand())
        self.last_issued = time.monotonic()

    def _admit_thread(self, key: Key, name: str, errand: authors.Errand) -> None:
        """One whose partners were abandoned, or never started, would pair with those of a later cell."""
        with self._doubting:
            if errand.ordered_at < self._reconnected_at.get(key.group, 0):
                cause = "the group was connected again after a failure, and this thread is from before that"
            elif errand.is_doubted:
                cause = "the cell that started this thread failed, and had not started it on every rank"
            else:
                self.background[key] = threading.current_thread(), errand
                return
        raise CollectiveAbandoned(f"{name} was abandoned: {cause}. Start it again on every rank.")

    def doubt(self, sites: Collection[orders.Site]) -> None:
        """Keep what was started there from communicating, and break the groups on which it already has."""
        with self._doubting:
            orders.doubt(sites)
            for key, (_, errand) in self.background.copy().items():
                if errand.is_doubted:
                    self.waits.note_failure(key.group)

    def deserted(self) -> frozenset[str]:
        """The groups whose thread has raised."""
        return frozenset(key.group for key, (_, errand) in self.background.copy().items() if errand.has_deserted)

    def start_afresh(self, reconnected: Collection[str], spared: Collection[str]) -> None:
        self._reconnected_at |= dict.fromkeys(reconnected, time.monotonic())
        for by_key in (self.counts, self.background):
            for key in [key for key in by_key.copy() if key.group not in spared]:
                del by_key[key]
        self.waits.broken_groups.intersection_update(spared)
        self.waits.release_reason, self.waits.has_failed = None, bool(self.waits.broken_groups)

    def errands(self) -> list[tuple[str, authors.Errand]]:
        """Those under way that have communicated, each with a group that it used."""
        users = self.background.copy().items()
        return [(key.group, errand) for key, (thread, errand) in users if thread.is_alive() and not errand.is_over]

    def count(self, key: Key, name: str) -> Op:
        number = self.counts[key] = self.counts.get(key, 0) + 1
        return Op(key, number, name)
