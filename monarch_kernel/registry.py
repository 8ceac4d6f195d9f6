"""The user's live meshes on this machine, by name.

Each has a JSON file in the runtime folder. Every version of the package must be able to read it, so that it
can at least list and stop the mesh: add fields, but never change or remove one.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monarch.runtime.addresses import runtime_root
from monarch.runtime.liveness import ProcessId
from monarch.runtime.messages import VERSION
from monarch_kernel.errors import MonarchError

_LONGEST_NAME = 60
_STOP_SECONDS = 10
_SPARE_BYTES = 2048


@dataclasses.dataclass
class Record:
    name: str
    token: str
    sizes: dict[str, int]
    notebook: str | None
    is_named: bool
    """Whether the user chose the name."""
    owner: ProcessId
    """The process that started the mesh."""
    client: ProcessId | None = None
    """The process that is attached to it."""
    is_kept: bool = False
    version: str = VERSION
    address: str = ""
    actor_id: str = ""
    agent: ProcessId | None = None
    coordinator: ProcessId | None = None
    ranks: list[ProcessId] = dataclasses.field(default_factory=list)
    """Those on this machine."""
    target: str = ""

    def is_live(self) -> bool:
        has_lease = self.is_kept or self.owner.is_alive()
        return has_lease and all(each is None or each.is_alive() for each in (self.coordinator, self.agent))

    @property
    def is_attached(self) -> bool:
        return self.client is not None and self.client.is_alive()


def require_same_version(name: str, version: str) -> None:
    if version != VERSION:
        raise MonarchError(
            f"{name} was started by version {version}, and this is {VERSION}. "
            f"Use that version with it, or end it: for a mesh, with `monarch stop {name}`."
        )


def checked_name(name: str) -> str:
    if not re.fullmatch(rf"\w[\w.-]{{0,{_LONGEST_NAME - 1}}}", name):
        raise MonarchError(f"{name!r} cannot name a mesh. Use up to {_LONGEST_NAME} letters, digits, `_`, `-` and `.`.")
    return name


def name_from(text: str) -> str:
    """A usable name, with room for a number after it."""
    return re.sub(r"[^\w.]+", "-", text).strip("-.")[: _LONGEST_NAME - 10] or "main"


def live() -> list[Record]:
    with _locked() as folder:
        return _prune(folder)


def find(name: str) -> Record:
    records = live()
    for record in records:
        if record.name.casefold() == name.casefold():
            return record
    known = f"Yours are: {', '.join(record.name for record in records)}." if records else "You have none."
    raise MonarchError(f"There is no mesh named {name!r}. {known}")


def claim(record: Record) -> bool:
    """Take a name, unless a live mesh has it."""
    with _locked() as folder:
        if any(other.name.casefold() == record.name.casefold() for other in _prune(folder)):
            return False
        _write(folder, record)
        return True


def update(name: str, token: str, **changes: Any) -> None:
    with _locked() as folder:
        for record in _prune(folder):
            if (record.name, record.token) == (name, token):
                _write(folder, dataclasses.replace(record, **changes))


def remove(name: str, token: str) -> None:
    with _locked() as folder:
        for record in _prune(folder):
            if (record.name, record.token) == (name, token):
                _path(folder, record).unlink()


def terminate(record: Record) -> None:
    """Stop a mesh without talking to it, which works whatever its version. Its agent ends the ranks."""
    if record.coordinator is None:
        raise MonarchError(f"The mesh {record.name} is still starting, in process {record.owner.pid}. Try again.")
    deadline = time.monotonic() + _STOP_SECONDS
    if record.coordinator.is_alive():
        os.kill(record.coordinator.pid, signal.SIGKILL)
    while any(process.is_alive() for process in (record.coordinator, *record.ranks)):
        if time.monotonic() > deadline:
            raise MonarchError(f"Processes of the mesh {record.name} are still ending. Check with `monarch ps`.")
        time.sleep(0.02)


@contextlib.contextmanager
def _locked() -> Iterator[Path]:
    folder = runtime_root() / "meshes"
    folder.mkdir(mode=0o700, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield folder
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.


def _prune(folder: Path) -> list[Record]:
    records = []
    for path in sorted(folder.glob("*.json")):
        record = _read(path)
        if record.is_live():
            records.append(record)
        else:
            path.unlink()
    return records


def _path(folder: Path, record: Record) -> Path:
    return folder / f"{record.token}.json"


def _read(path: Path) -> Record:
    stored = json.loads(path.read_text())
    fields = {field.name: stored[field.name] for field in dataclasses.fields(Record) if field.name in stored}
    for name in ("owner", "client", "agent", "coordinator"):
        fields[name] = fields.get(name) and ProcessId(*fields[name])
    return Record(**{**fields, "ranks": [ProcessId(*process) for process in fields["ranks"]]})


def _write(folder: Path, record: Record) -> None:
    """A record has room to spare, so that it can be changed in place on a disk that has filled up since."""
    path, draft, data = _path(folder, record), folder / "draft", json.dumps(vars(record)).encode()
    try:
        if path.exists() and len(data) <= (room := path.stat().st_size):
            with open(path, "r+b", buffering=0) as file:
                file.write(data.ljust(room))
        else:
            draft.write_bytes(data.ljust(len(data) + _SPARE_BYTES))
            draft.replace(path)
    except OSError as error:
        raise MonarchError(
            f"The list of meshes in {folder} cannot be written: {error.strerror}. "
            "Make room there, or set MONARCH_RUNTIME_DIR to a folder on another disk."
        ) from None
