"""Making torch's functions for seeds and generator states reach the ranks, which draw the random numbers.

They are not operators, so no mode sees them. Left alone, `torch.manual_seed` would do nothing for distributed
tensors, and activation checkpointing would compute gradients with other dropout masks than the forward pass had.
"""

import functools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from monarch.runtime import memory
from monarch.tensor import functions, torch_hooks
from monarch.tensor.engine import Engine, live_engines, storage_ids
from monarch.tensor.functions import RandomState, Seed
from monarch.tensor.operators import to_bytes
from monarch.tensor.state import active

_saved: Any = WeakIdKeyDictionary()
"""For each state that the client has saved, the ranks' states at that time."""

_MARK = b"monarch!"
"""In those states, and so in their copies. The client's part alone would take the ranks back to their seed."""
_ONLY_A_COPY = (
    "This is a copy of what torch.get_rng_state() returned, and lacks the ranks' states. Pass the tensor itself. For "
    "a checkpoint, use get_rng_state_remote and set_rng_state_remote of monarch.builtins.random. To set only the "
    "client's state, call this within `with monarch.no_mesh.activate():`."
)


class _States:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.id = engine, next(storage_ids)
        engine.outbox.free_with(self, engine.everyone, self.id)
        engine.issue(engine.everyone, RandomState().encode(), (), (self.id,), None)

    def restore(self) -> None:
        if not self.engine.ended:
            self.engine.issue(self.engine.everyone, RandomState().encode(), (self.id,), (), None)


@functools.cache
def install() -> None:
    manual_seed, get_rng_state, set_rng_state = torch.manual_seed, torch.get_rng_state, torch.set_rng_state

    @functools.wraps(manual_seed)
    def seed_all(seed: Any) -> torch.Generator:
        generator: torch.Generator = manual_seed(seed)
        _seed_active_mesh(int(seed))
        return generator

    @functools.wraps(get_rng_state)
    def get_all() -> torch.Tensor:
        state = get_rng_state()
        if not functions.is_inside.get() and (engines := live_engines()):
            _saved[state] = [_States(engine) for engine in engines]
            memory.view_at(state.data_ptr(), state.nbytes)[torch_hooks.UNREAD_IN_RNG_STATE] = _MARK
        return state

    @functools.wraps(set_rng_state)
    def set_all(new_state: torch.Tensor) -> None:
        if active.mesh and new_state not in _saved and _is_marked(new_state):
            raise RuntimeError(_ONLY_A_COPY)
        set_rng_state(new_state)
        for states in _saved.get(new_state, ()):
            states.restore()
        if not _saved.get(new_state):
            _seed_active_mesh(to_bytes(new_state))

    for module in (torch, torch.random):
        vars(module).update(manual_seed=seed_all, get_rng_state=get_all, set_rng_state=set_all)


def _is_marked(state: object) -> bool:
    return type(state) is torch.Tensor and to_bytes(state)[torch_hooks.UNREAD_IN_RNG_STATE] == _MARK


def _seed_active_mesh(seed_or_state: int | bytes) -> None:
    if (mesh := active.mesh) and not mesh.engine.ended:
        mesh.engine.issue(mesh.team, Seed().encode(), (), (), seed_or_state)
