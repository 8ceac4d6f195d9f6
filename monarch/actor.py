"""Actors on meshes of processes.

class Counter(Actor):
    def __init__(self):
        self.count = 0

    @endpoint
    def add(self, amount):
        self.count += amount
        return self.count

counters = this_host().spawn_procs({"gpus": 4}).spawn("counters", Counter)
counters.add.call(2).get()
"""

from monarch.debugger.client import debug_client, debug_controller
from monarch.hosts.proc_mesh import HostMesh, ProcMesh, this_host
from monarch.runtime.actor import Actor, concurrent_endpoint, endpoint
from monarch.runtime.actor_mesh import ActorMesh, Endpoint
from monarch.runtime.context import Context, context, current_actor_name, current_rank, current_size
from monarch.runtime.errors import ActorError, SupervisionError
from monarch.runtime.future import Future
from monarch.runtime.shape import Extent, Point
from monarch.runtime.value_mesh import ValueMesh

__all__ = [
    "Actor",
    "ActorError",
    "ActorMesh",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "Point",
    "ProcMesh",
    "SupervisionError",
    "ValueMesh",
    "concurrent_endpoint",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug_client",
    "debug_controller",
    "endpoint",
    "this_host",
]
