"""Broken collectives are found from what the ranks issued, and never reach the next cell."""

import os
import signal

import pytest

from monarch.actor import Actor, current_rank, endpoint
from monarch.collectives import c10d_hooks
from monarch_kernel import MonarchError, RemoteError, use
from tests.support import wait_until

OBJECTS = """
import ctypes, threading, time
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
x, ops = torch.ones(2), torch.ops._c10d_functional
pair = dist.new_group([1, 3])
grid = init_device_mesh("cpu", (2, 2))
sharded = distribute_tensor(torch.arange(16.0).view(4, 4), grid, [Shard(0), Shard(1)])
"""
CHECK = """
total, partial, passed = torch.tensor([rank]), torch.tensor([rank]), torch.tensor([rank])
dist.all_reduce(total)
if rank in (1, 3): dist.all_reduce(partial, group=pair)
dist.send(passed, rank + 1) if rank % 2 == 0 else dist.recv(passed, rank - 1)
dist.barrier(dist.new_group())
total.item(), partial.item(), passed.item(), sharded.full_tensor().sum().item()
"""
RIGHT = [(6, 0, 0, 120), (6, 4, 0, 120), (6, 2, 2, 120), (6, 4, 2, 120)]
# As compiled code issues it, from C++ and past the group's Python methods.
BYPASS = "ops.wait_tensor(ops.all_gather_into_tensor_out(x, 4, '0', out=torch.empty(8)))"


@pytest.fixture
def mesh(start):
    mesh = start(4, backend="gloo")
    mesh.run(OBJECTS)
    return mesh


def fails(mesh, code, **options):
    with pytest.raises(RemoteError) as caught:
        mesh.run(code, **options)
    return caught.value.report


@pytest.mark.parametrize(
    "collective",
    [
        "dist.all_reduce(x)",
        "dist.broadcast(x, 0)",
        "dist.reduce(x, 1)",
        "dist.all_gather_object([None] * 4, rank)",
        "dist.all_gather_into_tensor(torch.empty(8), x)",
        "dist.reduce_scatter_tensor(x, torch.ones(8))",
        "dist.split_group(split_ranks=[[0, 1], [2, 3]])",
        "dist.all_to_all_single(torch.empty(4), torch.ones(4))",
        "dist.all_reduce(x, async_op=True).get_future().wait()",
        "dist.monitored_barrier()",
        "dist.new_group()",
        "dist.recv(x, 0)",
        "dist.send(x, 0)",
        "sharded.full_tensor().sum().item()",
        BYPASS,
    ],
)
def test_one_rank_raises_while_the_others_wait(mesh, collective):
    report = fails(mesh, f"1 / rank\n{collective}")
    assert report.startswith("[0] ")
    assert "ZeroDivisionError" in report
    assert report.count("Error") == 1
    assert "waited in" in report
    assert " on line 2: " in report
    assert mesh.run(CHECK, out=True).values() == RIGHT


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("if rank: dist.all_reduce(x)", "[1-3] waited in all_reduce on line 1"),
        ("if rank == 3: dist.all_reduce(x, group=pair)", "rank 1 did not take part"),
        ("if rank == 0: dist.recv(x)", "[0] waited in recv"),
        ("if rank == 0: work = dist.all_reduce(x, async_op=True)", "The cell left a collective"),
        ("if rank == 0: work = dist.isend(x, 1)", "The cell left a collective"),
        ("dist.recv(x, (rank + 1) % 4)", "waiting for each other"),
        ("dist.barrier(pair) if rank == 1 else dist.barrier()", "waiting for each other"),
        ("dist.barrier() if rank else dist.all_reduce(x)", "rank 0 called all_reduce while ranks 1-3 called barrier"),
        ("dist.new_group([0, 1] if rank else [0, 1, 2])", "could not complete"),
        ("if rank:\n  try: dist.all_reduce(x)\n  except RuntimeError: pass", "could not complete"),
        (
            "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))\n"
            "model(x).backward() if rank else dist.recv(x, 1)",
            "waiting for each other",
        ),
    ],
)
def test_ranks_that_are_out_of_step_without_any_error(mesh, code, message):
    assert message in fails(mesh, code)
    assert mesh.run(CHECK, out=True).values() == RIGHT


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("dist.all_reduce(torch.ones(1000 if rank else 1))", "all_reduce on 1,000 x torch.float32"),
        ("dist.all_reduce(x if rank else x.int())", "all_reduce on 2 x torch.int32"),
        ("dist.gather(torch.ones(9) if rank else x, None if rank else [x] * 4)", "gather on 9 x"),
        ("dist.scatter(torch.ones(1) if rank else x, None if rank else [x] * 4)", "scatter on 1 x"),
        ("y = torch.ones(8 if rank else 4); dist.all_to_all_single(y.clone(), y)", "all_to_all on 8 x"),
        (
            "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))\n"
            "for _ in range(3 + rank): model(x).backward()\ndist.all_reduce(x)",
            "The ranks are out of step",
        ),
        ("try:\n  assert rank, 'the real one'\n  dist.all_reduce(x)\nfinally: dist.barrier()", "the real one"),
    ],
)
def test_unequal_collectives_kill_no_rank_and_hide_no_error(mesh, code, message):
    assert message in fails(mesh, code)
    assert mesh.run(CHECK, out=True).values() == RIGHT


def test_parts_that_may_be_uneven_are_not_taken_for_a_mismatch(mesh):
    code = "y = torch.zeros(10); dist.all_to_all_single(y, torch.ones(4 * (rank + 1)), [1, 2, 3, 4], [rank + 1] * 4)"
    assert mesh.run(f"{code}; y.sum().item()", out=True).values() == [10] * 4


def test_the_board_compares_what_each_rank_gives_to_gather_single(mesh):
    """Only NCCL has it, so gloo's refusal shows that the board let it pass. A post stands in for an earlier rank."""
    mesh.run("group = dist.group.WORLD.tracked")
    mesh.run("group._board.post(group.issued() + 1, 'gather', (x.new_empty(0), x))", ranks=1)
    assert "does not support gather_single" in fails(mesh, "dist.gather_single(x, x.new_empty(8))", ranks=0)
    for name in ("gather_single", "gather_into_tensor"):
        mesh.run("group._board.post(group.issued() + 1, 'gather', (x.new_empty(0), x))", ranks=1)
        assert "gather on 9 x" in fails(mesh, f"dist.{name}(x.new_ones(9), x.new_empty(36))", ranks=0)
    assert mesh.run(CHECK, out=True).values() == RIGHT


def test_split_groups_keep_their_order_and_outlast_a_failure_and_a_rank(mesh):
    split = """
part = dist.split_group(split_ranks=[[3, 0, 2]])
inner = dist.split_group(part, [[2, 0], [1]]) if rank != 1 else None"""
    code = "y = torch.tensor([rank]); rank == 1 or dist.broadcast(y, group=inner, group_src=0); y.item()"
    mesh.run(split, setup=True)
    assert mesh.run("dist.get_rank(part)", out=True).values() == [1, -1, 2, 0]
    assert "[3] waited in broadcast" in fails(mesh, f"1 / (rank - 2); {code}")
    assert mesh.run(code, out=True).values() == [0, 1, 2, 2]
    assert mesh.run(CHECK, out=True).values() == RIGHT
    mesh.restart(ranks=2)
    assert mesh.run(code, out=True).values() == [0, 1, 2, 2]


def test_a_default_group_that_is_bound_to_a_device_as_nccls_is_needs_no_rank_outside_a_subgroup(mesh):
    mesh.run("dist.group.WORLD.bound_device_id = torch.device('cpu', 0); late = dist.new_group([1, 3])")
    mesh.run("dist.barrier(dist.new_group([1, 3]))", ranks="1,3")
    assert mesh.run("late.bound_device_id", ranks=1, out=True) is None
    assert mesh.run(CHECK, out=True).values() == RIGHT


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("dist.shrink_group([3])", "shrink_group would change the members"),
        ("dist.distributed_c10d._reconfigure(1, [])", "reconfigure would change the members"),
        *((f"dist.split_group(split_ranks={bad})", "0 to 3") for bad in ([], [[]], [[4]], [[-1]], [[0, 1], [1, 2]])),
    ],
)
def test_a_group_keeps_its_members(start, code, message):
    assert message in fails(start(4, backend="gloo"), code)


def test_torchs_flight_recorder_and_nan_check_see_each_connection(start):
    mesh = start(2, backend="gloo", env={"TORCH_DIST_NAN_CHECK": "1"})
    code = """
import pickle
dist.all_reduce(torch.ones({0}))
entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
[each["profiling_name"] for each in entries if each["input_sizes"] == [[{0}]]]"""
    for size in (5, 7):
        assert mesh.run(code.format(size), out=True).values() == [["gloo:all_reduce"]] * 2
        assert "NaN" in fails(mesh, "dist.all_reduce(torch.tensor([float('nan') if rank else 1.0]))")


def test_arguments_that_torch_refuses_leave_no_trace(mesh):
    fails(mesh, "dist.all_gather_into_tensor(torch.empty(3), x)")
    assert mesh.run(CHECK, out=True).values() == RIGHT


def test_an_idle_ranks_death_leaves_a_cell_on_other_ranks_alone(mesh, tmp_path):
    step = f"done += os.path.exists('{tmp_path}/go'); dist.all_reduce(done, group=pair)"
    loop = f"done = torch.zeros(1)\nwhile not done: {step}"
    mesh.run(f"import os\n{loop}", ranks="1,3", background=True)
    os.kill(mesh.status()[0].pid, signal.SIGKILL)
    wait_until(lambda: mesh.status()[0].state.startswith("dead"))
    (tmp_path / "go").touch()
    mesh.wait()


def test_a_death_while_the_groups_reconnect_blocks_no_survivor(mesh):
    mesh.run("import os; dist.group.WORLD.tracked.connect_again = lambda *_: os._exit(1)", ranks=2)
    with pytest.raises(MonarchError, match="could not join the others"):
        mesh.restart(ranks=0)
    assert mesh.run("x.sum().item()", ranks="1,3", out=True).values() == [2, 2]
    mesh.restart(ranks=2)
    assert mesh.run("y = torch.ones(1); dist.all_reduce(y); y.item()", out=True).values() == [4] * 4


def test_an_error_while_the_groups_reconnect_blocks_no_other_rank(mesh):
    mesh.run("dist.group.WORLD.tracked.connect_again = lambda *_: torch.ones(1).view(2)", ranks=2)
    assert "could not be recovered" in fails(mesh, "1 / rank; dist.all_reduce(x)")
    mesh.restart(ranks=2)
    assert mesh.run("y = torch.ones(1); dist.all_reduce(y); y.item()", out=True).values() == [4] * 4


def test_setup_cells_replay_in_the_order_that_they_last_ran(mesh):
    for value in (1, 2, 1):
        mesh.run(f"lr = {value}", setup=True)
    mesh.restart(ranks=1)
    assert mesh.pull("lr").values() == [1] * 4


def test_a_collective_on_some_ranks_only(mesh):
    assert "ranks 2-3 did not take part" in fails(mesh, "dist.all_reduce(x)", ranks="0-1")
    mesh.run("dist.all_reduce(x, group=pair); dist.new_group([1, 3])", ranks="1,3")
    assert mesh.run(CHECK, out=True).values() == RIGHT


@pytest.mark.parametrize(
    "code",
    [
        "if rank == 0: time.sleep(1.5)\ndist.all_reduce(x)",
        "if rank == 0: ctypes.PyDLL(None).usleep(1_500_000)\ndist.all_reduce(x)",
        "work = dist.all_reduce(x, async_op=True) if rank else time.sleep(1)\n"
        "time.sleep(1.2) if rank else dist.all_reduce(x)",
        "if rank == 0: [dist.recv(x) for _ in range(3)]\nelse: time.sleep(rank / 2); dist.send(x, 0)",
        "if rank == 0: time.sleep(1)\ndist.monitored_barrier(); dist.barrier()",
        "ops = [dist.P2POp(dist.isend, x, (rank + 1) % 4), dist.P2POp(dist.irecv, x.clone(), (rank - 1) % 4)]\n"
        "for work in dist.batch_isend_irecv(ops): work.wait(); work.wait()",
        "with torch.inference_mode(): dist.reduce_scatter_tensor(torch.empty(2), torch.ones(8))",
        "doomed = dist.new_group(); dist.barrier(doomed); dist.destroy_process_group(doomed)",
        BYPASS,
    ],
)
def test_slow_and_unusual_ranks_are_healthy(mesh, code):
    mesh.run(code)
    assert mesh.run(CHECK, out=True).values() == RIGHT


def test_a_timeout_of_the_users_breaks_nothing_for_long(mesh):
    code = "import datetime\nif rank: dist.irecv(x, 0).wait(datetime.timedelta(milliseconds=50))\nelse: time.sleep(0.5)"
    assert "Timed out" in fails(mesh, code)
    assert mesh.run(CHECK, out=True).values() == RIGHT


def test_a_bad_argument_to_a_wait_is_raised(mesh):
    assert "TypeError" in fails(mesh, "dist.all_reduce(x.clone(), async_op=True).wait(timeout='5')", timeout=20)
    assert mesh.run(CHECK, out=True).values() == RIGHT


@pytest.mark.parametrize("hooks", ["SWAPPING", "COUNTING"])
def test_where_torch_lacks_a_hook_groups_are_replaced_and_stale_ones_raise(start, spawn_procs, hooks):
    class Remover(Actor):
        @endpoint
        def remove(self):
            from monarch.collectives import c10d_hooks

            setattr(c10d_hooks, hooks, ("c10d.gone",))

    procs = spawn_procs(gpus=4)
    procs.spawn("remover", Remover).remove.call().get()
    mesh = use(procs)
    mesh.run(f"{OBJECTS}\nold = dist.group.WORLD")
    assert "default group was replaced" in fails(mesh, "1 / rank; dist.all_reduce(x)")
    assert mesh.run("y = torch.ones(1); dist.all_reduce(y); dist.new_group(); y.item()", out=True).values() == [4] * 4
    # Every rank closes its connections, and gloo's words depend on which end was first.
    with pytest.raises(RemoteError, match="given up" if hooks == "SWAPPING" else "pair closure|by peer"):
        mesh.run("old.allreduce([x]).wait()", ranks=1)
    fails(mesh, "sharded.full_tensor()")


def test_groups_outlast_the_backends_that_torch_can_swap(start):
    mesh = start(2, backend="gloo")
    mesh.run(f"dist.group.WORLD.tracked._swaps = {c10d_hooks.MOST_SWAPS - 1}")
    for _ in range(3):
        fails(mesh, "1 / rank; dist.barrier()")
        assert mesh.run("x = torch.ones(1); dist.all_reduce(x); x.item()", out=True).values() == [2, 2]


def test_a_group_that_the_user_made_before_is_recovered_as_nccls_are(start, spawn_procs, tmp_path):
    class Joiner(Actor):
        @endpoint
        def join(self):
            import torch.distributed as dist

            dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=current_rank().rank, world_size=2)

    procs = spawn_procs(gpus=2)
    procs.spawn("joiner", Joiner).join.call().get()
    mesh = use(procs)
    mesh.run("dist.monitored_barrier(); dist.barrier()")
    for waiting in ("dist.all_reduce(torch.ones(1))", "dist.recv(torch.ones(1), 0)", "dist.monitored_barrier()"):
        assert "[1] waited in" in fails(mesh, f"1 / rank; {waiting}")
        assert mesh.run("x = torch.ones(1); dist.all_reduce(x); x.item()", out=True).values() == [2, 2]


def test_a_failure_within_a_batch_swallows_no_later_operation(mesh):
    fails(mesh, "with dist._coalescing_manager(): 1 / 0")
    assert mesh.run(CHECK, out=True).values() == RIGHT


def test_a_send_that_torch_refuses_is_not_counted_on_nccls_path(mesh):
    """An empty list takes that path without a GPU. If the send counted, the cell would fail as unmatched."""
    code = (
        "try:\n    dist.group.WORLD.tracked.nccl_point_to_point('send', [], rank, 0)\nexcept Exception:\n    x = None"
    )
    mesh.run(code)
    assert mesh.run("x", out=True).values() == [None] * 4


def test_a_batch_that_fails_as_it_is_issued_is_ended(start):
    """torch has by then forgotten it. gloo has no such batches, so torch's fake backend stands in for NCCL."""
    mesh = start(1, backend="none")
    code = """
from monarch.collectives.c10d_hooks import is_in_batch
import torch.testing._internal.distributed.fake_pg
dist.init_process_group("fake")
try:
    with dist._coalescing_manager(device=torch.device("cpu")):
        dist.all_reduce(torch.ones(1))
        dist.all_gather_into_tensor(torch.ones(1), torch.ones(1))
finally:
    was_open = is_in_batch(group := dist.group.WORLD)"""
    assert "mixed types" in fails(mesh, code)
    assert mesh.run("was_open, is_in_batch(group)", out=True).values() == [(True, False)]


def test_the_ranks_agree_on_the_default_group_after_a_failure(start):
    """A script that asks for another backend gets a second group of all ranks as its default."""
    mesh = start(2, backend="gloo")
    choose = "dist.distributed_c10d._update_default_pg(dist.new_group(group_desc='default_pg'))"
    facts = "dist.barrier(); dist.group.WORLD.group_name, dist.group.WORLD.group_desc"
    mesh.run(choose)
    mesh.restart(ranks=1)
    assert mesh.run(facts, out=True).values() == [("1", "default_pg")] * 2
    fails(mesh, "1 / rank; dist.destroy_process_group()")
    assert mesh.run(facts, out=True).values() == [("0", "default_pg")] * 2
