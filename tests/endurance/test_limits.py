"""What docs/limits.md states."""

import functools

import numpy
import psutil
import pytest

import monarch_kernel
from monarch.runtime import room
from monarch_kernel import MonarchError, RemoteError


@pytest.fixture(scope="module")
def mesh():
    mesh = monarch_kernel.start(2, name="limited", backend="none")
    mesh.push(kept=1)
    mesh.pull("kept")
    yield mesh
    assert mesh.pull("kept").values() == [1, 1]
    mesh.stop()


def nested(depth):
    return functools.reduce(lambda inner, _: {"in": inner}, range(depth), None)


def test_too_many_ranks_or_hosts_are_refused():
    with pytest.raises(MonarchError, match=r"can hold \d+ processes, not 513"):
        monarch_kernel.start(513, name="large")
    with pytest.raises(MonarchError, match="can have 4,096 hosts, not 1,000,000,000,000"):
        monarch_kernel.start({"hosts": 10**12, "gpus": 8}, name="large", on="slurm")


def test_a_message_that_memory_cannot_hold_is_refused(mesh, monkeypatch):
    """Memory is made to look scarce: if the check failed with the real amount, it would take the machine down."""
    monkeypatch.setattr(room, "free_memory", lambda: (300 << 20) - psutil.swap_memory().free)
    large = numpy.zeros(128 << 20, "uint8")
    with pytest.raises(MonarchError, match=r"Nothing was pushed: a message of 0.13 GiB needs 0.38 GiB of memory"):
        mesh.push(large=large, kept=2)
    mesh.push(large=large, ranks=0)
    monkeypatch.setattr(room, "free_memory", lambda: (100 << 20) - psutil.swap_memory().free)
    with pytest.raises(MonarchError, match=r"Nothing was pulled: .* could not be received: a message of 0.13 GiB"):
        mesh.pull("large", ranks=0)


def test_values_and_cells_that_are_nested_too_deeply_are_refused(mesh):
    mesh.push(deep=nested(200))
    assert mesh.pull("deep", ranks=0) == nested(200)
    with pytest.raises(MonarchError, match=r"Nothing was pushed: `deep` cannot be pickled .*[Rr]ecursion"):
        mesh.push(deep=nested(100_000))
    mesh.run("for _ in range(100_000): deep = [deep]")
    with pytest.raises(MonarchError, match=r"Nothing was pulled: .*`deep` cannot be pickled .*[Rr]ecursion"):
        mesh.pull("deep")
    for code in ("(" * 1000 + ")" * 1000, "-" * 20_000 + "1", "1" + "+1" * 200_000, "await 1" + "+1" * 200_000):
        with pytest.raises(RemoteError, match=r"^\[0-1\] (SyntaxError|MemoryError|RecursionError)"):
            mesh.run(code)
