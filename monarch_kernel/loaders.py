"""Ending the DataLoaders of a cell that was stopped. `tests/libraries/test_workers.py` pins the private setting."""

import contextlib
from collections.abc import Iterator

from torch.utils.data import _utils

_WORKER_SECONDS = 0.2


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """Stop does not reach workers, and torch waits 5 s for each one that hangs before it ends it."""
    usual, _utils.MP_STATUS_CHECK_INTERVAL = _utils.MP_STATUS_CHECK_INTERVAL, _WORKER_SECONDS
    try:
        yield
    finally:
        _utils.MP_STATUS_CHECK_INTERVAL = usual
