"""The random generators of the ranks of the active mesh. A seed is a number or a 0-d tensor, of up to 64 bits."""

import torch

from monarch.tensor.api import remote

Seed = int | torch.Tensor


def _number(seed: Seed) -> int:
    return int(seed.item()) if isinstance(seed, torch.Tensor) else seed


def _set_manual_seed(seed: Seed, process_idx: Seed = 0) -> None:
    """Seed each rank with `seed ^ process_idx`. Pass `mesh.rank(...)` to give each rank a stream of its own."""
    torch.manual_seed(_number(seed) ^ _number(process_idx))


def _seed() -> torch.Tensor:
    """Seed each rank from its system's entropy. Returns the seeds."""
    return torch.tensor(torch.seed(), dtype=torch.uint64)


def _seed_like() -> torch.Tensor:
    return torch.empty((), dtype=torch.uint64)


def _get_rng_state() -> torch.Tensor:
    return torch.default_generator.get_state()


def _set_rng_state(new_state: torch.Tensor) -> None:
    torch.default_generator.set_state(new_state)


def _manual_seed_cuda(seed: Seed) -> None:
    torch.cuda.manual_seed(_number(seed))


def _manual_seed_all_cuda(seed: Seed) -> None:
    torch.cuda.manual_seed_all(_number(seed))


_STATE_BYTES = _get_rng_state().numel()

set_manual_seed_remote = remote(_set_manual_seed, propagate="inspect")
seed_remote = random_seed_remote = remote(_seed, propagate=_seed_like)
get_rng_state_remote = remote(_get_rng_state, propagate=lambda: torch.empty(_STATE_BYTES, dtype=torch.uint8))
set_rng_state_remote = remote(_set_rng_state, propagate="inspect")
manual_seed_cuda_remote = remote(_manual_seed_cuda, propagate="inspect")
manual_seed_all_cuda_remote = remote(_manual_seed_all_cuda, propagate="inspect")
get_rng_state_all_cuda_remote = remote(torch.cuda.get_rng_state_all)
set_rng_state_all_cuda_remote = remote(torch.cuda.set_rng_state_all, propagate="inspect")
