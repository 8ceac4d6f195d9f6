"""An actor runtime for meshes of processes. The public API is in `monarch.actor`."""

__version__ = "0.1.0"
