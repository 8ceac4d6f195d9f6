"""Running cells on a mesh, from Python. The magics are a thin layer over this.

mesh = monarch_kernel.start(4)      # later: monarch_kernel.current()
mesh.push(lr=0.1)
mesh.run("x = torch.ones(2) * rank * lr; dist.all_reduce(x)")
mesh.pull("x", ranks=0)
"""

from monarch_kernel.errors import MonarchError, RemoteError

# Most of the `monarch` command does without the runtime.
lazy from monarch_kernel.mesh import Mesh
lazy from monarch_kernel.session import attach, current, start, use

__all__ = ["Mesh", "MonarchError", "RemoteError", "attach", "current", "start", "use"]
