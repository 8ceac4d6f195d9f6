"""Failures that reach the root, which is the script or kernel itself.

Each goes to `monarch.actor.unhandled_fault_hook`. The default hook lets a fault go if a caller receives it as a
`SupervisionError`, so it waits a moment for that, and for as long as an unread Future holds the error.
"""

import collections
import ctypes
import signal
import sys
import threading
import time
import weakref
from typing import NoReturn

from monarch.runtime import addresses
from monarch.runtime.context import root_address
from monarch.runtime.errors import MeshFailure, SupervisionError, format_exception, group_ranks
from monarch.runtime.ipython import interactive_shell
from monarch.runtime.memory import libc
from monarch.runtime.messages import Noticed
from monarch.runtime.node import Node, Sink, local_node
from monarch.runtime.selector import name_ranks

_PATIENCE_SECONDS = 1.0
_HOOK_SECONDS_AT_EXIT = 10.0
_SPARE_SIGNAL = signal.SIGVTALRM
_HEADING = "Unhandled monarch error on the root actor"


class Claim:
    """The failures that ended one call. They count as received once its error is read."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._root: str | None = None
        self.causes: list[str] = []
        with _lock:
            _claims.add(self)

    def add(self, cause: str) -> None:
        self.causes.append(cause)
        if self._root:
            self._notice(self._root, cause)

    def receive(self, error: SupervisionError) -> NoReturn:
        self._root = root_address()
        for cause in self.causes:
            self._notice(self._root, cause)
        raise error

    def _notice(self, root: str, cause: str) -> None:
        self._node.noticed.add(cause)
        if root != self._node.address:
            self._node.send(root, Noticed(cause))


_lock = threading.RLock()
_claims: weakref.WeakSet[Claim] = weakref.WeakSet()
_for_hook: collections.deque[MeshFailure] = collections.deque()
_hook_thread: threading.Thread | None = None


def report(failure: MeshFailure) -> None:
    """Have the hook called, for one failure at a time, on a thread of its own."""
    global _hook_thread
    with _lock:
        _for_hook.append(failure)
        if _hook_thread is None:
            _hook_thread = threading.Thread(target=_call_hooks, name="monarch-faults", daemon=True)
            _hook_thread.start()


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Is called with each failure that no actor has handled. Assign a function of your own to this name.

    This one ends a script, unless a caller receives the failure. In a notebook or REPL it only shows it.
    """
    with _lock:
        _unreceived.faults[failure] = time.monotonic() + _PATIENCE_SECONDS
        local_node().keep_ticking(_unreceived)


def prepare_interrupt() -> None:
    """A shell starts its background jobs with SIGINT ignored. Another signal then ends a script in the usual way."""
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(_SPARE_SIGNAL)
    if handlers == (signal.SIG_IGN, signal.SIG_DFL) and threading.current_thread() is threading.main_thread():
        signal.signal(_SPARE_SIGNAL, signal.default_int_handler)


def settle_at_exit() -> None:
    if thread := _hook_thread:
        thread.join(_HOOK_SECONDS_AT_EXIT)
    if _unreceived.show(is_final=True) and _is_script():
        _fail_exit_status()


def _call_hooks() -> None:
    global _hook_thread
    while True:
        with _lock:
            if not _for_hook:
                _hook_thread = None
                return
            failure = _for_hook.popleft()
        hook = getattr(sys.modules.get("monarch.actor"), "unhandled_fault_hook", unhandled_fault_hook)
        try:
            hook(failure)
        except BaseException as error:  # User code, which asks for the program's end by raising.
            _show(f"{failure.report()}\nunhandled_fault_hook then raised:\n{format_exception(error)}")
            if not threading.main_thread().is_alive():
                _fail_exit_status()
            _interrupt_main_thread()


class _Unreceived(Sink):
    def __init__(self) -> None:
        self.faults: dict[MeshFailure, float] = {}

    def tick(self) -> None:
        if self.show(is_final=False) and _is_script():
            _fail_exit_status()  # The script may catch the interrupt.
            _interrupt_main_thread()

    def show(self, is_final: bool) -> bool:
        """Show the faults that no caller is going to receive. Returns whether there were any."""
        with _lock:
            if not self.faults:
                return False
            node, now = local_node(), time.monotonic()
            self.faults = {fault: due for fault, due in self.faults.items() if fault.cause not in node.noticed}
            held = set() if is_final else {cause for claim in _claims for cause in claim.causes}
            lost = [fault for fault in self.faults if fault.cause not in held]
            if not is_final and all(self.faults[fault] > now for fault in lost):
                lost = []
            for fault in lost:
                del self.faults[fault]
            if not self.faults:
                node.ticking.discard(self)
        if lost:
            _show(_describe(lost))
        return bool(lost)


_unreceived = _Unreceived()


def _describe(faults: list[MeshFailure]) -> str:
    """Ranks of a mesh that failed in the same way are shown once, under the first one's path."""
    alike = group_ranks(enumerate((fault.mesh_name, fault.report().partition("\n")[2]) for fault in faults))
    parts = []
    for first, *others in sorted(alike.values()):
        parts.append(faults[first].report())
        if ranks := [rank for at in others for rank in faults[at].crashed_ranks]:
            parts.append(f"The same happened on {name_ranks(sorted(ranks))}.")
    return "\n".join(parts)


def _show(text: str) -> None:
    print(f"{_HEADING}:\n{text}", file=sys.stderr, flush=True)


def _is_script() -> bool:
    is_interactive = interactive_shell() or hasattr(sys, "ps1") or sys.flags.inspect
    return not is_interactive and addresses.client_pid(local_node().address) is not None


def _interrupt_main_thread() -> None:
    main = threading.main_thread()
    if main.is_alive() and main.ident:
        is_deaf = _is_script() and signal.getsignal(signal.SIGINT) is signal.SIG_IGN
        has_spare = signal.getsignal(_SPARE_SIGNAL) is signal.default_int_handler
        signal.pthread_kill(
            main.ident, signal.SIGINT if not is_deaf else _SPARE_SIGNAL if has_spare else signal.SIGTERM
        )


def _fail_exit_status() -> None:
    """Python's own exit handlers cannot change the status. C's run after Python has finished in the usual way."""
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
