import torch

import monarch
from monarch.actor import Point


def shards(tensor, mesh=None):
    """Every rank's value."""
    extent = (mesh or tensor.mesh).extent
    replies = [monarch.fetch_shard(tensor, dict(Point(rank, extent))) for rank in range(extent.nelements)]
    return [reply.get() for reply in replies]


def lists(tensor):
    return [shard.tolist() for shard in shards(tensor)]


def local():
    return monarch.no_mesh.activate()


def assert_close(actual, expected, **options):
    with local():
        torch.testing.assert_close(actual, expected, **options)


def per_rank(values, mesh):
    """A distributed tensor with these local ones as its shards."""
    return monarch.to_mesh(torch.stack(values), mesh).index_select(0, mesh.rank(()).reshape(1))[0]


@monarch.remote(propagate=lambda x, rank=None: x)
def fail(x, rank=None):
    if rank in (None, monarch.actor.current_rank().rank):
        raise ValueError("bad " + "batch")
    return x
