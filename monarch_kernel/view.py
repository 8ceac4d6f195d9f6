"""Showing the output of some work as it comes, on the thread that waits for the work."""

import enum
import queue
import time

from monarch.debugger.console import Console
from monarch.logs.terminal import kernel_shell, write
from monarch.runtime.port import Port, open_port
from monarch.runtime.serialize import Payload
from monarch_kernel.gallery import Gallery
from monarch_kernel.protocol import ANONYMOUS, Bars, Display, Event, Progress, Redraw, Text
from monarch_kernel.screen import LiveArea

Signal = enum.Enum("Signal", ["STOP", "DONE", "BREAKPOINT"])


class View:
    """The events of the work and the signals that come between them are in one queue."""

    def __init__(self, gallery: Gallery) -> None:
        self.inbox: queue.SimpleQueue[Payload | Signal] = queue.SimpleQueue()
        self.port: Port[Event] = open_port(self.inbox.put)
        self.console: Console | None = None
        self._gallery = gallery
        self._live = LiveArea()
        self._keys: set[str] = set()

    def show_until_signal(self, deadline: float | None) -> Signal:
        while isinstance(item := self.inbox.get(timeout=deadline and max(0, deadline - time.monotonic())), Payload):
            self._show(item.load())
        return item

    def show_arrived(self) -> None:
        items = [self.inbox.get() for _ in range(self.inbox.qsize())]
        for item in items:
            if isinstance(item, Payload):
                self._show(item.load())
        for item in dict.fromkeys(item for item in items if not isinstance(item, Payload)):
            self.inbox.put(item)
        self._live.clear()

    def close(self) -> None:
        self.port.close()
        self.show_arrived()
        self._gallery.forget({key for key in self._keys if key.startswith(ANONYMOUS)})

    def _show(self, event: Event) -> None:
        match event:
            case Text():
                write(*event)
            case Display():
                if not event.is_update:
                    self._keys.add(event.key)
                self._gallery.show(event)
            case Bars():
                self._live.show_bars(event.rows)
            case Progress():
                self._live.show_progress(event)
            case Redraw() if shell := kernel_shell():
                shell.display_pub.clear_output(wait=bool(event.events) or event.is_followed)
                self._gallery.forget(self._keys)
                self._keys, self._live = set(), LiveArea()
                for each in event.events:
                    self._show(each)
