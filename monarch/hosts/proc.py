"""The life of a proc, from just after its fork."""

import ctypes
import faulthandler
import gc
import importlib
import io
import os
import signal
import sys
import threading
from typing import NoReturn

from monarch.hosts import children, finalize, protocol, setup
from monarch.logs import tagging
from monarch.runtime import node as nodes
from monarch.runtime.dispatch import Dispatcher
from monarch.runtime.memory import libc
from monarch.runtime.messages import SetLogLevel, Shutdown

DEBUGGER_HOOK = "monarch.debugger.hook"
"""By name, as the debugger is built on this package."""

_LINE_BUFFERED = 1


def prepare_streams() -> None:
    """Send output on a line at a time, from Python and from C. The stream objects stay: loggers hold them."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False)
    if sys.platform == "linux":
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))


def main(address: str) -> NoReturn:
    prepare_streams()
    tagging.install()
    children.install()
    _reseed()
    gc.enable()
    importlib.import_module(DEBUGGER_HOOK).install()
    faulthandler.enable(2, all_threads=False)
    # Not SIG_IGN, which the proc's children would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    node = nodes.Node(address, tick_seconds=2.0)
    dispatcher = Dispatcher(node)
    if os.environ.pop(setup.AWAITS_SETUP, None):
        dispatcher.await_setup("", 1)
    else:
        protocol.finish_starting(address)
    stopping = threading.Lock()

    def stop(grace: float, reason: str) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)  # Ends a running cell.
        dispatcher.stop(None, reason, for_queues=grace / 2, for_cleanup=grace * 0.4)
        if not dispatcher.free_main_thread():
            finalize.exit_proc()

    def on_shutdown(shutdown: Shutdown) -> None:
        if stopping.acquire(blocking=False):
            threading.Thread(target=stop, args=shutdown, name="monarch-stop", daemon=True).start()

    node.handlers[Shutdown] = on_shutdown
    node.handlers[SetLogLevel] = lambda request: tagging.set_level(request.level)
    nodes.install(node)
    dispatcher.lend_main_thread()
    finalize.exit_proc()


def _reseed() -> None:
    """Forks share their generators' states. Only the standard `random` reseeds itself."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(os.urandom(8)) >> 1)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(list(os.urandom(16)))
