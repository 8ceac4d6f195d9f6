"""What `logging_option` returns."""

from collections.abc import Coroutine, Generator, Sequence
from typing import Any

from monarch.runtime.future import Future


class Change(Coroutine[Any, Any, None]):
    """A change that is under way. It has `get()` like a Future, and is a coroutine, which `asyncio.run` demands."""

    def __init__(self, steps: Sequence[Future[Any]]) -> None:
        self._steps = steps
        self._waiting = self.__await__()

    def get(self, timeout: float | None = None) -> None:
        for step in self._steps:
            step.get(timeout)

    def __await__(self) -> Generator[Any]:
        for step in self._steps:
            yield from step.__await__()

    def send(self, value: None, /) -> Any:
        return self._waiting.send(value)

    def throw(self, *error: Any) -> Any:
        return self._waiting.throw(*error)

    def close(self) -> None:
        self._waiting.close()
