"""What the kernel answers to the panel. Each request has a thread of its own, while a cell may be running."""

import shlex
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from monarch_kernel import session, tables
from monarch_kernel.errors import MonarchError
from monarch_kernel.live.ranks import describe_ranks
from monarch_kernel.live.tail import TICK_SECONDS, Filter, Tail
from monarch_kernel.mesh import Mesh

_LOG_WAIT_SECONDS = 2.0
_MOST_TAILS = 8

# By the panel's name for each, the least recently used first. A page that closes does not say so.
_tails: dict[str, Tail] = {}
_tails_lock = threading.Lock()


def answer(action: str, parameters: dict[str, Any]) -> object:
    if action not in _ACTIONS:
        raise MonarchError(f"This kernel cannot {action!r}. Install the same monarch-notebook here as for JupyterLab.")
    if "mesh" in parameters:
        parameters = {**parameters, "mesh": _find(parameters["mesh"])}
    return _ACTIONS[action](**parameters)


def _key(mesh: Mesh) -> str:
    """Not its name, or a button could act on a mesh that has since taken that name."""
    return mesh.log_folder.name


def _find(key: str) -> Mesh:
    for mesh in session.attached():
        if _key(mesh) == key:
            return mesh
    raise MonarchError("The mesh has ended, or this kernel has left it.")


def _meshes() -> list[dict[str, Any]]:
    return [
        {
            "name": mesh.name,
            "key": _key(mesh),
            "sizes": mesh.extent.dims,
            "description": tables.describe_mesh(mesh.info()).partition(": ")[2],
            "isCurrent": mesh is session.current_or_none(),
            # The terminal's PATH is the server's, which may lead to another environment.
            "debugCommand": shlex.join([sys.executable, "-Pm", "monarch_kernel.cli", "debug", mesh.name]),
        }
        for mesh in session.attached()
    ]


def _log(mesh: Mesh, reader: str, number: int, filter: dict[str, Any]) -> dict[str, Any] | None:
    """Waits a little for new lines. If the panel has missed a batch, it is sent a first one again."""
    with _tails_lock:
        tail = _tails.pop(reader, None)
    if tail is None or tail.number != number:
        tail = Tail(mesh.log_folder, Filter.from_json(filter))
    batch, deadline = None, time.monotonic() + _LOG_WAIT_SECONDS
    while batch is None and time.monotonic() < deadline:
        time.sleep(TICK_SECONDS)
        batch = tail.next_batch()
    with _tails_lock:
        _tails[reader] = tail
        if len(_tails) > _MOST_TAILS:
            del _tails[next(iter(_tails))]
    return batch


def _start(size: int | None, name: str | None) -> None:
    session.start(size, name=name)


def _restart(mesh: Mesh, ranks: list[int] | None) -> None:
    mesh.restart(ranks=ranks, quiet=True)


_ACTIONS: dict[str, Callable[..., object]] = {
    "meshes": _meshes,
    "ranks": describe_ranks,
    "log": _log,
    "start": _start,
    "interrupt": lambda mesh: mesh.interrupt(),
    "stacks": lambda mesh: mesh.stacks(),
    "restart": _restart,
    "stop": lambda mesh: mesh.stop(),
}
