"""Failures with NCCL, whose operations cannot be abandoned and end with garbage when they are aborted."""

import os
import signal

import pytest
import torch

from monarch_kernel import RemoteError
from tests.cluster.workers import Worker
from tests.collectives import chaos
from tests.collectives.test_groups import fails
from tests.support import wait_until

pytestmark = pytest.mark.gpu

OBJECTS = """
x = torch.ones(2, device=device)
other = dist.new_group()
"""
CHECK = """
total, again, passed = (torch.tensor([rank + 1], device=device) for _ in range(3))
dist.all_reduce(total)
dist.all_reduce(again, group=other)
dist.send(passed, 1) if rank == 0 else dist.recv(passed, 0)
total.item(), again.item(), passed.item(), x.shape
"""
RIGHT = [(3, 3, 1, (2,))] * 2


@pytest.fixture
def new_mesh(start):
    """Two ranks. NCCL lets them share a GPU if it takes them for two hosts, and then connects them by sockets."""
    if torch.cuda.device_count() > 1:
        yield lambda: start(2, backend="nccl")
        return
    workers = [Worker(NCCL_HOSTID=name, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1") for name in "ab"]
    yield lambda: start({"hosts": 2, "gpus": 1}, backend="nccl", on=",".join(each.address for each in workers))
    for worker in workers:
        worker.stop()


@pytest.fixture
def mesh(new_mesh):
    mesh = new_mesh()
    mesh.run(OBJECTS)
    yield mesh
    mesh.stop()


def check(mesh):
    assert mesh.run(CHECK, out=True).values() == RIGHT


def fails_at_once(mesh, code):
    """With no time limit, whose Stop would free the ranks too."""
    assert "ZeroDivisionError" in fails(mesh, code)


@pytest.mark.parametrize(
    "code",
    [
        "alone = dist.new_group([1]); rank == 1 and dist.all_reduce(x, group=alone)",
        "alone = dist.split_group(split_ranks=[[1]]); rank == 1 and dist.all_reduce(x, group=alone)",
        "grid = dist.init_device_mesh('cuda', (1, 2)); dist.all_reduce(x, group=grid.get_group(0))",
        "dist.barrier(dist.new_group(backend='gloo')); dist.barrier(dist.new_group(backend='cpu:gloo'))",
        "dist.all_reduce(x, group=dist.new_group(backend='nccl2'))",
        "lazy = dist.new_group(backend='nccl-lazy'); dist.send(x, 1, lazy) if rank == 0 else dist.recv(x, 0, lazy)",
        "dist.gather_single(x, x.new_empty(4) if rank == 0 else None)",
        "dist.recv(x, 0) if rank else dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1)])[0].wait()",
        "both = dist.new_group(backend='cpu:gloo,cuda:nccl'); dist.monitored_barrier(both); dist.barrier(both)",
    ],
)
def test_healthy_cells_raise_no_alarm_and_their_groups_are_recovered(mesh, code):
    mesh.run(f"{code}\nx.tolist()")
    check(mesh)
    fails_at_once(mesh, "1 / rank; dist.all_reduce(x); x.tolist()")
    check(mesh)


@pytest.mark.parametrize(
    "issue",
    [
        "dist.all_reduce(y)",
        "dist.batch_isend_irecv([dist.P2POp([dist.isend, dist.irecv][rank], y, 1 - rank)])[0].wait()",
    ],
)
def test_an_operation_that_nccl_refuses_on_one_rank_frees_the_other(mesh, issue):
    check(mesh)
    assert "contiguous" in fails(mesh, f"y = x if rank else x.new_ones(4)[::2]\n{issue}; y.tolist()")
    check(mesh)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize(
    "waiting",
    [
        "dist.all_reduce(x); x.tolist()",
        "dist.all_reduce(x, group=other); x.tolist()",
        "dist.recv(x, 1 - rank); x.tolist()",
        "dist.all_reduce(x, group=dist.new_group()); x.tolist()",
        "dist.all_reduce(x, group=dist.split_group(split_ranks=[[1, 0]])); x.tolist()",
        "dist.destroy_process_group(other)",
    ],
    ids=["all_reduce", "subgroup", "recv", "new_group", "split_group", "destroy"],
)
def test_a_rank_fails_before_the_first_operation_on_a_group(mesh, waiting, failing):
    """NCCL waits for the others when it makes or destroys a group, and at the first message between two ranks."""
    for _ in range(2):
        fails_at_once(mesh, f"1 / (rank - {failing})\n{waiting}")
    check(mesh)


@pytest.mark.parametrize(
    "waiting",
    [
        "dist.all_reduce(x); dist.all_reduce(x, group=other)",
        "dist.barrier()",
        "dist.broadcast(x, 0); torch.cuda.synchronize()",
        "dist.all_gather_object([None] * 2, rank)",
        "dist.all_to_all_single(torch.empty_like(x), x); x.tolist()",
        "dist.recv(x, 0); x.tolist()",
        "dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 0)])[0].wait(); x.tolist()",
        "for _ in range(5000): dist.all_reduce(x)",
        "torch.empty(2**26, device=device); dist.all_reduce(x); torch.cuda.empty_cache()",
    ],
)
def test_a_rank_fails_while_the_other_is_in_an_operation(mesh, waiting):
    check(mesh)
    fails_at_once(mesh, f"1 / rank\n{waiting}")
    check(mesh)


def test_an_operation_that_one_rank_skips_fails_the_cell(mesh):
    mesh.run("model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))")
    check(mesh)
    assert "rank 1 did not take part" in fails(mesh, "if rank == 0: dist.all_reduce(x)", timeout=20)
    check(mesh)


def test_stop_ends_a_deadlock(mesh):
    check(mesh)
    mesh.run("began = True; dist.all_reduce(x, group=[None, other][rank]); x.tolist()", background=True)
    wait_until(lambda: set(mesh.peek("'began' in globals()").values()) == {"True"})
    assert "did not stop" not in mesh.interrupt()
    check(mesh)


def test_a_second_interrupt_ends_a_deadlock_with_equal_counts(mesh):
    check(mesh)
    crossed = "for group in [None, other][:: 1 - 2 * rank]: dist.all_reduce(x, group=group)"
    mesh.run(f"{crossed}\nbegan = True; x.tolist()", background=True)
    wait_until(lambda: set(mesh.peek("'began' in globals()").values()) == {"True"})
    assert "did not stop" in mesh.interrupt()
    mesh.interrupt()
    wait_until(lambda: {each.state for each in mesh.status()} == {"idle"})
    check(mesh)


def test_steps_that_the_gpu_has_yet_to_run_never_pass_for_finished(mesh):
    mesh.run("""
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step(cycles):
    loss = model(x * (rank + 1)).sum()
    torch.cuda._sleep(cycles * rank)
    loss.backward(); optimizer.step(); optimizer.zero_grad()
step(0), step(0)""")
    if "out of step" in fails(mesh, "step(10**10); 1 / rank; step(0)"):
        assert "OutOfStep" in fails(mesh, "step(0)")
    else:
        first, second = mesh.run("model.module.weight.tolist()", out=True).values()
        assert first == second


def test_unequal_operations_never_pass_for_a_result(start):
    """They are caught among the ranks of one host."""
    mesh = start(2, backend="none", env={"NCCL_IB_DISABLE": "1"})
    mesh.run("""
import os
if torch.cuda.device_count() == 1:
    os.environ["NCCL_HOSTID"] = str(rank)
device = torch.device("cuda", rank % torch.cuda.device_count())
dist.init_process_group("nccl", device_id=device)""")
    mesh.run(OBJECTS)
    for unequal in ["dist.all_reduce(x[: 1 + rank])", "dist.all_reduce(x) if rank else dist.broadcast(x, 0)"]:
        check(mesh)
        assert "out of step" in fails(mesh, f"{unequal}\nx.tolist()", timeout=20)
    uneven = "parts = [x.new_empty(1), x.new_empty(2)]; dist.all_gather(parts, x.new_ones(1 + rank)); torch.cat(parts)"
    assert [each.tolist() for each in mesh.run(uneven, out=True).values()] == [[1, 1, 1]] * 2


def test_a_failure_within_a_batch_swallows_no_later_operation(mesh):
    check(mesh)
    fails(mesh, "with dist._coalescing_manager(device=device): 1 / 0")
    check(mesh)


def test_sends_and_receives_cross_in_a_batch_and_ignore_tags(mesh):
    code = """
mine, theirs = x.new_full((2,), rank), x.new_empty(2)
for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]):
    work.wait()
dist.send(theirs, 0, tag=1) if rank else dist.recv(mine, 1, tag=2)
mine.tolist(), theirs.tolist()"""
    assert mesh.run(code, out=True).values() == [([0, 0], [1, 1]), ([1, 1], [0, 0])]


def test_a_killed_rank_is_replaced(mesh):
    check(mesh)
    pid = mesh.run("__import__('os').getpid()", ranks=0, out=True)
    mesh.run("while True: dist.all_reduce(x); x.tolist()", background=True)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(RemoteError, match="SIGKILL"):
        mesh.wait()
    mesh.restart(ranks=0)
    assert mesh.run("x.shape", ranks=1, out=True) == (2,)
    mesh.run(OBJECTS)
    check(mesh)


def test_a_device_side_assert_names_the_way_out(mesh):
    check(mesh)
    report = fails(mesh, "x[torch.tensor([5 * rank], device=device)].tolist()\ndist.all_reduce(x); x.tolist()")
    assert "%monarch restart --ranks 1" in report
    mesh.restart(ranks=1)
    mesh.run(OBJECTS)
    check(mesh)


def test_a_group_that_has_sent_can_be_destroyed(mesh):
    mesh.run("dist.send(x, 1, other) if rank == 0 else dist.recv(x, 0, other)\ndist.destroy_process_group(other)")
    mesh.run(OBJECTS)
    check(mesh)


def test_gloo_and_nccl_in_one_group_each_keep_their_own_order(mesh):
    mesh.run("both, y = dist.new_group(backend='cpu:gloo,cuda:nccl'), torch.ones(3)")
    crossed = "works = [dist.all_reduce(each, group=both, async_op=True) for each in [[x, y], [y, x]][rank]]"
    mesh.run(f"{crossed}\nfor work in works: work.wait()")
    assert mesh.run("x.tolist(), y.tolist()", out=True).values() == [([2, 2], [2, 2, 2])] * 2
    assert "did not take part" in fails(mesh, "dist.all_reduce([x, y][rank], group=both, async_op=True)", timeout=20)
    fails_at_once(mesh, "1 / rank; dist.all_reduce(y, group=both)")
    code = "y = torch.ones(1); dist.send(y, 1, both) if rank == 0 else dist.recv(y, 0, both); dist.barrier(both)"
    assert mesh.run(f"{code}; dist.all_reduce(y, group=both); y.item()", out=True).values() == [2, 2]
    check(mesh)


def test_a_checkpoint_is_saved_in_the_background_while_the_gpu_trains(mesh, tmp_path):
    mesh.run("import torch.distributed.checkpoint as dcp; dist.init_process_group('cpu:gloo,cuda:nccl')")
    for turn in range(3):
        mesh.run(f"saving = dcp.async_save({{'x': x.new_full((2,), {turn})}}, checkpoint_id='{tmp_path}/{turn}')")
        for _ in range(5):
            mesh.run("for _ in range(20): dist.all_reduce(x)")
        mesh.run("saving.result();")
    loaded = mesh.run(f"dcp.load({{'x': x}}, checkpoint_id='{tmp_path}/2'); x.tolist()", out=True)
    assert loaded.values() == [[2, 2]] * 2


def test_a_failure_on_the_gpu_spares_a_thread_with_a_gloo_group(mesh):
    mesh.run("""
import threading
go, side, y = threading.Event(), dist.new_group(backend="gloo"), torch.ones(1)
def add(): dist.all_reduce(y, group=side)
thread = threading.Thread(target=lambda: (add(), rank or go.wait(), add()))
thread.start()
while y.item() == 1: pass""")
    fails_at_once(mesh, "1 / rank; dist.all_reduce(x); x.tolist()")
    assert mesh.run("go.set(); thread.join(); y.item()", out=True).values() == [4, 4]
    check(mesh)


def test_a_torchrun_script_runs_twice(mesh):
    script = """
import os
from torch.distributed.device_mesh import init_device_mesh
gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", device_id=gpu)
total = torch.ones(1, device=gpu)
dist.all_reduce(total, group=init_device_mesh("cuda", (2, 1)).get_group(0))
dist.destroy_process_group()
total.item()"""
    for _ in range(2):
        assert mesh.run(script, out=True).values() == [2, 2]
    check(mesh)


def test_recoveries_do_not_fill_the_gpu(mesh):
    def used():
        check(mesh)
        return mesh.run("torch.cuda.memory_reserved(), __import__('psutil').Process().num_fds()", ranks=1, out=True)

    fails(mesh, "1 / rank\ndist.all_reduce(x); x.tolist()")
    memory, descriptors = used()
    for _ in range(5):
        fails(mesh, "1 / rank\ndist.all_reduce(x); x.tolist()")
        after = used()
    assert after[0] == memory
    assert after[1] < descriptors + 10


def test_running_out_of_memory_costs_no_memory(start):
    mesh = start(1)
    code = "def train():\n    held = torch.empty(2**30, device=device)\n    torch.empty(2**40, device=device)\ntrain()"
    assert "OutOfMemoryError" in fails(mesh, code)
    assert mesh.status()[0].gpu_bytes >= 2**32
    assert mesh.run("torch.cuda.memory_allocated()", ranks=0, out=True) < 2**20


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", [1, 2])
def test_training_survives_random_faults(mesh, seed):
    tally, _ = chaos.run(mesh, rounds=8, seed=seed)
    assert tally.total() == 8
