"""Logging on the ranks of the active mesh, in order with the operations around it."""

import logging
from typing import Any

from monarch.tensor.api import remote

logger = logging.getLogger(__name__)


def _log(msg: object, *args: object, level: int = logging.WARNING, **kwargs: Any) -> None:
    """Log a message on each rank. Distributed tensors among the arguments show that rank's values."""
    logger.log(level, msg, *args, **kwargs)


def _set_level(level: int | str) -> None:
    """Choose the least level that `log_remote` shows."""
    logger.setLevel(level)


log_remote = remote(_log, propagate="inspect")
set_logging_level_remote = remote(_set_level, propagate="inspect")
