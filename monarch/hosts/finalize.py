"""Ending a proc as Python ends a program, without tearing down every module.

With torch loaded, that teardown takes a third of a second in each proc. This does what programs can observe:
it joins threads, runs `atexit`, drops the globals of `__main__` and closes files. It also works from another
thread, when the main one is stuck. CPython's private hooks are used nowhere else.
"""

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
import threading
import weakref
from typing import NoReturn

from monarch.logs.tagging import flush_streams
from monarch.runtime.node import close_local_node

_THREAD_SECONDS = 0.75

_exiting = threading.Lock()


def disown_finalizers() -> None:
    """In a fork server: its objects are not for each proc to clear away. Those of torch would take 30 ms in each."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def forget_lookups() -> None:
    """In a fork server: evicting a name from CPython's method cache writes to it, and so would unshare its page."""
    sys._clear_internal_caches()


def exit_proc() -> NoReturn:
    _exiting.acquire()
    try:
        joiner = threading.Thread(target=_join_threads, daemon=True)
        joiner.start()
        joiner.join(_THREAD_SECONDS)
        _skip_unread_report()
        atexit._run_exitfuncs()
        if threading.current_thread() is threading.main_thread():
            vars(sys.modules["__main__"]).clear()
            gc.collect()
        _close_files()
        flush_streams()
        close_local_node()
    finally:
        os._exit(0)


def _join_threads() -> None:
    for tell_pool_to_end in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        tell_pool_to_end()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread():
            thread.join()


def _skip_unread_report() -> None:
    """torch imports a library to lay out its compile times, which takes 50 ms, even if they are not logged."""
    report = getattr(sys.modules.get("torch._dynamo.utils"), "dump_compile_times", None)
    if report and not logging.getLogger(report.__module__).isEnabledFor(logging.INFO):
        atexit.unregister(report)


def _close_files() -> None:
    # The fork server's objects are frozen, so this lists little more than what the proc has made.
    kinds = (io.TextIOWrapper, io.BufferedIOBase)
    files = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    # Outer layers first: text, then the likes of gzip, then the buffers below them.
    files.sort(key=lambda file: (type(file) is not io.TextIOWrapper, type(file).__module__ == "_io"))
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            if file.writable() and file.fileno() > 2:
                file.close()
