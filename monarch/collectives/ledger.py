"""What each rank has issued, and what that proves about the ranks together.

Nothing here depends on time: a rank that is slow, holds the GIL or sits at a breakpoint has simply not issued
its next operation yet. This module does not import torch.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from monarch.runtime.errors import group_ranks
from monarch.runtime.selector import name_ranks

ANY_SOURCE = -1


class Key(NamedTuple):
    """A sequence of operations that the members of a group must issue in step."""

    kind: str
    """"collective", "monitored_barrier", "new_group", "destroy_process_group", "send" or "recv"."""
    group: str
    members: tuple[int, ...]
    source: int = 0
    destination: int = 0
    tag: int = 0


class Op(NamedTuple):
    key: Key
    number: int
    name: str


class Ledger(NamedTuple):
    counts: dict[Key, int] = {}  # noqa: RUF012 (a tuple's default, never changed)
    background: frozenset[Key] = frozenset()
    """Keys last used by a thread of the user's, which may go on after the cell."""
    threaded: frozenset[str] = frozenset()
    """The groups of those keys whose thread, or job in a pool, has not ended."""
    fed: frozenset[str] = frozenset()
    """Those of them whose thread may be getting its work from the cell."""
    deserted: frozenset[str] = frozenset()
    """The groups whose thread has raised."""
    unfinished: tuple[Op, ...] = ()
    awaited: tuple[Op, ...] = ()
    """What the cell's thread is blocked on."""
    is_broken: bool = False
    """The groups were released, or an operation failed."""
    broken_groups: frozenset[str] = frozenset()
    is_blind: bool = False
    """This torch lacks a hook for counting, so `counts` proves nothing."""
    has_nccl: bool = False
    """Its waits on the GPU cannot be seen."""
    groups_named: int = 0


def find_doomed(ledgers: Mapping[int, Ledger], finished: Collection[int], after_failure: bool) -> str | None:
    """Say why some operation can never complete, if one cannot.

    The ledgers of running ranks may be out of date, since counts only rise. Those of `finished` ranks may not.
    """
    for _, absent in _unmatched(ledgers, finished, after_failure):
        return f"{name_ranks(absent)} did not take part"
    return _find_mismatch(ledgers)


def threaded_groups(ledgers: Mapping[int, Ledger]) -> set[str]:
    return {group for ledger in ledgers.values() for group in ledger.threaded}


def left_to_threads(ledgers: Mapping[int, Ledger], is_uneven: bool) -> set[str]:
    """The groups on which only threads are at work, and can finish, as in `dcp.async_save`. Recovery spares them.

    `is_uneven` says that the ranks ended a cell at different places, and so may have fed their threads unequally.
    """
    groups = threaded_groups(ledgers)
    doubted = {group for ledger in ledgers.values() for group in ledger.fed if is_uneven}
    trusted = {rank: ledger._replace(threaded=ledger.threaded - doubted) for rank, ledger in ledgers.items()}
    groups -= {key.group for key, _ in _unmatched(trusted, trusted, after_failure=True)}
    for ledger in ledgers.values():
        groups -= ledger.broken_groups | {op.key.group for op in ledger.awaited}
        groups -= {op.key.group for op in ledger.unfinished if op.key not in ledger.background}
    return groups


def is_cycle(ledgers: Mapping[int, Ledger], running: Collection[int]) -> bool:
    """Whether every running rank waits for something that another has not issued.

    It holds only if the ledgers were true at one moment, which two equal rounds of them show.
    """
    return bool(running) and all(
        any(_lacking(ledgers, rank, op.key, op.number) for op in ledgers[rank].awaited) for rank in running
    )


def _unmatched(
    ledgers: Mapping[int, Ledger], finished: Collection[int], after_failure: bool
) -> Iterator[tuple[Key, list[int]]]:
    """Each key with an operation that some ranks will never take part in, and those ranks."""
    for rank, ledger in ledgers.items():
        for key, count in ledger.counts.items():
            lacking = _lacking(ledgers, rank, key, count)
            absent = [each for each in lacking if each in finished]
            if absent and key in ledger.background:
                # While any thread is at it, theirs may yet issue it, unless it raised or a failure kept it back.
                at_it = [member for member in key.members if key.group in ledgers[member].threaded]
                absent = [
                    each
                    for each in absent
                    if each not in at_it and (after_failure or not at_it or key.group in ledgers[each].deserted)
                ]
            if absent and (key.source != ANY_SOURCE or absent == lacking):
                yield key, absent


def _lacking(ledgers: Mapping[int, Ledger], rank: int, key: Key, number: int) -> list[int]:
    """The ranks whose part in the `number`th operation of `key` is yet to be issued."""
    if key.kind == "send":
        counts = ledgers[key.destination].counts
        posted = counts.get(key._replace(kind="recv"), 0)
        posted += counts.get(key._replace(kind="recv", source=ANY_SOURCE), 0)
        return [key.destination] if posted < number else []
    if key.kind != "recv":
        return [member for member in key.members if ledgers[member].counts.get(key, 0) < number]
    if key.source != ANY_SOURCE:
        return [key.source] if _sent(ledgers, key) < number else []
    peers = [member for member in key.members if member != rank]
    keys = [key._replace(source=peer) for peer in peers]
    unclaimed = sum(max(0, _sent(ledgers, each) - ledgers[rank].counts.get(each, 0)) for each in keys)
    return peers if unclaimed < number else []


def _sent(ledgers: Mapping[int, Ledger], receive: Key) -> int:
    return ledgers[receive.source].counts.get(receive._replace(kind="send"), 0)


def _find_mismatch(ledgers: Mapping[int, Ledger]) -> str | None:
    """Ranks can issue equally many operations, but different ones."""
    positions: dict[tuple[Key, int], list[tuple[int, str]]] = {}
    for rank, ledger in ledgers.items():
        for op in ledger.unfinished:
            positions.setdefault((op.key, op.number), []).append((rank, op.name))
    for calls in positions.values():
        if len(groups := group_ranks(calls)) > 1:
            return " while ".join(_called(groups))
    return None


def _called(groups: Mapping[str, list[int]]) -> Iterator[str]:
    return (f"{name_ranks(ranks)} called {name}" for name, ranks in groups.items())
