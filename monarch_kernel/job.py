"""One cell on the mesh, watched until every rank has ended it, has died, or has refused to stop."""

import asyncio
import time
from collections.abc import Callable, Sequence

from monarch.collectives import ledger
from monarch.runtime.errors import SupervisionError
from monarch.runtime.future import Future, call_in_loop
from monarch.runtime.selector import name_ranks, say_of_ranks
from monarch_kernel import explain
from monarch_kernel.crew import Crew
from monarch_kernel.protocol import Cell, Ending, Failure, Outcome, Probe, Problem, Progress, Report
from monarch_kernel.screen import group_equal

# A cell that is over within the longer of these times is never probed, and wakes the coordinator only once.
_QUICK_SECONDS = 0.03
_QUICK_SECONDS_A_RANK = 0.001
_SLOWEST_PROBE_SECONDS = 0.5
_CYCLE_SECONDS = 0.4
_SHOW_ERROR_AFTER = 0.3
_PROGRESS_AFTER = 3.0
_CLOSE_AFTER_RELEASE = 0.5
_RELEASE_AFTER_STOP = 1.0
_GIVE_UP_AFTER_STOP = 3.0
_ON_GPU = "\nIf they wait for each other on the GPU, `%monarch interrupt` aborts that. It can spoil the last step."


class Job:
    def __init__(
        self,
        crew: Crew,
        cell: Cell,
        ranks: Sequence[int],
        timeout: float | None,
        tell_early: Callable[[str], None],
        show_progress: Callable[[Progress], None],
    ) -> None:
        self.cell, self.ranks = cell, ranks
        self.doom: str | None = None
        """Why the groups were released."""
        self._crew, self._timeout = crew, timeout
        self._tell_early, self._show_progress = tell_early, show_progress
        self._replies: dict[int, Future[Outcome]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._problems: dict[int, Problem] = {}
        self._lost: dict[int, str] = {}
        """Ranks whose shell failed, which is a bug of ours."""
        self._died: list[int] = []
        self._shown_early: set[int] = set()
        self._stuck_report = ""
        self._probes: dict[int, Probe] = {}
        self._asked: dict[int, Future[Probe]] = {}
        self._standstill: tuple[object, float] = (None, 0.0)
        self._changed = asyncio.Event()
        self._began_at = self._changed_at = self._looked_at = time.monotonic()
        self._failed_at: float | None = None
        self._stopped_at: float | None = None
        self._last_stop = 0.0
        self._released_at: float | None = None
        self._has_timed_out = self._is_diagnosing = False

    @property
    def running(self) -> list[int]:
        return [rank for rank, reply in self._replies.items() if not reply.done()]

    @property
    def has_failed(self) -> bool:
        return bool(self._problems or self._died or self._lost or self.doom or self._stuck_report)

    @property
    def was_stopped(self) -> bool:
        return self._stopped_at is not None

    @property
    def is_uneven(self) -> bool:
        """Whether the ranks may have ended the cell at different points, as they do not after a typo."""
        traces = {problem.trace for problem in self._raised().values()}
        return len(self._raised()) < len(self.ranks) or len(traces) > 1

    @property
    def suspects(self) -> list[int]:
        """The ranks worth a post-mortem: those that raised, or else all that did not finish."""
        return sorted(self._raised() or self._problems)

    def awaits(self, rank: int) -> bool:
        """Whether the rank has yet to answer, or never will."""
        reply = self._replies.get(rank)
        return reply is not None and (not reply.done() or reply.exception() is not None)

    def stop(self) -> None:
        now = time.monotonic()
        # A second press at once must not interrupt the clean-up that the first one started.
        if now > self._last_stop + _RELEASE_AFTER_STOP and (running := self.running):
            self._last_stop, self._stopped_at = now, self._stopped_at or now
            self._crew.debugger.set_aborting.broadcast(True)
            self._crew.on(running).interrupt.call_each(self.cell.run)
            self.wake()

    def wake(self) -> None:
        self._changed_at = time.monotonic()
        self._changed.set()

    async def run(self, is_stopped: bool, groups_are_held: bool) -> None:
        """`is_stopped` passes on a Stop that came before the cell had been sent.

        While groups are held, every collective raises, and the ledgers show only an earlier failure.
        """
        self._is_diagnosing = not groups_are_held
        crew, loop = self._crew, asyncio.get_running_loop()
        for rank in self.ranks if crew.last_output else ():
            crew.last_output.pop(rank, None)
        self._replies = dict(zip(self.ranks, crew.on(self.ranks).execute.call_each(self.cell), strict=True))
        countdown = list(self.ranks)
        quick = min(_SLOWEST_PROBE_SECONDS, max(_QUICK_SECONDS, _QUICK_SECONDS_A_RANK * len(self.ranks)))

        def on_reply() -> None:
            countdown.pop()
            if not countdown or time.monotonic() > self._began_at + quick:
                call_in_loop(loop, self.wake)

        for reply in self._replies.values():
            reply.when_done(on_reply)
        if is_stopped:
            self.stop()
        while True:
            pause = min(_SLOWEST_PROBE_SECONDS, max(quick, (time.monotonic() - self._changed_at) / 2))
            if self._timeout is not None and not self._stopped_at:
                pause = min(pause, max(_QUICK_SECONDS, self._began_at + self._timeout - time.monotonic()))
            timer = loop.call_later(pause, self._changed.set)
            await self._changed.wait()
            timer.cancel()
            self._changed.clear()
            if not (running := self._collect()) or not await self._watch():
                break
            if len(running) == len(crew.all) and not self._stopped_at and not self.doom:
                # Only a cycle can be wrong, and each probe takes time from the ranks' work.
                self._changed_at = min(self._changed_at, time.monotonic() - _CYCLE_SECONDS)
        if self._stopped_at:
            crew.debugger.set_aborting.broadcast(False)
        if self._is_diagnosing and self.doom is None and not crew.dead:
            # An operation that was left behind would pair with the next cell's.
            finished = [rank for rank in crew.all if rank not in crew.stuck]
            self.doom = await crew.find_doomed(finished, self.has_failed)

    def report(self, notes: Sequence[str]) -> Report:
        results = [(rank, outcome.display) for rank, outcome in sorted(self._outcomes.items()) if outcome.display]
        displays = [] if self.doom else group_equal(results)
        return Report(displays, self._failure(notes) if self.has_failed else None)

    def _collect(self) -> list[int]:
        """Take in the replies. Returns the ranks that are still running."""
        crew, running = self._crew, []
        for rank, reply in self._replies.items():
            if rank in self._outcomes or rank in self._lost or rank in self._died:
                continue
            if not reply.done():
                running.append(rank)
            elif error := reply.exception():
                if not (isinstance(error, SupervisionError) and error.proc_ended):
                    self._lost[rank] = str(error)
                elif rank in crew.dead:
                    self._died.append(rank)
                else:
                    running.append(rank)  # The crew is about to hear of it.
            else:
                outcome = self._outcomes[rank] = reply.get()
                crew.ledgers[rank] = outcome.ledger
                crew.modules.take(rank, outcome.modules)
                crew.premises.child_store = max(crew.premises.child_store, outcome.child_store)
                if outcome.texts is not None:
                    crew.texts.keep_only(outcome.texts, [rank])
                crew.last_stacks.pop(rank, None)
                if outcome.problem:
                    self._problems[rank] = outcome.problem
        return running

    async def _watch(self) -> bool:
        """One look at a cell that is still running. Returns whether to go on waiting for it."""
        now, running = time.monotonic(), self.running
        is_full_round = self._take_probes(running)
        await self._keep_time(running, now)
        if self.doom is None and self._is_diagnosing:
            self.doom = await self._diagnose(running, is_full_round, now)
            if self.doom:
                self._released_at = now
                self._crew.release(self.doom, spared=await self._crew.left_to_threads())
                self.wake()
        elif self.doom and self._released_at and now > self._released_at + _CLOSE_AFTER_RELEASE:
            self._released_at = None
            self._crew.release(self.doom, close=True, spared=await self._crew.left_to_threads())
        await self._tell_errors_early(now)
        if now > self._began_at + _PROGRESS_AFTER and running and not self._is_paused(running):
            self._show_progress(self._progress(running, now))
        if self._stopped_at and now > self._stopped_at + _GIVE_UP_AFTER_STOP:
            await self._give_up()
            return False
        return True

    async def _keep_time(self, running: Sequence[int], now: float) -> None:
        """Time that is spent at a breakpoint does not count."""
        since, self._looked_at = self._looked_at, now
        if self._timeout is not None and not self._stopped_at and now > self._began_at + self._timeout:
            self._probes.update(await self._crew.probe(running))
            if not self._is_paused(running):
                self._has_timed_out = True
                self.stop()
        if self._is_paused(running):
            self._began_at += now - since

    def _is_paused(self, running: Sequence[int]) -> bool:
        return any(self._probes[rank].is_at_breakpoint for rank in running if rank in self._probes)

    def _take_probes(self, running: Sequence[int]) -> bool:
        """Read the answers to the last probes and send more. Returns whether every running rank had answered."""
        answered = [rank for rank in running if rank in self._asked and self._asked[rank].done()]
        for rank in answered:
            if not (answer := self._asked.pop(rank)).exception():
                probe = self._probes[rank] = answer.get()
                self._crew.ledgers[rank], self._crew.last_stacks[rank] = probe.ledger, probe.stack
        if due := [rank for rank in running if rank not in self._asked]:
            self._asked.update(zip(due, self._crew.on(due).probe.call_each(), strict=True))
        return len(answered) == len(running)

    async def _diagnose(self, running: Sequence[int], is_full_round: bool, now: float) -> str | None:
        crew = self._crew
        if self._died:
            return say_of_ranks(self._died, crew.dead[self._died[0]])
        # A rank counts as finished only once its last ledger is in.
        finished = {rank for rank in crew.all if rank not in self._replies or rank in self._outcomes}
        if doom := await crew.find_doomed(finished, bool(self._problems)):
            return doom
        ledgers = [crew.ledgers[rank] for rank in running]
        if self._problems and any(each.is_blind for each in ledgers):
            return f"{name_ranks(self._problems)} failed"
        if self._stopped_at and now > self._stopped_at + _RELEASE_AFTER_STOP:
            uneven = ledger.find_doomed(crew.ledgers, crew.all, after_failure=True)
            if uneven or any(each.awaited or each.unfinished or each.is_blind for each in ledgers):
                return "the cell was stopped"
        if is_full_round and len(running) + len(finished) == len(crew.all) and self._is_deadlocked(running, now):
            return "the ranks were waiting for each other"
        return None

    def _is_deadlocked(self, running: Sequence[int], now: float) -> bool:
        if not ledger.is_cycle(self._crew.ledgers, running):
            self._standstill = (None, now)
            return False
        # DDP waits in C++, where waiting and computing look alike but for the time that they use.
        probes = [self._probes[rank] for rank in running]
        picture = [(probe.ledger, probe.stack, probe.cpu_seconds) for probe in probes]
        if picture != self._standstill[0]:
            self._standstill = (picture, now)
            self._changed_at = max(self._changed_at, now - _CYCLE_SECONDS)
        return now > self._standstill[1] + _CYCLE_SECONDS

    async def _tell_errors_early(self, now: float) -> None:
        """Other ranks may run on for hours."""
        raised = {rank: each for rank, each in self._raised().items() if rank not in self._shown_early}
        died = [rank for rank in self._died if rank not in self._shown_early]
        if not raised and not died:
            return
        self._failed_at = self._failed_at or now
        if now > self._failed_at + _SHOW_ERROR_AFTER:
            self._failed_at = None
            self._shown_early.update(raised, died)
            await self._crew.drain()
            self._tell_early("\n".join(explain.tracebacks(raised) + explain.deaths(died, self._crew)))

    async def _give_up(self) -> None:
        crew = self._crew
        stacks = await crew.stacks(self.running, await crew.probe(self.running))
        if not (stuck := self._collect()):
            return
        loop = asyncio.get_running_loop()
        for rank in stuck:
            crew.stuck[rank] = self.cell.run
            self._replies[rank].when_done(lambda rank=rank: call_in_loop(loop, self._finish_late, rank))  # type: ignore[misc]
        self._stuck_report = (
            f"{name_ranks(stuck).capitalize()} did not stop: native code is running, or the interrupt was caught.\n"
            f"{explain.stacks({rank: stacks.get(rank, ()) for rank in stuck}, {}, self.cell.filename)}\n"
            f"Cells can run there again when that ends. {crew.restart_advice()}{_ON_GPU * crew.has_nccl}"
        )

    def _finish_late(self, rank: int) -> None:
        if self._crew.stuck.get(rank) == self.cell.run and not self._replies[rank].exception():
            del self._crew.stuck[rank]
            self._crew.ledgers[rank] = self._replies[rank].get().ledger

    def _raised(self) -> dict[int, Problem]:
        return {rank: problem for rank, problem in self._problems.items() if problem.ending is Ending.RAISED}

    def _progress(self, running: Sequence[int], now: float) -> Progress:
        waiting: dict[str, list[int]] = {}
        for rank in running:
            if awaited := self._crew.ledgers[rank].awaited:
                waiting.setdefault(awaited[0].name, []).append(rank)
        is_uneven = len(running) < len(self.ranks)
        text = f"{'Still running' if is_uneven else 'Running'} on {name_ranks(running)}"
        details = "".join(f"; {name_ranks(ranks)} in {name}" for name, ranks in waiting.items())
        return Progress(text + details, is_uneven, int(now - self._began_at))

    def _failure(self, notes: Sequence[str]) -> Failure:
        crew, raised = self._crew, self._raised()
        others = {rank: each for rank, each in sorted(self._problems.items()) if rank not in raised}
        is_plain_stop = self.was_stopped and not raised and not self._died
        has_cause = bool(raised or self._died or self._stopped_at or self.doom)
        if not has_cause:  # The operation failed by itself, or on groups that an earlier cell broke.
            raised, others = others, {}
        early = {rank: each for rank, each in raised.items() if rank in self._shown_early}
        fresh = {rank: each for rank, each in raised.items() if rank not in early}
        died = sorted(self._died)
        obituaries = [f"{name_ranks([rank]).capitalize()} {crew.dead[rank]}." for rank in died]
        causes = explain.first_lines(raised) + obituaries + list(self._lost.values())
        parts = [f"{line} (traceback above)" for line in explain.first_lines(early)] + explain.tracebacks(fresh)
        if self._shown_early.issuperset(died):
            parts += [*obituaries, crew.restart_advice()] if died else []
        else:
            parts += explain.deaths(died, crew)
        parts += self._lost.values()
        if not causes:
            causes = [self._cause_without_error(bool(others))]
            parts += causes
        parts += explain.bystanders(others, self.cell.filename, is_plain_stop)
        parts += filter(None, [self._stuck_report, *explain.poisoned(raised, crew), *notes])
        stuck = [rank for rank in self.ranks if rank in crew.stuck]
        ranks = sorted({*self._problems, *died, *self._lost, *stuck}) or list(self.ranks)
        is_interruption = is_plain_stop and not self._has_timed_out
        return Failure(causes[0], "\n".join(parts), ranks, is_interruption, bool(self.doom and not raised and not died))

    def _cause_without_error(self, some_waited: bool) -> str:
        if self._has_timed_out:
            return f"The cell was stopped: it timed out after {self._timeout:g} s."
        if self._stopped_at:
            return "The cell was stopped."
        if self.doom is None:
            return "The cell was interrupted."
        if some_waited:
            return f"A collective could not complete: {self.doom}."
        return f"The cell left a collective, send or receive that could not complete: {self.doom}."
