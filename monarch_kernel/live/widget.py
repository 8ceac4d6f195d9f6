"""The widget that `%monarch logs` displays."""

import contextvars
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from monarch.logs import format
from monarch.logs.catalog import Log
from monarch.logs.merge import Block
from monarch.logs.reader import LogReader
from monarch_kernel.errors import MonarchError
from monarch_kernel.live.ranks import describe_ranks
from monarch_kernel.live.tail import TICK_SECONDS, Filter, Tail
from monarch_kernel.live.timeline import Timeline
from monarch_kernel.mesh import Mesh

_BUNDLE = Path(__file__).with_name("bundle")
_STATUS_SECONDS = 0.7
_PLAIN_BYTES = 200_000
_PLAIN_LINES = 20
_PLAIN_WIDTH = 500

# A browser misses what comes before it has loaded the widget's code, and cannot say so while a cell is running.
_REPEATS_AFTER_SECONDS = (0.5, 1.5, 4.0, 10.0)


class LogWidget(anywidget.AnyWidget):
    """It sends from when it is displayed until the last of its views has closed, and again when one opens."""

    _esm = (_BUNDLE / "widget.js").read_text(encoding="utf-8")
    _css = (_BUNDLE / "widget.css").read_text(encoding="utf-8")

    title = traitlets.Unicode().tag(sync=True)
    sizes = traitlets.Any().tag(sync=True)
    filter = traitlets.Any().tag(sync=True)
    ranks = traitlets.Any(()).tag(sync=True)
    has_ended = traitlets.Bool().tag(sync=True)

    def __init__(self, log: Log, mesh: Mesh | None, chosen: Filter) -> None:
        name, folder, sizes = log.name, log.folder, log.sizes
        if not (mesh or folder.exists()):
            raise MonarchError(f"The mesh {name} has ended, and left no log.")
        if chosen.ranks is not None and len(chosen.ranks) == math.prod(sizes.values()):
            chosen = chosen._replace(ranks=None)
        super().__init__(title=name, sizes=list(sizes.items()), filter=chosen.to_json(), has_ended=mesh is None)
        self._folder, self._mesh, self._first_filter = folder, mesh, chosen
        self._views: set[str] = set()
        self._tail: Tail | None = Tail(folder, chosen)
        self._stopped = threading.Event()
        self.on_msg(self._on_message)
        self._start([time.monotonic() + seconds for seconds in _REPEATS_AFTER_SECONDS])

    def __repr__(self) -> str:
        """For where widgets cannot be shown, as in a saved notebook."""
        reader, timeline = LogReader(self._folder), Timeline()
        reader.skip_to_last(_PLAIN_BYTES)
        passages = timeline.add(self._first_filter.select(reader.read())) + timeline.open
        lines = [
            Block(passage.ranks if passage.stream != format.NOTICE else (), [line[:_PLAIN_WIDTH]]).text()
            for passage in passages[-_PLAIN_LINES:]
            for line in passage.text.split("\n")[-_PLAIN_LINES:]
        ]
        heading = f"The end of the log of {self.title}. `%monarch logs --text` shows all of it.\n"
        return "".join([heading, *lines[-_PLAIN_LINES:]]).rstrip("\n")

    def close(self) -> None:
        if hasattr(self, "_stopped"):  # ipywidgets also closes a widget that could not be made.
            self._stopped.set()
        super().close()

    def _on_message(self, _: object, message: dict[str, Any], __: object) -> None:
        if message["type"] == "open":
            self._views.add(message["view"])
            self._tail = Tail(self._folder, Filter.from_json(message["filter"]))
            if self._stopped.is_set():
                self._stopped = threading.Event()
                self._start([])
        else:
            self._views.discard(message["view"])
            if not self._views:
                self._stopped.set()
                self._tail = None

    def _start(self, repeats: list[float]) -> None:
        stopped = self._stopped
        _in_background(lambda: self._send_lines(stopped, repeats))
        _in_background(lambda: self._send_ranks(stopped))

    def _send_lines(self, stopped: threading.Event, repeats: list[float]) -> None:
        while not stopped.wait(TICK_SECONDS) and (tail := self._tail):
            if batch := tail.next_batch():
                self.send(batch)
            if repeats and not self._views and time.monotonic() > repeats[0]:
                del repeats[0]
                self._tail = Tail(self._folder, self._first_filter)

    def _send_ranks(self, stopped: threading.Event) -> None:
        while self._mesh and not self._mesh.has_ended:
            try:
                self.ranks = describe_ranks(self._mesh)
            except MonarchError:  # It has just ended.
                break
            if stopped.wait(_STATUS_SECONDS):
                return
        self._mesh, self.ranks, self.has_ended = None, (), True


def _in_background(work: Callable[[], None]) -> None:
    """In the present context, so that what it sends is never taken for part of a later cell."""
    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="monarch-widget", daemon=True).start()
