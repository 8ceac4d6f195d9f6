"""Bringing the ranks back into step after a cell, doing no more than is needed."""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping

from monarch.collectives import ledger, repair
from monarch.collectives.c10d_hooks import GroupSpec
from monarch.collectives.repair import Repairs, Survey
from monarch.logs import orders
from monarch.runtime.errors import ActorError, SupervisionError
from monarch.runtime.future import all_of
from monarch.runtime.selector import name_ranks
from monarch_kernel.crew import Crew

_SETTLE_SECONDS = 30

_REPLACED = (
    "The process groups could not be reconnected in place with this version of torch, so the default group was "
    "replaced. Variables are as they were, but subgroups, device meshes and the models that use them must be "
    "created again: the old ones raise."
)


class Recovery:
    """What is owed after a failure. It stays owed while a rank is dead or has not stopped."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self.period = 0
        self._is_surveying = False
        self.reset()

    def reset(self) -> None:
        self.must_reconnect = False
        self._failed_on: set[int] = set()
        self._is_uneven = False
        self.newcomers: set[int] = set()
        """Replaced ranks that have yet to join the groups."""
        self._replaced: set[int] = set()

    @property
    def is_owed(self) -> bool:
        return self.must_reconnect or bool(self._failed_on or self._replaced)

    def next_period(self) -> int:
        self.period += not self.is_owed
        return self.period

    def note_failure(self, ranks: Collection[int], is_uneven: bool) -> None:
        """A cell that ran on these ranks has failed, or was stopped."""
        self._is_uneven |= is_uneven
        self._failed_on.update(ranks)

    def note_broken_groups(self, newcomers: Collection[int] = ()) -> None:
        self.must_reconnect = True
        self.newcomers.update(newcomers)

    def note_replaced(self, ranks: Collection[int]) -> None:
        """These ranks have run their setup cells, and so may hold untrained copies of the others' models."""
        self._replaced.update(ranks)

    def hold_groups(self) -> None:
        """Until every rank can take part again, each collective raises, and says why."""
        crew = self._crew
        cause = "did not stop" if not crew.dead else "is dead" if len(crew.dead) == 1 else "are dead"
        crew.release(f"{name_ranks(crew.dead or crew.stuck)} {cause}. {crew.restart_advice()}", close=True)

    def abort_unseen_waits(self) -> None:
        """For a Stop with no cell to take it. Ranks that wait for each other on the GPU look as if they computed."""
        if self._crew.has_nccl and (self._crew.stuck or self._is_surveying):
            self.must_reconnect = True
            self._crew.release("the ranks were stopped", close=True)

    async def run(self) -> list[str]:
        """Returns what the user should be told."""
        crew = self._crew
        ledgers = crew.ledgers.values()
        self.must_reconnect |= any(each.is_broken or (each.is_blind and self._failed_on) for each in ledgers)
        names_differ = len({each.groups_named for each in ledgers}) > 1
        if crew.dead or crew.stuck:
            if self.must_reconnect:
                self.hold_groups()
            return []
        if self._failed_on:  # A rank that stopped late may have issued more.
            self.must_reconnect |= bool(await crew.find_doomed(crew.all, after_failure=True))
        if not self.is_owed and not names_differ:
            return []
        try:
            notes = await self._recover()
        except (ActorError, SupervisionError) as error:
            self.must_reconnect = True
            crew.release("the mesh could not recover from a failure; `%monarch restart` starts it afresh", close=True)
            return [f"The process groups could not be recovered. The next cell will try again.\n{error}"]
        self.reset()
        return notes

    async def _recover(self) -> list[str]:
        crew = self._crew
        everyone = crew.on(crew.all)
        named = max(each.groups_named for each in crew.ledgers.values())
        repairs, notes = Repairs(), []
        if self.is_owed:
            surveys = await self._survey()
            if sites := orders.unequal([surveys[rank].orders for rank in self._failed_on]):
                crew.ledgers = dict(enumerate((await everyone.doubt.call(sites)).values()))
                self.must_reconnect |= any(each.is_broken for each in crew.ledgers.values())
            spared = await self._groups_to_spare()
            # Settling those would put a barrier among a thread's collectives.
            self.must_reconnect |= bool(self._failed_on and ledger.threaded_groups(crew.ledgers) - spared)
            in_flight = any(op.key.group not in spared for each in crew.ledgers.values() for op in each.unfinished)
            if not self.must_reconnect and (
                in_flight
                or any(model.is_mid_iteration for survey in surveys.values() for model in survey.models.values())
            ):
                await self._settle(spared)
            if self.must_reconnect:
                notes = await self._reconnect(surveys, spared, named)
            if len({survey.default_group for survey in surveys.values()}) > 1:  # A script has asked for a backend.
                kept = {surveys[rank].default_group for rank in surveys.keys() - self.newcomers - self._replaced}
                await everyone.choose_default_group.call(kept.pop() if len(kept) == 1 else None)
            repairs = repair.plan(surveys, self._failed_on, self.must_reconnect, self._is_uneven)
        crew.ledgers = dict(enumerate((await everyone.repair.call(repairs, named)).values()))
        if problem := await crew.find_doomed(crew.all, after_failure=False):
            raise SupervisionError(f"The ranks are still out of step: {problem}.")
        if self._replaced:
            said = await everyone.distrust_shared_with.call(self._replaced)
            notes += dict.fromkeys(note for each in said.values() for note in each)
        return notes + repairs.notes

    async def _groups_to_spare(self) -> set[str]:
        return set() if self.newcomers else await self._crew.left_to_threads(self._is_uneven)

    async def _survey(self) -> dict[int, Survey]:
        crew = self._crew
        if self.must_reconnect:  # First, as a survey waits for the GPU, which may be stuck in a collective.
            spared = await self._groups_to_spare()
            await all_of(crew.release("the groups are being connected again", spared=spared))
        self._is_surveying = True
        try:
            return dict(enumerate((await crew.on(crew.all).survey.call(self.period)).values()))
        finally:
            self._is_surveying = False

    async def _settle(self, spared: Collection[str]) -> None:
        """Operations that are still in flight would write into the next iteration's gradients."""
        try:
            await asyncio.wait_for(self._crew.on(self._crew.all).settle.call(spared).as_asyncio(), _SETTLE_SECONDS)
        except TimeoutError, ActorError:
            self.must_reconnect = True
            self._crew.release("operations of a failed cell did not finish", close=True, spared=spared)

    async def _reconnect(self, surveys: Mapping[int, Survey], spared: set[str], named: int) -> list[str]:
        crew = self._crew
        crew.epoch += 1
        groups = _groups_to_keep(surveys, self.newcomers)
        is_in_place = all(survey.can_reconnect for survey in surveys.values())
        default = None if is_in_place else next((group.backend for group in groups if group.is_default), None)
        kept = groups if is_in_place else []
        spared = spared & {group.name for group in kept}
        # The first error counts, such as from a poisoned GPU: the other ranks would wait for that one.
        await all_of(crew.on(crew.all).reconnect.call_each(crew.epoch, kept, spared, default, named))
        return [_REPLACED] if groups and not is_in_place else []


def _groups_to_keep(surveys: Mapping[int, Survey], newcomers: Collection[int]) -> list[GroupSpec]:
    """The groups that all of their old members have, in one order for all, so that connecting cannot deadlock."""
    specs: dict[tuple[str, tuple[int, ...]], GroupSpec] = {}
    holders: Counter[tuple[str, tuple[int, ...]]] = Counter()
    for rank, survey in surveys.items():
        for spec in survey.groups if rank not in newcomers else ():
            specs[spec.name, spec.members] = spec
            holders[spec.name, spec.members] += 1
    whole = [spec for key, spec in specs.items() if holders[key] == len(set(spec.members).difference(newcomers))]
    return sorted(whole, key=lambda spec: (not spec.is_default, spec.name, spec.members))
