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
from types import FrameType

import torch.optim

from monarch import collectives
from monarch.collectives.group import Activity
from monarch.collectives.work import Waits
from monarch_kernel.shell import INTERRUPTIBLE

_COMMUNICATING_SECONDS = 2.0
_NEXT_COLLECTIVE_SECONDS = 0.5
_DELICATE_SECONDS = 1.5
_SAME_STOP_SECONDS = 0.2
_RETRY_SECONDS = 0.005

_DELICATE = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (torch.optim, collectives))


class Interrupter:
    def __init__(self, activity: Activity) -> None:
        self.running: int | None = None
        self._activity = activity
        self._cancelled: int | None = None
        self._began_at = self._raised_at = self._careful_until = 0.0
        self._is_owed = False
        self._requesting = threading.Lock()

    def begin(self, run: int) -> None:
        signal.signal(signal.SIGINT, self._on_signal)  # An earlier cell may have replaced it.
        self._activity.stop_at_next = False
        self._began_at, self._raised_at = time.monotonic(), 0.0
        self.running = run
        self._is_owed = self._cancelled == run

    def end(self) -> None:
        self.running = None
        self._activity.stop_at_next = False

    def before_statement(self) -> None:
        """Catches a Stop that overtook its cell."""
        if self._is_owed:
            self._raise()

    def request(self, run: int) -> None:
        """Called on another thread. Returns when the interrupt has been raised, or cannot be for now."""
        self._cancelled = run
        if self.running == run and self._requesting.acquire(blocking=False):
            try:
                if not self._stop_at_next_collective(run):
                    self._signal(run)
            finally:
                self._requesting.release()

    def _stop_at_next_collective(self, run: int) -> bool:
        activity, now = self._activity, time.monotonic()
        if activity.last_issued < max(self._began_at, now - _COMMUNICATING_SECONDS):
            return False
        activity.stop_at_next = True
        while activity.stop_at_next and self.running == run and time.monotonic() < now + _NEXT_COLLECTIVE_SECONDS:
            time.sleep(_RETRY_SECONDS)
        missed, activity.stop_at_next = activity.stop_at_next, False
        return not missed

    def _signal(self, run: int) -> None:
        asked_at = time.monotonic()
        self._careful_until = asked_at + _DELICATE_SECONDS
        while self.running == run and self._raised_at < asked_at:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            # Native code runs the handler when it returns. A handler of the user's wants one signal only.
            if time.monotonic() > self._careful_until or signal.getsignal(signal.SIGINT) != self._on_signal:
                return
            time.sleep(_RETRY_SECONDS)

    @torch.compiler.disable
    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if frame is None or self.running is None or now < self._raised_at + _SAME_STOP_SECONDS:
            return
        codes = [each.f_code for each, _ in traceback.walk_stack(frame)]
        is_delicate = codes[0] is not Waits.sleep.__code__ and any(
            code.co_filename.startswith(_DELICATE) for code in codes
        )
        if not INTERRUPTIBLE.isdisjoint(codes) and not (is_delicate and now < self._careful_until):
            self._raise()

    def _raise(self) -> None:
        self._is_owed = False
        self._raised_at = time.monotonic()
        raise KeyboardInterrupt
