"""Requests of our own on a kernel's control channel. This is all of the panel's use of ipykernel's internals.

An entry in `control_handlers` would not do. ipykernel reports "busy" and "idle" around each, so that Jupyter would
take a running cell for finished, and it handles one at a time, so that a slow one would hold up a shutdown.
"""

import threading
import traceback
from collections.abc import Callable
from typing import Any

from monarch_kernel.errors import MonarchError

REQUEST, REPLY = "monarch_request", "monarch_reply"


def serve(kernel: Any, answer: Callable[[str, dict[str, Any]], object]) -> None:
    """`answer` is called with each request's action and parameters, on a thread of that request's own."""
    process_others = kernel.process_control

    async def process(frames: list[Any]) -> None:
        try:
            senders, parts = kernel.session.feed_identities(frames, copy=False)
            is_ours = kernel.session.unpack(parts[1].bytes)["msg_type"] == REQUEST
            request = kernel.session.deserialize(parts, copy=False) if is_ours else None  # Checks the signature.
        except ValueError, TypeError, LookupError:
            request = None  # ipykernel says what is wrong with it.
        if request is None:
            await process_others(frames)
        else:
            threading.Thread(target=reply, args=(senders, request), name="monarch-panel", daemon=True).start()

    def reply(senders: list[bytes], request: dict[str, Any]) -> None:
        try:
            asked = request["content"]
            content = {"status": "ok", "answer": answer(asked["action"], asked["parameters"])}
        except Exception as error:  # The panel is waiting, and shows whatever went wrong.
            words = str(error) if isinstance(error, MonarchError) else traceback.format_exc()
            content = {"status": "error", "ename": type(error).__name__, "evalue": words, "traceback": []}
        stream = kernel.control_stream
        stream.io_loop.add_callback(kernel.session.send, stream, REPLY, content, request, senders)

    kernel.process_control = process
