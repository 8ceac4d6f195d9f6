"""Errors that cross processes."""

import traceback
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from monarch.runtime.frames import is_runtime
from monarch.runtime.serialize import Payload, dump
from monarch.runtime.shape import Point


class ActorError(Exception):
    """An endpoint raised, and its actor lives on. `exception` is what the first failed rank raised."""

    def __init__(self, exception: BaseException, message: str = "", points: Iterable[Point] = ()) -> None:
        super().__init__(message or f"A remote actor call has failed: {exception!r}")
        self.exception = exception
        self.points = list(points)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.exception, str(self), self.points)


class SupervisionError(RuntimeError):
    """An actor cannot answer: it failed, it was stopped, or its process ended."""

    proc_ended: str | None = None
    """How the process ended, if it has, as in "was killed by SIGKILL"."""


class MeshFailure:
    """What an owner is told when one of the actors that it spawned has failed."""

    def __init__(self, mesh: Any, mesh_name: str, rank: int, report: str, cause: str) -> None:
        self.mesh, self.mesh_name, self.crashed_ranks = mesh, mesh_name, [rank]
        self.cause = cause
        """The id of the actor, or the address of its proc if that has died."""
        self._report = report

    def report(self) -> str:
        return self._report

    def __repr__(self) -> str:
        return f"MeshFailure(mesh_name={self.mesh_name}, crashed_ranks={self.crashed_ranks}, event={self._report})"


def failure_report(path: str, reason: str) -> str:
    return f"The actor {path} and all its descendants have failed:\n{reason}"


def stop_report(path: str, reason: str) -> str:
    return f"Supervision event: actor {path} has status:\n  stopped: {reason}"


class Raised(NamedTuple):
    """An exception in a form that always arrives, whether or not the exception itself can be pickled."""

    summary: str
    report: str
    exception: Payload | None

    @classmethod
    def of(cls, error: BaseException) -> Raised:
        try:
            exception = dump(error)
        except Exception:  # Pickling runs user code. The report stands in for the exception.
            exception = None
        return cls(summarize(error), format_exception(error), exception)

    def load(self) -> BaseException:
        if self.exception is not None:
            try:
                error: BaseException = self.exception.load()
                return error
            except Exception as cause:  # So does unpickling, as when `__init__` takes other arguments.
                return RuntimeError(f"{self.summary} (it could not be unpickled: {summarize(cause)})")
        return RuntimeError(f"{self.summary} (it could not be pickled)")


def summarize(error: BaseException) -> str:
    """The type and message, as the last line of a traceback shows them."""
    lines = traceback.format_exception_only(error)
    return next(line for line in lines if not line.startswith(" ")).rstrip()


def format_exception(error: BaseException, hide: Callable[[str], bool] = is_runtime) -> str:
    """A traceback, with its causes, less the frames of the files that `hide` picks."""
    report = traceback.TracebackException.from_exception(error)
    parts = [report]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not hide(frame.filename)]
        parts += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    return "".join(report.format()).rstrip()


def group_ranks[K: Hashable](values: Iterable[tuple[int, K]]) -> dict[K, list[int]]:
    """The ranks that have each distinct value, in order of first appearance."""
    groups: dict[K, list[int]] = {}
    for rank, value in values:
        groups.setdefault(value, []).append(rank)
    return groups
