"""An actor runtime for meshes of processes. The public API is in `monarch.actor`."""

from monarch.runtime import __version__

__all__ = ["__version__"]
