"""What every proc installs, so that each way of setting a breakpoint leads to the one debugger.

Until one is reached, nothing is traced and pdb is not even loaded.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from types import FrameType, ModuleType, TracebackType
from typing import Any

from monarch.logs.authors import author
from monarch.runtime.context import Instance
from monarch.runtime.imports import when_imported
lazy from monarch.collectives import c10d_hooks
lazy from monarch.debugger.session import debugger_for

_proc_pid: int | None = None
_visits: Counter[tuple[str, int]] = Counter()


def install() -> None:
    global _proc_pid
    _proc_pid = os.getpid()
    # Through the environment, so that it also holds in children that start a new interpreter.
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        os.environ["PYTHONBREAKPOINT"] = f"{__name__}.set_trace"
    when_imported("pdb", _prepare_pdb)
    for name in ("IPython.core.debugger", "ipdb"):
        when_imported(name, lambda module: setattr(module, "set_trace", set_trace))
    when_imported("torch.distributed", _prepare_torch)


def running_actor() -> Instance | None:
    """The actor that this thread works for. None in a child of the proc, which has no connection of its own."""
    return author().actor if os.getpid() == _proc_pid else None


def set_trace(*_: object, header: str | None = None, commands: Iterable[str] | None = None, **__: object) -> None:
    frame = sys._getframe(1)
    if actor := _actor_to_stop(frame):
        debugger_for(actor).stop_soon(frame, header, commands)


async def set_trace_async(*, header: str | None = None, commands: Iterable[str] | None = None) -> None:
    frame = sys._getframe(1)
    if actor := _actor_to_stop(frame):
        await debugger_for(actor).stop_in_task(frame, header, commands)


def post_mortem(t: TracebackType | BaseException | None = None) -> None:
    """Takes what `pdb.post_mortem` does."""
    subject = t if t is not None else sys.exception()
    traceback = subject.__traceback__ if isinstance(subject, BaseException) else subject
    if traceback is None:
        raise ValueError("A valid traceback must be passed if no exception is being handled")
    if actor := _actor_to_stop(sys._getframe(1)):
        debugger_for(actor).post_mortem(subject if isinstance(subject, BaseException) else sys.exception(), traceback)


def _distributed_breakpoint(rank: int = 0, skip: int = 0, timeout_s: float | None = None) -> None:
    """Stop one rank, while the others wait for it. They wait without limit, so `timeout_s` is not needed."""
    frame, dist = sys._getframe(1), sys.modules["torch.distributed"]
    if _visit(frame) <= skip:
        return
    actor = running_actor()
    has_group = actor is not None and dist.is_initialized()
    is_chosen = actor is None or rank == (dist.get_rank() if has_group else actor.place.rank)
    if is_chosen and (actor := _actor_to_stop(frame)):
        debugger_for(actor).stop_now(frame)
    if has_group:
        dist.barrier()


def _actor_to_stop(frame: FrameType) -> Instance | None:
    actor = running_actor()
    if actor is None and _visit(frame, "refused") == 1:
        where = "a thread that no actor started" if os.getpid() == _proc_pid else "a child of a rank"
        print(
            f"The breakpoint on line {frame.f_lineno} of {frame.f_code.co_filename} was skipped: the debugger "
            f"cannot reach {where}. For a DataLoader's worker, set num_workers=0.",
            file=sys.stderr,
        )
    return actor


def _visit(frame: FrameType, kind: str = "") -> int:
    place = (kind + frame.f_code.co_filename, frame.f_lineno)
    _visits[place] += 1
    return _visits[place]


def _prepare_pdb(pdb: ModuleType) -> None:
    vars(pdb).update(set_trace=set_trace, set_trace_async=set_trace_async, post_mortem=post_mortem)


def _prepare_torch(dist: Any) -> None:
    if dist.is_available():
        dist.breakpoint = _distributed_breakpoint
        c10d_hooks.make_default_timeouts_patient()
