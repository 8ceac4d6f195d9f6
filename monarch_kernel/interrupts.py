"""Stop, on a rank.

Where a KeyboardInterrupt lands decides what it costs. Within `optimizer.step()` it would leave half an update,
and just before it, ranks that stepped and ranks that did not. So ranks that are communicating get a moment to
reach their next collective, where all of them have taken the same steps. Otherwise a signal interrupts them,
but waits for an optimizer or our own bookkeeping to finish.
"""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

import torch.optim

from monarch import collectives
from monarch.collectives.activity import Activity
from monarch.collectives.work import Waits
from monarch_kernel.shell import INTERRUPTIBLE

_COMMUNICATING_SECONDS = 2.0
_NEXT_COLLECTIVE_SECONDS = 0.5
_DELICATE_SECONDS = 1.5
_SAME_STOP_SECONDS = 0.2
_RETRY_SECONDS = 0.005
_PAUSE_SIGNAL = signal.SIGURG

_DELICATE = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (torch.optim, collectives))


class Interrupter:
    def __init__(self, activity: Activity) -> None:
        self.running: int | None = None
        self._activity = activity
        self._cancelled: int | None = None
        self._began_at = self._raised_at = self._careful_until = 0.0
        self._is_owed = False
        self._requesting = threading.Lock()
        self._pause: Callable[[FrameType], None] | None = None
        signal.signal(_PAUSE_SIGNAL, self._on_pause_signal)

    def begin(self, run: int) -> None:
        signal.signal(signal.SIGINT, self._on_signal)  # An earlier cell may have replaced it.
        self._activity.stop_at_next = False
        self._began_at, self._raised_at = time.monotonic(), 0.0
        self.running = run
        self._is_owed = self._cancelled == run

    def end(self) -> None:
        self.running = None
        self._activity.stop_at_next = False

    def before_code(self) -> None:
        """Catches a Stop that overtook its cell."""
        if self._is_owed:
            self.raise_now()

    def request(self, run: int) -> None:
        """Called on another thread. Returns when the interrupt has been raised, or cannot be for now."""
        self._cancelled = run
        if self.running == run and self._requesting.acquire(blocking=False):
            try:
                # The debugger may have raised it a moment ago.
                since = time.monotonic() - _SAME_STOP_SECONDS
                if not self._stop_at_next_collective(run):
                    self._signal(run, since)
            finally:
                self._requesting.release()

    def leave_signal(self, run: int | None) -> None:
        """Called on another thread. A cell that is in native code is interrupted as that returns."""
        if run is not None and self.running == run:
            self._careful_until = time.monotonic() + _DELICATE_SECONDS
            _signal_main_thread(signal.SIGINT)

    def pause(self, run: int, stop: Callable[[FrameType], None]) -> None:
        """Called on another thread: have the cell's thread call `stop`, if it can within a moment."""
        deadline, self._pause = time.monotonic() + _DELICATE_SECONDS, stop
        while self._pause is stop and self.running == run and time.monotonic() < deadline:
            _signal_main_thread(_PAUSE_SIGNAL)
            time.sleep(_RETRY_SECONDS)
        self._pause = None

    def _stop_at_next_collective(self, run: int) -> bool:
        activity, now = self._activity, time.monotonic()
        if activity.last_issued < max(self._began_at, now - _COMMUNICATING_SECONDS):
            return False
        activity.stop_at_next = True
        while activity.stop_at_next and self.running == run and time.monotonic() < now + _NEXT_COLLECTIVE_SECONDS:
            time.sleep(_RETRY_SECONDS)
        missed, activity.stop_at_next = activity.stop_at_next, False
        return not missed

    def _signal(self, run: int, since: float) -> None:
        self._careful_until = time.monotonic() + _DELICATE_SECONDS
        while self.running == run and self._raised_at < since:
            _signal_main_thread(signal.SIGINT)
            # Native code runs the handler when it returns. A handler of the user's wants one signal only.
            if time.monotonic() > self._careful_until or signal.getsignal(signal.SIGINT) != self._on_signal:
                return
            time.sleep(_RETRY_SECONDS)

    @torch.compiler.disable
    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if frame is None or self.running is None or now < self._raised_at + _SAME_STOP_SECONDS:
            return
        if _is_safe_point(frame, is_careful=now < self._careful_until):
            self.raise_now()

    @torch.compiler.disable
    def _on_pause_signal(self, _: int, frame: FrameType | None) -> None:
        if self._pause and frame and _is_safe_point(frame, is_careful=True):
            stop, self._pause = self._pause, None
            stop(frame)

    def raise_now(self) -> NoReturn:
        self._is_owed = False
        self._raised_at = time.monotonic()
        raise KeyboardInterrupt


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def _is_safe_point(frame: FrameType, is_careful: bool) -> bool:
    codes = [each.f_code for each, _ in traceback.walk_stack(frame)]
    innermost = next((each for each in codes if each.co_filename.startswith(_DELICATE)), None)
    is_delicate = innermost not in (None, Waits.sleep.__code__)
    return not INTERRUPTIBLE.isdisjoint(codes) and not (is_delicate and is_careful)
