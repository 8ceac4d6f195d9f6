"""Showing procs' output on this process's own stdout and stderr."""

import contextlib
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from monarch.logs import bars, terminal
from monarch.logs.format import STDERR, STDOUT, Chunk
from monarch.logs.listen import Listeners
from monarch.logs.merge import ROUND_SECONDS, Block, StreamMerger
from monarch.logs.terminal import write
from monarch.logs.trim import Allowance, Shown, Trimmer, where_in_log
from monarch.runtime.messages import Output
lazy from monarch.logs.similar import Summary


def join(shown: Iterable[Shown]) -> list[tuple[int, str]]:
    """One text for each run of blocks on the same descriptor."""
    runs = itertools.groupby(shown, lambda each: each[0])
    return [(descriptor, "".join([block.text() for _, block in run])) for descriptor, run in runs]


class MeshOutput:
    """Used only on the printer's thread."""

    def __init__(self, size: int, log_name: str, allowance: Allowance | None) -> None:
        self._mergers = {descriptor: StreamMerger(range(size)) for descriptor in (STDOUT, STDERR)}
        self._log_problem = ""
        command = f"%monarch logs {log_name} --text"
        self._trimmer = allowance and Trimmer(allowance, lambda: where_in_log(command, self._log_problem))
        self._unfinished: dict[int, list[str]] = {}
        self._muted: set[int] = set()
        self._summarized: set[int] = set()
        self._summaries: dict[int, Any] = {}
        self._window = self._window_ends = 0.0

    @property
    def is_waiting(self) -> bool:
        is_trimming = bool(self._trimmer and self._trimmer.left_out)
        has_summary = any(summary.groups for summary in self._summaries.values())
        return is_trimming or has_summary or any(merger.is_waiting for merger in self._mergers.values())

    def configure(self, ranks: Collection[int], is_streamed: bool, window: float | None) -> None:
        self.show(is_last=True)
        self._muted.difference_update(ranks)
        self._summarized.difference_update(ranks)
        if not is_streamed:
            self._muted.update(ranks)
        elif window:
            self._summarized.update(ranks)
            self._summaries = {descriptor: Summary() for descriptor in self._mergers}
            self._window, self._window_ends = window, time.monotonic() + window

    def feed(self, output: Output) -> None:
        self._log_problem = output.log_problem
        self._unfinished.update({rank: [row for _, row in rows] for rank, rows in output.unfinished.items()})
        for chunk in map(Chunk._make, output.chunks):
            if chunk.rank in self._muted or chunk.stream not in self._mergers:
                continue
            if chunk.rank not in self._summarized:
                self._mergers[chunk.stream].feed(chunk.rank, bars.lines_of(chunk))
                continue
            for line in chunk.lines():
                self._summaries[chunk.stream].add(chunk.rank, line)

    def show(self, is_last: bool = False) -> None:
        shown = [
            (descriptor, block)
            for descriptor, merger in self._mergers.items()
            for block in (merger.finish() if is_last else merger.take())
        ]
        is_due = any(summary.is_full for summary in self._summaries.values()) or time.monotonic() > self._window_ends
        for descriptor, summary in self._summaries.items() if is_last or is_due else ():
            if lines := summary.take():
                shown.append((descriptor, Block((), lines)))
                self._window_ends = time.monotonic() + self._window
        if self._trimmer:
            shown = [part for each in shown for part in self._trimmer.admit(*each)] + self._trimmer.resume(is_last)
        for descriptor, text in join(shown):
            write(descriptor, text)

    def bars(self) -> list[str]:
        return bars.compact_view({rank: rows for rank, rows in self._unfinished.items() if rank not in self._muted})


class Printer:
    """Prints from a thread of its own, so that a blocked terminal holds up no reply."""

    def __init__(self, listeners: Listeners) -> None:
        self._listeners = listeners
        self._meshes: dict[int, MeshOutput] = {}
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._next_round: float | None = None
        self._allowance = Allowance() if terminal.kernel_shell() else None
        self._has_bars = False
        self._thread = threading.Thread(target=self._run, name="monarch-printer", daemon=True)
        self._thread.start()

    def add(self, size: int, log_name: str) -> int:
        """Start printing for a mesh. Returns the id to listen under."""
        mesh = MeshOutput(size, log_name, self._allowance)
        listener_id = self._listeners.add(lambda output: self.soon(functools.partial(self._feed, mesh, output)))
        self._meshes[listener_id] = mesh
        return listener_id

    def configure(self, listener_id: int, ranks: Collection[int], is_streamed: bool, window: float | None) -> None:
        if mesh := self._meshes.get(listener_id):
            self.soon(functools.partial(mesh.configure, ranks, is_streamed, window))

    def remove(self, listener_id: int, then: Callable[[], object]) -> None:
        """Print the rest of a mesh's output."""

        def finish() -> None:
            self._listeners.takers.pop(listener_id, None)
            if mesh := self._meshes.pop(listener_id, None):
                mesh.show(is_last=True)
                self._draw_bars()
            then()

        self.soon(finish)

    def flush(self) -> None:
        """Wait until all that has arrived has been printed."""
        printed = threading.Event()
        for mesh in list(self._meshes.values()):
            self.soon(functools.partial(mesh.show, is_last=True))
        self.soon(printed.set)
        printed.wait()

    def soon(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _feed(self, mesh: MeshOutput, output: Output) -> None:
        mesh.feed(output)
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
            mesh.show()
        self._draw_bars()
        self._next_round = time.monotonic() + ROUND_SECONDS if any(mesh.is_waiting for mesh in meshes) else None

    def _draw_bars(self) -> None:
        rows = [row for mesh in list(self._meshes.values()) for row in mesh.bars()]
        if rows or self._has_bars:
            self._has_bars = bool(rows)
            terminal.draw_status(rows)
