"""A rank's `display` and `clear_output`. They go through its pipes, and so stay in order with what it prints."""

import base64
import hashlib
import json
import logging
import os
import re
import sys
import threading
from collections import Counter
from types import ModuleType
from typing import Any

from IPython.core.displaypub import DisplayPublisher

from monarch.logs import tagging
from monarch.logs.format import DISPLAY, STDERR, STDOUT, TRACE
from monarch.runtime.imports import when_imported
from monarch_kernel.protocol import ANONYMOUS, Bundle

LARGEST_BYTES = 64_000_000

_RANDOM_ID = re.compile(r"[0-9a-f]{32}")
_WIDGET = "application/vnd.jupyter.widget-view+json"


def portable(data: dict[str, Any], metadata: dict[str, Any] | None) -> Bundle:
    """With a plain-text form, and without a widget's view, which could not reach its model on the rank."""
    data = {kind: value for kind, value in data.items() if kind != _WIDGET}
    return {"text/plain": f"<{', '.join(data) or 'widget'}>", **data}, metadata or {}


def prepare_libraries() -> None:
    """Have figures shown inline, and progress bars drawn as text, which needs no widget."""
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    when_imported("tqdm.notebook", _use_text_bars)


def _use_text_bars(notebook: ModuleType) -> None:
    vars(notebook).update(dict.fromkeys(["tqdm", "tqdm_notebook"], sys.modules["tqdm.std"].tqdm))


class Publisher(DisplayPublisher):
    """Each output gets a key that is the same on all ranks that show the same thing."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._lock = threading.RLock()
        self._ids: dict[str, str] = {}
        self._run = 0
        self._counts: Counter[str] = Counter()

    def begin(self, run: int) -> None:
        self._run, self._counts = run, Counter()

    def publish(  # type: ignore[override]
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        *,
        transient: dict[str, Any] | None = None,
        update: bool = False,
        **_: Any,
    ) -> None:
        bundle = portable(data, metadata)
        body = json.dumps(bundle, default=_to_json)
        if len(body) > LARGEST_BYTES:
            raise ValueError(
                f"A display may take {LARGEST_BYTES // 10**6} MB, not {len(body) // 10**6}. Save it to a file."
            )
        with self._lock:
            if (display_id := (transient or {}).get("display_id")) is None:
                digest = hashlib.sha256(body.encode()).hexdigest()[:16]
                key, showing = ANONYMOUS + self._next(digest), ""
            else:
                key = self._key_for(str(display_id))
                showing = None if update else self._next(key)  # type: ignore[assignment]
            _send(f"[{json.dumps(key)}, {json.dumps(showing)}, {body}]", STDOUT)
        if not update:
            tagging.send(TRACE, logging.INFO, f"{bundle[0]['text/plain']}\n")

    def clear_output(self, wait: bool = False) -> None:
        with self._lock:
            for descriptor in (STDOUT, STDERR):
                _send(json.dumps(bool(wait)), descriptor)

    def _next(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{self._run}.{kind}.{self._counts[kind]}"

    def _key_for(self, display_id: str) -> str:
        if display_id not in self._ids and _RANDOM_ID.fullmatch(display_id):
            self._ids[display_id] = self._next("handle")
        return self._ids.get(display_id, display_id)


def _send(message: str, descriptor: int) -> None:
    tagging.flush_streams()
    tagging.send(DISPLAY, 0, f"\r{message}\n", descriptor)


def _to_json(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
