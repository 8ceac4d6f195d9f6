"""What is active in each thread of the client."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monarch.tensor.compiling import Recording
    from monarch.tensor.mesh import DeviceMesh
    from monarch.tensor.streams import Stream


class State(threading.local):
    mesh: DeviceMesh | None = None
    stream: Stream | None = None
    """None for the default stream."""
    recording: Recording | None = None
    coalescing = 0
    misuse = ""
    """The message of the latest one."""


active = State()
