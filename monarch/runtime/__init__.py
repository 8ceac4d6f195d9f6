"""Shapes, messages, transport, serialisation, futures and dispatch."""
