"""Errors that are shown as their message alone: our own frames would tell the user nothing."""

from collections.abc import Sequence


class MonarchError(Exception):
    """A command was refused, or could not be carried out. The message says what to do next."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


class RemoteError(MonarchError):
    """A cell did not run to its end on `ranks`. `report` has the tracebacks, and what was done about it."""

    def __init__(self, summary: str, report: str = "", ranks: Sequence[int] = ()) -> None:
        super().__init__(summary)
        self.report = report or summary
        self.ranks = list(ranks)

    def _render_traceback_(self) -> list[str]:
        return self.report.splitlines()


def interruption(report: str) -> KeyboardInterrupt:
    error = KeyboardInterrupt(report)
    error._render_traceback_ = report.splitlines  # type: ignore[attr-defined]
    return error
