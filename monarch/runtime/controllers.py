"""Actors that exist once for a whole program, in its root process."""

from typing import Any

from monarch.runtime import actor_mesh
from monarch.runtime.actor import Actor, endpoint
from monarch.runtime.context import current_owner, root_address
from monarch.runtime.dispatch import local_dispatcher
from monarch.runtime.errors import MeshFailure
from monarch.runtime.future import Future
from monarch.runtime.node import local_node, logger
from monarch.runtime.ownership import ROOT
from monarch.runtime.shape import ONE_PLACE


class _Controllers(Actor):
    def __init__(self) -> None:
        self._spawned: dict[str, tuple[str, type, Any]] = {}
        self._owner = current_owner()
        ROOT.others[self] = self._stop_all

    @endpoint
    def get_or_spawn(self, name: str, actor_class: type[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in self._spawned:
            mesh_id, first_class, mesh = self._spawned[name]
            if (report := local_dispatcher().has_ended(mesh_id, 0)) is None:
                return mesh
            # A cell that is run again defines its class anew.
            if actor_class is first_class or actor_class.__qualname__ != first_class.__qualname__:
                raise ValueError(f"The controller {name} has ended. {report}")
        mesh_id = actor_mesh.new_actor_id(name)
        mesh = actor_mesh.spawn(mesh_id, actor_class, (args, kwargs), ONE_PLACE, [local_node().address], is_owned=True)
        self._spawned[name] = mesh_id, actor_class, mesh
        return mesh

    def __supervise__(self, failure: MeshFailure) -> bool:
        logger.error("A controller has failed. %s", failure.report())
        return True

    def _stop_all(self, reason: str) -> Future[None]:
        self._spawned = {}
        return self._owner.stop_all(reason)


def get_or_spawn_controller[A: Actor](name: str, Class: type[A], *args: Any, **kwargs: Any) -> Future[A]:
    """The program's one actor of this name, from any process. The first caller's class and arguments are used."""
    controllers = actor_mesh.spawn("controllers-0", _Controllers, ((), {}), ONE_PLACE, [root_address()])
    return controllers.get_or_spawn.call_one(name, Class, args, kwargs)
