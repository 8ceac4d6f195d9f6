"""A scheduler's job, as meshes of workers."""

import dataclasses
import enum
from dataclasses import dataclass, field
from typing import Any

from monarch.links.endpoint import DEFAULT_PORT
from monarch.tools import network


class AppState(enum.Enum):
    """TorchX's states. They are compared by name, so its own can be passed too."""

    UNSUBMITTED, SUBMITTED, PENDING, RUNNING, SUCCEEDED, FAILED, CANCELLED, UNKNOWN = range(8)


@dataclass
class MeshSpec:
    name: str
    num_hosts: int
    host_type: str = "__UNSET__"
    gpus: int = -1
    transport: str = "tcp"
    port: int = DEFAULT_PORT
    hostnames: list[str] = field(default_factory=list)
    state: enum.Enum = AppState.UNSUBMITTED

    def server_addrs(self, transport: str | None = None, port: int | None = None) -> list[str]:
        transport, port = transport or self.transport, port or self.port
        if transport != "tcp":
            raise ValueError(f"Unsupported transport: {transport}. Use tcp, which is encrypted with your key.")
        return [f"tcp!{network.get_sockaddr(hostname, port)}" for hostname in self.hostnames]


@dataclass
class ServerSpec:
    name: str
    state: enum.Enum
    meshes: list[MeshSpec]
    scheduler: str
    namespace: str = ""
    ui_url: str | None = None

    @property
    def server_handle(self) -> str:
        return f"{self.scheduler}://{self.namespace}/{self.name}"

    @property
    def is_running(self) -> bool:
        return self.state.name == "RUNNING"

    def get_mesh_names(self) -> list[str]:
        return [mesh.name for mesh in self.meshes]

    def get_mesh_spec(self, mesh_name: str) -> MeshSpec:
        for mesh in self.meshes:
            if mesh.name == mesh_name:
                return mesh
        raise ValueError(f"Mesh '{mesh_name}' not found in job: {self.name}. It has: {self.get_mesh_names()}")

    def host0(self, mesh_name: str) -> str:
        hostnames = self.get_mesh_spec(mesh_name).hostnames
        if not (self.is_running and hostnames):
            raise RuntimeError(f"{self.server_handle} has no hosts for {mesh_name}: it is {self.state.name}.")
        return hostnames[0]

    def to_json(self) -> dict[str, Any]:
        meshes = {mesh.name: {**dataclasses.asdict(mesh), "state": mesh.state.name} for mesh in self.meshes}
        return {**vars(self), "server_handle": self.server_handle, "state": self.state.name, "meshes": meshes}
