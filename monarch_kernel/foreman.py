"""The coordinator's work: running a cell with the recovery after it, and replacing ranks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from monarch.runtime.errors import ActorError, SupervisionError
from monarch.runtime.selector import label_of, name_ranks
from monarch_kernel.crew import Crew, answers_within
from monarch_kernel.errors import MonarchError
from monarch_kernel.feed import Feed
from monarch_kernel.job import Job
from monarch_kernel.protocol import Cell, Origin, Report, Request
from monarch_kernel.recovery import Recovery

_PAUSE_SECONDS = 0.5


class _Setup(NamedTuple):
    cell: Cell
    ranks: tuple[int, ...]
    groups_named: int


class Foreman:
    def __init__(self, crew: Crew, feed: Feed) -> None:
        self._crew, self._feed = crew, feed
        self._recovery = Recovery(crew)
        self._runs = itertools.count(1)
        self._setups: dict[tuple[str, tuple[int, ...]], _Setup] = {}
        self._job: Job | None = None
        self._is_interrupted = False
        self.cell_filename: str | None = None
        self.suspects: list[int] = []

    def running(self) -> list[int]:
        return self._job.running if self._job else []

    def interrupt(self) -> bool:
        self._is_interrupted = True
        if self._job:
            self._job.stop()
        else:
            self._recovery.abort_unseen_waits()
        for rank, run in self._crew.stuck.items():
            self._crew.on([rank]).interrupt.call_each(run)
        return bool(self._job or self._crew.stuck)

    async def pause(self) -> None:
        """Returns when the ranks have stopped, but for those in native code."""
        if self._job and (running := self._job.running):
            replies = self._crew.on(running).pause.call_each(self._job.cell.run)
            await answers_within(running, replies, _PAUSE_SECONDS)

    def take_death(self, rank: int) -> bool:
        """Returns whether the running cell will report it."""
        self._recovery.note_broken_groups()
        if self._job is None:
            self._recovery.hold_groups()
        elif self._job.awaits(rank):
            self._job.wake()
            return True
        return False

    async def run(self, request: Request) -> Report:
        self._is_interrupted = False
        if self._recovery.is_owed:  # A rank that did not stop may have by now.
            await self._recover()
        if request.is_reload:
            await self._crew.premises.copy_modules()
        if not (request.is_reload or request.is_post_mortem) and (stale := self._crew.modules.warning(request.ranks)):
            self._feed.say(stale)
        run = next(self._runs)
        filename = f"<remote-{run}-{request.token[:4]}>"
        cell = Cell(
            request.source,
            filename,
            request.token,
            run,
            run,
            request.label,
            0,
            request.keeps_value,
            request.is_post_mortem,
        )
        named = self._crew.ledgers[request.ranks[0]].groups_named
        report = await self._run_cell(cell, request.ranks, request.timeout)
        if request.is_setup and not report.failure:
            self._setups.pop((request.source, request.ranks), None)  # It moves to the end.
            self._setups[request.source, request.ranks] = _Setup(cell._replace(keeps_value=False), request.ranks, named)
        return report

    def plan_restart(self, ranks: Sequence[int]) -> list[int]:
        """The ranks to replace. Those from a restart that failed come too: they hold nothing yet."""
        crew = self._crew
        ranks = sorted({*ranks, *self._recovery.newcomers})
        if crew.is_adopted:
            raise MonarchError(f"Nothing was restarted. {crew.restart_advice()}")
        if others := {*crew.dead, *crew.stuck}.difference(ranks):
            raise MonarchError(
                f"Nothing was restarted: the ranks can only rejoin together, and {name_ranks(others)} cannot. "
                f"{crew.restart_advice(also=ranks)}"
            )
        return ranks

    async def restart(self, ranks: Sequence[int], origin: Origin, label: int) -> Report:
        crew = self._crew
        self.suspects = [rank for rank in self.suspects if rank not in ranks]
        is_partial = len(ranks) < len(crew.all)
        self._is_interrupted = False
        if is_partial:
            self._recovery.note_broken_groups(newcomers=ranks)
        try:
            await crew.launch(ranks, origin)
        except (ActorError, SupervisionError) as error:
            raise MonarchError(describe_failed_start(error, crew)) from None
        if not is_partial:
            self._recovery.reset()
            return await self._replay_setup(ranks, is_partial, label)
        await self._recover()
        if self._recovery.newcomers:
            raise MonarchError(f"The new ranks could not join the others. {crew.restart_advice(also=ranks)}")
        report = await self._replay_setup(ranks, is_partial, label)
        self._recovery.note_replaced(ranks)
        await self._recover()
        return report

    async def _recover(self) -> None:
        for note in await self._recovery.run():
            self._feed.say(note)

    async def _replay_setup(self, ranks: Sequence[int], is_partial: bool, label: int) -> Report:
        for setup in self._setups.values():
            if not (targets := [rank for rank in ranks if rank in setup.ranks]):
                continue
            replay_from = setup.groups_named if is_partial else None
            cell = setup.cell._replace(run=next(self._runs), label=label, replay_from=replay_from)
            if failure := (await self._run_cell(cell, targets, None)).failure:
                first_line = setup.cell.source.strip().partition("\n")[0]
                cause = "needs the other ranks" if failure.is_unmatched and is_partial else "failed"
                summary = f"The setup cell that begins `{first_line}` {cause}"
                advice = (
                    f"{name_ranks(ranks).capitalize()} restarted, but did not run the rest of that cell or later "
                    f"setup cells. Run what is missing on all ranks, or with `--ranks {label_of(targets)}`."
                )
                return Report([], failure._replace(summary=summary, report=f"{summary}:\n{failure.report}\n{advice}"))
        return Report([], None)

    async def _run_cell(self, cell: Cell, ranks: Sequence[int], timeout: float | None) -> Report:
        premises = self._crew.premises
        child_store = None if premises.is_store_lost else premises.child_store
        cell = cell._replace(period=self._recovery.next_period(), child_store=child_store)
        self.cell_filename = cell.filename
        self._crew.texts.add(cell.filename, cell.source, ranks)
        job = self._job = Job(self._crew, cell, ranks, timeout, self._feed.say, self._feed.progress)
        try:
            await job.run(self._is_interrupted, groups_are_held=self._recovery.must_reconnect)
        finally:
            self._job = None
        if not cell.is_post_mortem:
            self.suspects = job.suspects
        if job.has_failed or job.was_stopped:  # The cell may have caught the interrupt, in the middle of a step.
            self._recovery.note_failure(ranks, job.is_uneven)
        if job.doom:
            self._recovery.note_broken_groups()
        notes = await self._recovery.run()
        await self._crew.drain(ends_cell=True)
        if not job.has_failed:
            for note in notes:
                self._feed.say(note)
        return job.report(notes)


def describe_failed_start(error: Exception, crew: Crew) -> str:
    said = next(iter(crew.last_output.values()), "").strip()
    return (
        f"The ranks could not start. {error}"
        + (f"\n{said}" if said else "")
        + "\n`monarch doctor` checks the installation."
    )
