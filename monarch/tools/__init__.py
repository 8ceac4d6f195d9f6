"""Finding the hosts of a scheduler's job, and describing the files to bring to them."""

from monarch.tools.commands import server_ready
from monarch.tools.mesh_spec import MeshSpec, ServerSpec
from monarch.tools.network import get_sockaddr

__all__ = ["MeshSpec", "ServerSpec", "get_sockaddr", "server_ready"]
