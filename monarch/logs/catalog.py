"""The user's logs on this machine, by name."""

import contextlib
import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import platformdirs

from monarch.logs import format
from monarch.runtime.addresses import token
from monarch.runtime.messages import NewLog


class Log(NamedTuple):
    folder: Path
    name: str
    sizes: dict[str, int]
    started: float
    version: int


def root() -> Path:
    return Path(platformdirs.user_state_dir("monarch"), "logs").absolute()


def new_log(name: str, sizes: Mapping[str, int]) -> NewLog:
    """A log for an agent to create. Its folder's name tells it from others of the same name."""
    stem = re.sub(r"[^\w.-]+", "-", name).encode()[:120].decode(errors="ignore")
    description = {"version": format.VERSION, "name": name, "sizes": dict(sizes), "started": time.time()}
    return NewLog(str(root() / f"{stem}-{token()}"), json.dumps(description))


def describe(folder: Path, description: str) -> Log:
    fields = json.loads(description)
    return Log(folder, fields["name"], fields["sizes"], fields["started"], fields["version"])


def stored() -> list[Log]:
    """The newest first."""
    logs = []
    for path in root().glob(f"*/{format.DESCRIPTION}"):
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):  # It is ending, starting or damaged.
            logs.append(describe(path.parent, path.read_text()))
    return sorted(logs, key=lambda log: -log.started)
