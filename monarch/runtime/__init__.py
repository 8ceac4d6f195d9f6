"""Shapes, messages, transport, serialisation, futures and dispatch."""

__version__ = "0.1.0"
