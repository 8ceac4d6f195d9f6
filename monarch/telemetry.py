"""Sending `logging` records to a mesh's log without showing them."""

import logging

from monarch.logs import tagging

__all__ = ["TracingForwarder"]


class TracingForwarder(logging.Handler):
    """Stores each record's message, file, line, level and actor. `monarch logs NAME` reads them.

    Only procs have a log: in the script or kernel itself, it does nothing.
    """

    def emit(self, record: logging.LogRecord) -> None:
        try:
            tagging.trace(record, self.format(record))
        except Exception:  # A record's arguments are user code. `logging` reports it.
            self.handleError(record)
