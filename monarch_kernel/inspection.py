"""Looking at ranks without disturbing them, whether they are idle, busy or stuck."""

import time
from collections.abc import Sequence

from monarch.runtime.errors import ActorError, group_ranks
from monarch_kernel import explain
from monarch_kernel.crew import Crew, answers_within
from monarch_kernel.foreman import Foreman
from monarch_kernel.protocol import Probe, RankStatus

_PEEK_SECONDS = 3.0
# A status costs each rank milliseconds, and the widget and the panel ask for one every second.
_RESTING_SECONDS = 10.0


class Inspector:
    def __init__(self, crew: Crew, foreman: Foreman) -> None:
        self._crew, self._foreman = crew, foreman
        self._at_rest: tuple[object, float, list[RankStatus]] | None = None

    async def recent_status(self, requests: int) -> list[RankStatus]:
        """The last one again, if it found every rank at rest, and the mesh has had no request or loss since."""
        occasion, now = (requests, len(self._crew.dead)), time.monotonic()
        if self._at_rest and self._at_rest[0] == occasion and now < self._at_rest[1]:
            return self._at_rest[2]
        rows = await self.status()
        is_at_rest = all(row.state == "idle" and row.cpu_percent == 0 for row in rows)
        self._at_rest = (occasion, now + _RESTING_SECONDS, rows) if is_at_rest else None
        return rows

    async def status(self) -> list[RankStatus]:
        crew = self._crew
        probes, figures = await crew.probe(crew.living, measures_gpu=True), await crew.measure()
        rows = []
        for rank in crew.all:
            cpu, memory = figures.get(rank, (None, None))
            host, pid, _ = crew.identities[rank]
            probe = probes.get(rank)
            rows.append(RankStatus(rank, host, pid, self._state(rank, probe), cpu, memory, probe and probe.gpu_bytes))
        return rows

    async def stacks(self) -> str:
        crew = self._crew
        probes = await crew.probe(crew.living)
        waiting = {rank: probe.ledger.awaited[0].name for rank, probe in probes.items() if probe.ledger.awaited}
        text = explain.stacks(await crew.stacks(crew.living, probes), waiting, self._foreman.cell_filename)
        dead = [explain.labelled(ranks, how) for how, ranks in group_ranks(crew.dead.items()).items()]
        return "\n".join(filter(None, [text, *dead]))

    async def peek(self, expression: str, ranks: Sequence[int]) -> dict[int, str]:
        answers = await answers_within(ranks, self._crew.on(ranks).peek.call_each(expression), _PEEK_SECONDS)
        texts = {}
        for rank in ranks:
            if rank not in answers:
                texts[rank] = (
                    f"(no answer in {_PEEK_SECONDS:g} s: the expression is slow, or native code holds the GIL)"
                )
            elif error := answers[rank].exception():
                texts[rank] = str(error.exception) if isinstance(error, ActorError) else "(dead)"
            else:
                texts[rank] = answers[rank].get()
        return texts

    def describe_deaths(self, ranks: Sequence[int]) -> str:
        return "\n".join(explain.deaths(ranks, self._crew))

    def _state(self, rank: int, probe: Probe | None) -> str:
        if rank in self._crew.dead:
            return f"dead ({self._crew.dead[rank].removeprefix('was ')})"
        if rank in self._crew.stuck:
            return "did not stop"
        if probe and probe.is_at_breakpoint:
            return "at a breakpoint"
        if rank not in self._foreman.running():
            return "idle"
        return f"waiting in {probe.ledger.awaited[0].name}" if probe and probe.ledger.awaited else "running"
