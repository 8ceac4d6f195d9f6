"""What a rank holds in place of a tensor that it could not compute."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

from monarch.runtime.errors import Raised, SupervisionError
from monarch.runtime.faults import Claim
from monarch.runtime.node import local_node


class RemoteException(Exception):
    """An operation failed on a rank. `exception` is what it raised there."""

    def __init__(self, message: str, rank: int, exception: BaseException) -> None:
        super().__init__(message)
        self.rank, self.exception = rank, exception

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.rank, self.exception)


@dataclass(frozen=True)
class Failure:
    rank: int
    site: str
    """The client's stack when it issued the operation."""
    batch: int
    raised: Raised
    lost_proc: str | None = None
    """The address of the proc whose end was the cause."""

    def throw(self) -> NoReturn:
        issued = f"Traceback of where the operation was issued (most recent call last):\n{self.site}"
        if self.lost_proc:
            claim = Claim(local_node())
            claim.add(self.lost_proc)
            claim.receive(SupervisionError(f"{self.raised.load()}\n{issued}".rstrip()))
        heading = f"Traceback of where it failed on rank {self.rank} (most recent call last):\n"
        report = self.raised.report.replace("Traceback (most recent call last):\n", heading)
        message = f"A remote function has failed asynchronously on rank {self.rank}.\n{issued}"
        message += report if heading in report else f"On rank {self.rank} it raised:\n{report}"
        raise RemoteException(message, self.rank, self.raised.load())


class Poisoned(Exception):
    """An operation cannot run, because of an earlier failure here or on another rank."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class RankLost(Exception):
    def __init__(self, message: str, proc: str = "") -> None:
        super().__init__(message)
        self.proc = proc


def first_failure(values: Iterable[object]) -> Failure | None:
    return next((value for value in values if isinstance(value, Failure)), None)


def require_sound(values: Iterable[object]) -> None:
    if failure := first_failure(values):
        raise Poisoned(failure)
