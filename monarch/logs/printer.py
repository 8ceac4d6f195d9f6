"""Showing procs' output on this process's own stdout and stderr."""

import contextlib
import functools
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable

from monarch.logs.listen import ROUND_SECONDS, Listeners
from monarch.logs.merge import Block, StreamMerger
from monarch.runtime.messages import Output


def write(descriptor: int, text: str) -> None:
    stream = sys.stdout if descriptor == 1 else sys.stderr
    with contextlib.suppress(OSError, ValueError):  # As under `| head`: nobody is reading any more.
        stream.write(text)
        stream.flush()


class _MeshOutput:
    def __init__(self, size: int, label: str | None) -> None:
        self.streams = {descriptor: StreamMerger(range(size)) for descriptor in (1, 2)}
        self._label = label

    def show(self, take: Callable[[StreamMerger], Iterable[Block]]) -> None:
        for descriptor, merger in self.streams.items():
            if text := "".join(block.text(self._label) for block in take(merger)):
                write(descriptor, text)


class Printer:
    """Prints from a thread of its own, so that a blocked terminal holds up no reply."""

    def __init__(self, listeners: Listeners) -> None:
        self._listeners = listeners
        self._meshes: dict[int, _MeshOutput] = {}
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._next_round: float | None = None
        self._thread = threading.Thread(target=self._run, name="monarch-printer", daemon=True)
        self._thread.start()

    def add(self, size: int, label: str | None = None) -> int:
        """Start printing for a mesh. Returns the id to listen under. `label` stands in for the ranks."""
        mesh = _MeshOutput(size, label)
        listener_id = self._listeners.add(lambda output: self.soon(functools.partial(self._feed, mesh, output)))
        self._meshes[listener_id] = mesh
        return listener_id

    def remove(self, listener_id: int, then: Callable[[], object]) -> None:
        """Print the rest of a mesh's output."""

        def finish() -> None:
            self._listeners.takers.pop(listener_id, None)
            if mesh := self._meshes.pop(listener_id, None):
                mesh.show(StreamMerger.finish)
            then()

        self.soon(finish)

    def soon(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _feed(self, mesh: _MeshOutput, output: Output) -> None:
        for rank, descriptor, data in output.chunks:
            mesh.streams[descriptor].feed(rank, data)
        self._listeners.acknowledge(output)
        self._next_round = self._next_round or time.monotonic() + ROUND_SECONDS

    def _run(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                timeout = self._next_round and max(0, self._next_round - time.monotonic())
                if (job := self._jobs.get(timeout=timeout)) is None:
                    return
                job()
            if self._next_round and time.monotonic() >= self._next_round:
                self._round()

    def _round(self) -> None:
        meshes = list(self._meshes.values())
        for mesh in meshes:
            mesh.show(StreamMerger.take)
        waiting = any(merger.is_waiting for mesh in meshes for merger in mesh.streams.values())
        self._next_round = time.monotonic() + ROUND_SECONDS if waiting else None
