"""What a mesh gets unless the user says otherwise. A kernel needs it first of all, so this imports little."""

from collections.abc import Mapping

from monarch.hosts import limits

PRELOAD = ("monarch_kernel.preload",)


def size(variables: Mapping[str, str]) -> int:
    return limits.gpu_count(variables.get("CUDA_VISIBLE_DEVICES")) or 2


def threads(ranks: int, variables: Mapping[str, str]) -> int | None:
    """Of each rank on this machine. None if the user has chosen."""
    return None if "OMP_NUM_THREADS" in variables else max(1, limits.cpu_count() // ranks)
