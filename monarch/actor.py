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
from monarch.hosts.host_mesh import HostMesh, attach_to_workers, this_host
from monarch.hosts.lease import shutdown_context
from monarch.hosts.proc_mesh import ProcMesh, local_proc_mesh, proc_mesh, this_proc
from monarch.hosts.worker import run_worker_loop_forever, run_worker_loop_until_shutdown, start_worker_loop_forever
from monarch.runtime.actor import Actor, concurrent_endpoint, endpoint
from monarch.runtime.actor_mesh import ActorMesh
from monarch.runtime.channel import Channel, PortReceiver
from monarch.runtime.context import Context, context, current_actor_name, current_rank, current_size
from monarch.runtime.controllers import get_or_spawn_controller
from monarch.runtime.endpoints import Accumulator, Endpoint, as_endpoint, send
from monarch.runtime.errors import ActorError, MeshFailure, SupervisionError
from monarch.runtime.faults import unhandled_fault_hook
from monarch.runtime.future import Future
from monarch.runtime.port import Port
from monarch.runtime.shape import Extent, Point
from monarch.runtime.value_mesh import ValueMesh

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "Channel",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "SupervisionError",
    "ValueMesh",
    "as_endpoint",
    "attach_to_workers",
    "concurrent_endpoint",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug_client",
    "debug_controller",
    "endpoint",
    "get_or_spawn_controller",
    "local_proc_mesh",
    "proc_mesh",
    "run_worker_loop_forever",
    "run_worker_loop_until_shutdown",
    "send",
    "shutdown_context",
    "start_worker_loop_forever",
    "this_host",
    "this_proc",
    "unhandled_fault_hook",
]
