"""Reaching a controller. The first process that needs one spawns it, and later spawns are ignored."""

from monarch.debugger.controller import DebugController
from monarch.hosts.client import host_client
from monarch.runtime import actor_mesh
from monarch.runtime.context import root_address
from monarch.runtime.shape import ONE_PLACE


def controller_at(address: str) -> DebugController:
    return actor_mesh.spawn("debugger-0", DebugController, ((), {}), ONE_PLACE, [address])


def debug_client() -> DebugController:
    """The debugger of this program's actors, with the endpoints `list`, `wait_pending_session` and `enter`."""
    host_client()  # The controller prints through it.
    return controller_at(root_address())


debug_controller = debug_client
