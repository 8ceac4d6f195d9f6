"""The default process group of a rank, and torchrun scripts that expect to create and destroy it themselves.

The mesh's group is never really destroyed, since models from earlier cells use it. `destroy_process_group`
hides it, and `init_process_group`, or the end of the cell, brings it back.
"""

import functools
import inspect
from typing import Any, cast

import torch
import torch.distributed as dist

from monarch.collectives import accelerate_hooks, c10d_hooks
from monarch.collectives.world import World

_init, _destroy = dist.init_process_group, dist.destroy_process_group


class DefaultGroup:
    def __init__(self, world: World) -> None:
        self._world = world

        @functools.wraps(_init)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            self._init(inspect.signature(_init).bind(*args, **kwargs).arguments)

        @functools.wraps(_destroy)
        def destroy_process_group(group: dist.ProcessGroup | None = None) -> None:
            self._destroy(group)

        c10d_hooks.replace_function("init_process_group", init_process_group)
        c10d_hooks.replace_function("destroy_process_group", destroy_process_group)
        accelerate_hooks.distribute_on_cpu(lambda: self._home() is not None)

    def create(self, backend: str | None, keys: str = "", device_id: torch.device | int | None = None) -> None:
        """Create the mesh's group for real. `keys` must differ from that of any earlier call."""
        world = self._world
        store = dist.PrefixStore(keys, world.store) if keys else world.store
        _init(backend, store=store, rank=world.rank, world_size=world.size, device_id=device_id)
        world.adopt_others()

    def restore(self) -> None:
        if not dist.is_initialized() and (home := self._home()):
            c10d_hooks.set_default_group(home)

    def choose(self, name: str | None) -> None:
        """That group, or else the mesh's own."""
        group = self._world.groups.get(name or "")
        if handle := group.handle if group else self._home():
            c10d_hooks.set_default_group(handle)

    def _home(self) -> dist.ProcessGroup | None:
        return next((group.handle for group in self._world.groups.values() if group.spec.is_default), None)

    def _init(self, arguments: dict[str, Any]) -> None:
        world, home, backend = self._world, self._home(), arguments.get("backend")
        rank, size = arguments.get("rank", -1), arguments.get("world_size", -1)
        if rank not in (-1, world.rank) or size not in (-1, world.size):
            if home:
                raise ValueError(
                    f"init_process_group(rank={rank}, world_size={size}) does not fit this process, which is rank "
                    f"{world.rank} of {world.size}. Pass `rank` and `world_size`, or start with --backend none."
                )
            _init(**arguments)
        elif home is None:
            self.create(backend, device_id=arguments.get("device_id"))
        else:
            c10d_hooks.set_default_group(home)
            if backend is not None:
                c10d_hooks.set_default_group(self._serving(backend, arguments.get("device_id")))

    def _serving(self, backend: str, device_id: torch.device | int | None) -> dist.ProcessGroup:
        """A group of all ranks with this backend: the mesh's own, unless the script asks for another."""
        wanted, everyone = c10d_hooks.devices_of(backend).items(), tuple(range(self._world.size))
        for group in self._world.groups.values():
            is_stand_in = group.spec.is_default or group.handle.group_desc == "default_pg"
            if is_stand_in and wanted <= c10d_hooks.devices_of(group.spec.backend).items():
                return group.handle
        device = None if device_id is None else torch.device(device_id)
        made = dist.new_group(everyone, backend=backend, group_desc="default_pg", device_id=device)
        return cast(dist.ProcessGroup, made)

    def _destroy(self, group: dist.ProcessGroup | None) -> None:
        home = self._home()
        if home and group in (None, home, dist.group.WORLD):
            c10d_hooks.set_default_group(None)
            return
        if not isinstance(group, dist.ProcessGroup):
            _destroy(group)
            return
        self._world.meet_to_destroy(group)
        _destroy(group)
        self._world.forget(group)
