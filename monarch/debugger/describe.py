"""Sessions and their replies as text, with equal ones merged."""

import textwrap
from collections.abc import Iterable, Sequence

from monarch.debugger.protocol import CELL_ACTOR, Reply, Session
from monarch.runtime.selector import label_of


def grouped(entries: Iterable[tuple[Session, str]], with_actor: bool = False) -> str:
    """Each distinct text once, under its ranks. Actors are named if there are several."""
    groups: dict[tuple[str, str], list[int]] = {}
    for session, text in entries:
        if text:
            groups.setdefault((session.actor_name, text), []).append(session.rank)
    with_actor |= len({actor for actor, _ in groups}) > 1
    parts = []
    for (actor, text), ranks in groups.items():
        label = f"[{actor + ' ' if with_actor else ''}{label_of(set(ranks))}] "
        parts.append(label + textwrap.indent(text, " " * len(label), lambda _: True)[len(label) :])
    return "\n".join(parts)


def place(session: Session) -> str:
    where = f"{session.function} at {session.filename}:{session.lineno}"
    if not session.is_stopped:
        return f"running, from {where}"
    state = f"post-mortem of {session.error}\nin" if session.error else "stopped in"
    return f"{state} {where}" + (f"\n-> {session.source}" if session.source else "")


def listing(sessions: Sequence[Session]) -> str:
    has_actors = any(session.actor_name != CELL_ACTOR for session in sessions)
    return grouped(((session, place(session)) for session in sessions), has_actors) or "No rank has stopped."


def replies(answers: Sequence[Reply], with_actor: bool = False) -> str:
    return grouped(((reply.session, outcome(reply)) for reply in answers), with_actor)


def outcome(reply: Reply) -> str:
    session = reply.session
    status = "" if session.is_stopped else f"({reply.ending or 'running'})"
    return "\n".join(filter(None, [session.output.rstrip("\n"), status]))
