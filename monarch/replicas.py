"""For use on the ranks, when a model raises `OutOfStep` after a failure."""

from monarch.collectives.copying import copy_replica
from monarch.collectives.guards import OutOfStep, trust

__all__ = ["OutOfStep", "copy_replica", "trust"]
