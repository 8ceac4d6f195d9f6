"""torch's ways of making a group from the connections of another, which a recovery could not follow.

A split waits for every rank of the parent where nothing can release it, and a replaced rank could not repeat it.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from monarch.collectives import c10d_hooks

_RESIZING = "{} would change the members of a group that the mesh keeps connected. Use dist.new_group(ranks)."

_split, _shrink, _reconfigure = dist.split_group, dist.shrink_group, dist.ProcessGroup.reconfigure


def connect_groups_apart(is_tracked: Callable[[Any], object]) -> None:
    """Make each new group connect by itself, and refuse to resize those that are tracked."""

    @functools.wraps(_split)
    def split_group(parent_pg: dist.ProcessGroup | None = None, *args: Any, **kwargs: Any) -> Any:
        parent = parent_pg or dist.group.WORLD
        return (_split_anew if parent and is_tracked(parent) else _split)(parent, *args, **kwargs)

    @functools.wraps(_shrink)
    def shrink_group(ranks_to_exclude: list[int], group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (target := group or dist.group.WORLD) and is_tracked(target):
            raise RuntimeError(_RESIZING.format("shrink_group"))
        return _shrink(ranks_to_exclude, group, *args, **kwargs)

    def reconfigure(group: dist.ProcessGroup, opts: Any) -> Any:
        if is_tracked(group):
            raise RuntimeError(_RESIZING.format("reconfigure"))
        return _reconfigure(group, opts)

    c10d_hooks.keep_new_groups_from_splitting()
    c10d_hooks.replace_function("split_group", split_group)
    c10d_hooks.replace_function("shrink_group", shrink_group)
    dist.ProcessGroup.reconfigure = reconfigure  # type: ignore[method-assign, assignment]


def _split_anew(
    parent: Any,
    split_ranks: Sequence[Sequence[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """As torch's, it takes ranks of the parent, keeps their order, and uses up one name on every rank."""
    members = dist.get_process_group_ranks(parent)
    listed = [rank for part in split_ranks or () for rank in part]
    if not split_ranks or not all(split_ranks) or len(set(listed) & set(range(len(members)))) != len(listed):
        raise ValueError(f"split_ranks must be lists of the parent's ranks, 0 to {len(members) - 1}, none twice.")
    mine = next((part for part in split_ranks if parent.rank() in part), None)
    if mine is None:
        c10d_hooks.set_groups_named(c10d_hooks.groups_named() + 1)
        return dist.GroupMember.NON_GROUP_MEMBER
    return dist.new_group(
        [members[rank] for rank in mine],
        timeout,
        backend or dist.get_backend(parent),
        pg_options,
        use_local_synchronization=True,
        group_desc=group_desc,
        sort_ranks=False,
    )
