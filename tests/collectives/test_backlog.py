"""Recovery when a GPU lags behind its rank. Here gloo groups pass for NCCL's, and the CPU for that GPU."""

import pytest

from monarch_kernel import RemoteError
from tests.collectives.chaos import check
from tests.collectives.test_training import IMPORTS, fails
from tests.support import wait_until

AS_IF_ON_GPU = """
import ctypes, time
from monarch.collectives import c10d_hooks, stamps, training, world
(ours,) = stamps.instances(world.World)
ours.find(dist.group.WORLD).has_nccl = True
training._gpu_of = lambda parameters: parameters[0].device
def lag():
    (beacon,) = ours.backlog._beacons.values()
    beacon.reached[...] = beacon.issued - 1
    return beacon
def in_native_code_until(path):
    libc = ctypes.CDLL(None)
    libc.popen.restype = ctypes.c_void_p
    child = ctypes.c_void_p(libc.popen(f"until [ -e {path} ]; do sleep 0.01; done".encode(), b"r"))
    globals().update(began=True), libc.pclose(child)
def until_aborted(*_):
    while ours.activity.waits.release_reason is None: time.sleep(0.01)
"""


@pytest.fixture
def mesh(start):
    mesh = start(4, backend="gloo")
    mesh.run(IMPORTS + AS_IF_ON_GPU)
    return mesh


def test_a_step_that_the_abort_overtook_is_copied_from_a_rank_that_finished_it(mesh):
    mesh.run("t = Trainer('ddp')")
    spoil = "lag(); next(t.model.parameters()).data.add_(1)"
    report = fails(mesh, f"t.train(2)\nif rank < 2: {spoil}\nif rank: dist.all_reduce(torch.ones(1), async_op=True)")
    assert "Ranks 0-1 did not finish optimizer.step()" in report and "copied from rank 2" in report
    check(mesh, "t")


def test_a_sharded_step_that_the_abort_overtook_is_refused(mesh):
    mesh.run("t = Trainer('fsdp')")
    assert "A model is out of step" in fails(mesh, "t.train(2); rank == 1 and lag(); 1 / rank; dist.barrier()")
    assert "OutOfStep" in fails(mesh, "t.train(1)")


def test_a_step_that_finishes_in_time_is_kept(mesh):
    mesh.run("t = Trainer('fsdp'); import threading")
    catch_up = "threading.Thread(target=lambda: (until_aborted(), beacon.reached.fill(beacon.issued))).start()"
    assert "out of step" not in fails(mesh, f"t.train(2); beacon = lag(); {catch_up}; 1 / rank; dist.barrier()")
    check(mesh, "t")


def test_the_abort_comes_before_anything_that_waits_for_the_gpu(mesh):
    mesh.run("t = Trainer('ddp'); plain = training.checksum")
    mesh.run("training.checksum = lambda *given: until_aborted() or plain(*given)")
    assert "did not take part" in fails(mesh, "rank and dist.barrier(async_op=True)")
    check(mesh, "t")


def test_stop_aborts_a_wait_that_holds_up_a_recovery(mesh):
    mesh.run("t = Trainer('ddp'); torch.cuda.synchronize = lambda _: (globals().update(waits=1), until_aborted())")
    mesh.run("t.train(1); rank == 1 and lag(); typo", background=True)
    wait_until(lambda: mesh.peek("'waits' in globals()")[1] == "True")
    assert "NameError" in mesh.interrupt()
    check(mesh, "t")


def test_a_second_interrupt_aborts_ranks_that_seem_to_compute(mesh, tmp_path):
    mesh.run(f"""
close = c10d_hooks.close_backends
c10d_hooks.close_backends = lambda backends: (open("{tmp_path}/aborted", "w").close(), close(backends))""")
    mesh.run(f"in_native_code_until('{tmp_path}/aborted'); used = True", background=True)
    wait_until(lambda: set(mesh.peek("'began' in globals()").values()) == {"True"})
    assert "`%monarch interrupt` aborts that" in mesh.interrupt()
    assert not (tmp_path / "aborted").exists()
    mesh.interrupt()
    wait_until(lambda: {each.state for each in mesh.status()} == {"idle"})
    assert mesh.run("dist.barrier(); 'used' in globals()", out=True).values() == [False] * 4


def test_a_cell_does_not_go_on_with_what_an_aborted_operation_left(mesh, tmp_path):
    """The abort returns only later, as it may while it waits for the GPU."""
    mesh.run(f"""
close = c10d_hooks.close_backends
def abort(backends):
    open(f"{tmp_path}/{{rank}}", "w").close()
    time.sleep(0.2)
    close(backends)
c10d_hooks.close_backends = abort
def read(): in_native_code_until(f"{tmp_path}/{{rank}}")""")
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        mesh.run("1 / rank; dist.barrier(async_op=True); read(); used = True")
    assert mesh.run("'used' in globals()", out=True).values() == [False] * 4
