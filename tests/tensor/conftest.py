import contextlib

import pytest

import monarch
from monarch.actor import this_host


@pytest.fixture(scope="package")
def shared_procs(private_folders):
    import torch._dynamo

    procs = this_host().spawn_procs({"hosts": 2, "gpus": 2})
    mesh = monarch.spawn_tensor_engine(procs)
    with mesh.activate():
        monarch.inspect(torch.ones(1).reduce(()))  # Opens every route that lasts.
    yield procs
    procs.stop().get()


@pytest.fixture
def mesh(shared_procs):
    """Four ranks, active."""
    mesh = monarch.spawn_tensor_engine(shared_procs)
    with mesh.activate():
        yield mesh


@pytest.fixture
def own_mesh(spawn_procs):
    """For tests that end the engine, or its ranks."""
    mesh = monarch.spawn_tensor_engine(spawn_procs(gpus=3))
    with mesh.activate():
        yield mesh
    with contextlib.suppress(monarch.RemoteException):
        mesh.exit()
