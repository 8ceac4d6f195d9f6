import torch

from monarch.actor import Actor, endpoint
from tests.tensor.support import lists


def test_everything_crosses_hosts_from_the_first_moment(workers, attach):
    """The engine and the actor load the package's modules at the same time."""

    class Doubler(Actor):
        @endpoint(propagate=lambda x: x)
        def double(self, x):
            return x * 2

    procs = attach(*workers).spawn_procs({"gpus": 1})
    doublers = procs.spawn("doublers", Doubler)
    with procs.activate() as mesh:
        x = torch.ones(100_000) + mesh.rank(())
        assert lists(doublers.double.rref(x).reduce("hosts")[-1]) == [6, 6]
        assert lists(x.slice_mesh(hosts=1).to_mesh(mesh.slice(hosts=0))[-1]) == [2]
    mesh.exit()
