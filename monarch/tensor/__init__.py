"""Distributed tensors. `api` has the public names.

This file imports nothing. On a rank, the engine and an actor may first import different modules of the package at
once, and Python would then give one of them a module that is half loaded.
"""
