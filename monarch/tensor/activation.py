"""Making a mesh, or a stream, the one that new tensors go to."""

import threading
from typing import TYPE_CHECKING, Any

import torch

from monarch.tensor import torch_hooks
from monarch.tensor.dispatch import MeshMode
from monarch.tensor.state import active

if TYPE_CHECKING:
    from monarch.tensor.mesh import DeviceMesh


class _Stack(threading.local):
    def __init__(self) -> None:
        self.entries: list[Activation[Any]] = []
        self.had_threads = True


_stack = _Stack()


class Activation[T]:
    """It takes effect when it is made, so it works without `with` too."""

    def __init__(self, kind: str, value: Any, shown: T) -> None:
        self.kind, self.value, self._shown = kind, value, shown
        self.__enter__()

    def __enter__(self) -> T:
        if self not in _stack.entries:
            _stack.entries.append(self)
            _apply()
        return self._shown

    def __exit__(self, *_: object) -> None:
        if self in _stack.entries:
            _stack.entries.remove(self)
        _apply()

    def __repr__(self) -> str:
        return f"<activation of {self._shown!r}>"


class _NoMesh:
    def activate(self) -> Activation[_NoMesh]:
        """Make new tensors in this process again."""
        return Activation("mesh", None, self)

    def __repr__(self) -> str:
        return "no_mesh"


no_mesh = _NoMesh()


def get_active_mesh() -> DeviceMesh:
    if active.mesh is None:
        raise ValueError("No mesh is active. Do this within `with procs.activate():`.")
    return active.mesh


def deactivate(meshes: list[DeviceMesh]) -> None:
    """However often they were activated, as by running a cell again."""
    _stack.entries[:] = [each for each in _stack.entries if each.value not in meshes]
    _apply()


def _apply() -> None:
    latest = {each.kind: each.value for each in _stack.entries}
    active.mesh, active.stream = latest.get("mesh"), latest.get("stream")
    is_mine = [isinstance(mode, MeshMode) for mode in torch_hooks.modes()]
    if active.mesh is not None and not any(is_mine):
        # Autograd's own threads would not see what is active in this one, and here they would compute nothing.
        _stack.had_threads = torch.autograd.is_multithreading_enabled()
        torch.autograd.set_multithreading_enabled(False)
        torch_hooks.lift_on_cpu(True)
        torch_hooks.push_mode(MeshMode())
    elif active.mesh is None and is_mine[-1:] == [True]:
        torch_hooks.pop_mode()
        torch_hooks.lift_on_cpu(False)
        torch.autograd.set_multithreading_enabled(_stack.had_threads)
