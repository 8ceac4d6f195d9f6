"""Threads that communicate beside the cells, as that of `dcp.async_save` does."""

import pytest

from tests.collectives.test_groups import CHECK, OBJECTS, RIGHT, fails

SAVING = """
import threading, torch.distributed.checkpoint as dcp
class HeldWriter(dcp.FileSystemWriter):
    def write_data(self, *arguments):
        writing.set()
        if rank == 2: go.wait()
        return super().write_data(*arguments)
def save(folder, group):
    saving = dcp.async_save({"x": torch.arange(2.0)}, storage_writer=HeldWriter(folder), process_group=group)
    writing.wait()
    return saving
go, writing, side = threading.Event(), threading.Event(), dist.new_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
"""


@pytest.fixture
def mesh(start):
    mesh = start(4, backend="gloo")
    mesh.run(OBJECTS)
    return mesh


def test_a_thread_may_communicate_across_cells(mesh):
    mesh.run("""
go, side = threading.Event(), dist.new_group()
thread = threading.Thread(target=lambda: (rank or go.wait(), dist.all_reduce(x, group=side)))
thread.start()
""")
    mesh.run("time.sleep(0.2)")
    assert mesh.run("go.set(); thread.join(); x[0].item()", out=True).values() == [4] * 4


@pytest.mark.parametrize("before", ["dist.barrier()", "None"])
def test_a_thread_may_end_before_another_ranks_has_issued_its_last_collective(mesh, before):
    """As rank 0's does in `dcp.async_save`, which ends with a broadcast that rank 3 gets from another rank."""
    mesh.run(f"""
go, y = threading.Event(), torch.tensor([rank])
thread = threading.Thread(target=lambda: ({before}, rank == 3 and go.wait(), dist.broadcast(y, 0)))
thread.start()
""")
    mesh.run("thread.join()", ranks=0)
    assert mesh.run("go.set(); thread.join(); y.item()", out=True).values() == [0] * 4


def test_a_collective_that_a_thread_leaves_behind_fails_the_cell(mesh):
    code = "t = threading.Thread(target=lambda: dist.all_reduce(x, async_op=True)); t.start(); t.join()"
    mesh.run(code)
    assert "ranks 1-3 did not take part" in fails(mesh, code, ranks=0)
    assert mesh.run(CHECK, out=True).values() == RIGHT


@pytest.mark.parametrize(
    ("group", "failing"),
    [
        ("None", ["typo", "1 / rank", "time.sleep(999)"]),
        ("side", ["typo", "1 / rank; dist.barrier()", "1 / rank; model(x).backward()", "dist.recv(x, (rank + 1) % 4)"]),
    ],
    ids=["default", "side"],
)
def test_a_checkpoint_is_saved_whole_while_cells_fail(mesh, tmp_path, group, failing):
    mesh.run(f"{SAVING}\nsaving = save('{tmp_path}', {group})")
    for code in failing:
        fails(mesh, code, timeout=0.2 if "sleep" in code else None)
    mesh.run("go.set(); saving.result();")
    loaded = mesh.run(f"dcp.load({{'x': x}}, checkpoint_id='{tmp_path}', process_group={group}); x.tolist()", out=True)
    assert loaded.values() == [[0, 1]] * 4
    assert mesh.run(CHECK, out=True).values() == RIGHT


def test_a_save_that_loses_a_rank_raises_and_the_next_one_works(mesh, tmp_path):
    mesh.run(SAVING, setup=True)
    mesh.run(f"saving = save('{tmp_path}/lost', side)")
    fails(mesh, "__import__('os')._exit(1)", ranks=1)
    mesh.restart(ranks=1)
    assert "abandoned" in fails(mesh, "go.set(); saving.result()", ranks=[0, 2, 3])
    mesh.run(f"go.set(); save('{tmp_path}/whole', side).result();")
    assert [path.parent.name for path in tmp_path.glob("*/.metadata")] == ["whole"]


def test_threads_are_freed_when_a_rank_fails_before_it_starts_its_own(mesh):
    mesh.run("from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(1)")
    for _ in range(2):
        assert "ZeroDivisionError" in fails(mesh, "1 / rank; pool.submit(dist.barrier).result()")
        added = mesh.run("y = torch.ones(1); pool.submit(dist.all_reduce, y).result(); y.item()", out=True)
        assert added.values() == [4] * 4


def test_a_thread_whose_partners_were_abandoned_pairs_with_no_later_collective(mesh):
    mesh.run("from concurrent.futures import ThreadPoolExecutor; pool, go = ThreadPoolExecutor(1), threading.Event()")
    late = "adding = pool.submit(lambda: (rank == 3 and go.wait(), dist.all_reduce(torch.tensor([100]))))"
    fails(mesh, f"1 / rank; {late}; rank == 3 or adding.result()")
    assert "this thread is from before" in fails(mesh, "go.set(); adding.result()", ranks=3)
    assert mesh.run(CHECK, out=True).values() == RIGHT


def test_threads_that_a_failed_cell_fed_unequally_pair_with_no_later_work(mesh):
    serve = """
import queue
def serve(work, sums):
    while True:
        dist.all_reduce(y := work.get(), group=side)
        sums.put(y.item())
def feed():
    before = side.tracked.issued()
    work.put(torch.ones(1) * 100)
    while side.tracked.issued() == before: time.sleep(0.01)
work, sums = queue.Queue(), queue.Queue()
threading.Thread(target=serve, args=(work, sums), daemon=True).start()
work.put(torch.ones(1))
sums.get()"""
    mesh.run("side = dist.new_group()")
    assert mesh.run(serve, out=True).values() == [4] * 4
    mesh.run("feed()", ranks=[1, 2, 3])
    fails(mesh, "typo")
    mesh.run("feed()", ranks=0)
    assert mesh.run("sums.get()", out=True).values() == [400] * 4
    fails(mesh, "1 / rank; feed()")
    assert mesh.run(serve, out=True).values() == [4] * 4


def test_a_thread_that_waits_for_a_future_is_left_alone(mesh):
    """DDP waits that way."""
    mesh.run("""
from concurrent.futures import ThreadPoolExecutor
go, issued, side, y = threading.Event(), threading.Event(), dist.new_group(), torch.ones(1)
def add():
    dist.barrier(side)
    if rank == 3: issued.set(), go.wait()
    future = dist.all_reduce(y, group=side, async_op=True).get_future()
    issued.set()
    future.wait()
adding = ThreadPoolExecutor(1).submit(add)
issued.wait()""")
    mesh.run("threading.Event().wait(1)", ranks=0)
    fails(mesh, "1 / rank; dist.barrier()")
    assert mesh.run("go.set(); adding.result(); y.item()", out=True).values() == [4] * 4


ADDING = """
from concurrent.futures import ThreadPoolExecutor
go, side = threading.Event(), dist.new_group()
def add(value, before=int, after=int):
    y = torch.tensor([value])
    return ThreadPoolExecutor(1).submit(lambda: (before(), dist.all_reduce(y, group=side), after(), y.item())[-1])
"""


def test_a_thread_that_a_failed_cell_started_on_some_ranks_never_communicates(mesh):
    """Or its shards would go into the next checkpoint."""
    mesh.run(ADDING)
    fails(mesh, "1 / rank; late = add(100, before=go.wait)")
    assert "had not started it on every rank" in fails(mesh, "go.set(); late.result()", ranks=[1, 2, 3])
    assert mesh.run("add(1).result()", out=True).values() == [4] * 4


def test_a_thread_that_a_failed_cell_started_on_every_rank_goes_on(mesh):
    mesh.run(ADDING)
    fails(mesh, "late = add(1, before=go.wait)\nif rank == 1: threading.Thread(target=go.wait).start()\n1 / rank")
    assert mesh.run("go.set(); late.result()", out=True).values() == [4] * 4


def test_an_earlier_job_does_not_stand_in_for_one_that_a_failed_cell_never_started(mesh):
    mesh.run(f"{ADDING}\ndone = threading.Event(); add(1, after=lambda: (done.set(), rank or go.wait())); done.wait()")
    fails(mesh, "1 / rank; add(100)\nwhile side.tracked.issued() == 1: time.sleep(0.01)")
    assert mesh.run("go.set(); add(1).result()", out=True).values() == [4] * 4


@pytest.mark.parametrize(
    "running",
    ["t = threading.Thread(target=work); t.start(); t.join()", "ThreadPoolExecutor().submit(work).exception()"],
)
def test_threads_are_freed_when_that_of_one_rank_raises(mesh, running):
    mesh.run(f"{ADDING}\ndef work(): dist.barrier(side); 1 / rank; dist.barrier(side)")
    assert "rank 0 did not take part" in fails(mesh, running)
    assert mesh.run("add(1).result()", out=True).values() == [4] * 4


def test_a_pool_of_interpreters_works(start):
    code = "import concurrent.futures as f\nwith f.InterpreterPoolExecutor(1) as pool: x = pool.submit(abs, -1)"
    assert start(1).run(f"{code}\nx.result()", ranks=0, out=True) == 1
