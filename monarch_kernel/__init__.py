"""Running cells on a mesh, from Python. The magics are a thin layer over this.

mesh = monarch_kernel.start(4)      # later: monarch_kernel.current()
mesh.push(lr=0.1)
mesh.run("x = torch.ones(2) * rank * lr; dist.all_reduce(x)")
mesh.pull("x", ranks=0)
"""

import importlib
from typing import TYPE_CHECKING, Any

from monarch_kernel.errors import MonarchError, RemoteError

if TYPE_CHECKING:
    from monarch_kernel.mesh import Mesh
    from monarch_kernel.session import attach, current, start, use

__all__ = ["Mesh", "MonarchError", "RemoteError", "attach", "current", "start", "use"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """The runtime is loaded on first use, since most of the `monarch` command does without it."""
        if name not in __all__:
            raise AttributeError(f"module 'monarch_kernel' has no attribute {name!r}")
        return getattr(importlib.import_module("monarch_kernel.session"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
