import os
import pickle
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist

import monarch
from monarch.actor import Actor, ActorError, SupervisionError, current_rank, endpoint
from monarch.runtime.future import in_thread
from tests.support import run_script, wait_until
from tests.tensor.support import fail, lists


def raises_bad_batch():
    return pytest.raises(monarch.RemoteException, match="ValueError: bad batch")


def test_an_error_poisons_only_what_depends_on_it(mesh):
    x, y = torch.ones(4), torch.ones(4)
    view = y[2:]
    bad = fail(x, rank=1)  # The line that issued it.
    y[:2] += bad[:2] * 2
    assert lists(x + 1) == [[2] * 4] * 4
    assert monarch.inspect(view).tolist() == [1, 1]
    with raises_bad_batch() as caught:
        monarch.inspect(view, hosts=0, gpus=1)
    message = str(caught.value)
    assert message.startswith("A remote function has failed asynchronously on rank 1")
    assert message.index("# The line that issued it.") < message.index('raise ValueError("bad " + "batch")')
    assert (caught.value.rank, type(caught.value.exception)) == (1, ValueError)

    y[:3].copy_(x[:3])
    with raises_bad_batch():
        lists(y)
    y.copy_(x * 5)
    assert lists(view) == [[5, 5]] * 4


def test_an_error_in_one_of_torchs_operators_names_its_line(mesh):
    table = torch.nn.Embedding(3, 2)
    rows = table(mesh.rank(()))
    rows.sum().backward()
    assert monarch.inspect(table.weight.grad).tolist() == [[1, 1], [0, 0], [0, 0]]
    with pytest.raises(monarch.RemoteException, match=r"(?s)rank 3.*rows = table.*IndexError"):
        lists(table.weight.grad)


def test_a_failed_tensor_may_feed_collectives(mesh):
    bad = fail(torch.ones(2), rank=1)
    reduced, moved = bad.reduce("gpus"), bad.slice_mesh(hosts=0).to_mesh(mesh.slice(hosts=1))
    with raises_bad_batch():
        monarch.inspect(reduced, hosts=0, gpus=0)
    with raises_bad_batch():
        monarch.inspect(moved, gpus=1)
    assert monarch.inspect(reduced, hosts=1, gpus=0).tolist() == [2, 2]
    assert monarch.inspect(moved, gpus=0).tolist() == [1, 1]
    spoiled, sound = monarch.reduce_([bad, torch.ones(1).reduce("gpus")], "hosts")
    assert lists(sound) == [[4]] * 4
    with raises_bad_batch():
        monarch.inspect(spoiled, hosts=1, gpus=1)


@pytest.mark.parametrize(
    ("instead", "text"),
    [
        (lambda x, group: 1 / 0, "ZeroDivisionError"),
        (lambda x, group: None, "rank 2 did not take part"),
        (lambda x, group: dist.barrier(group), "rank 2 called barrier"),
        (lambda x, group: dist.recv(x, 0, group), "waiting for each other"),
    ],
)
def test_a_function_that_leaves_a_collective_frees_the_others(mesh, instead, text):
    @monarch.remote(propagate=lambda x, group: x)
    def desert(x, group):
        if group.rank() == 2:
            instead(x, group)
        else:
            dist.all_reduce(x, group=group)
        return x

    result = desert(torch.ones(1), mesh.process_group(()))
    for gpus in range(2):
        with pytest.raises(monarch.RemoteException, match=text):
            monarch.inspect(result, hosts=1, gpus=gpus)
    assert lists(torch.ones(1).reduce(())) == [[4]] * 4


def test_a_failed_argument_fails_the_call_and_not_the_actor(mesh, shared_procs):
    class Summer(Actor):
        @endpoint(propagate=torch.sum)
        def sum(self, x):
            return x.sum()

    summers, bad = shared_procs.spawn("summers", Summer), fail(torch.ones(2), rank=2)
    with pytest.raises(ActorError, match=r"(?s)On rank 2.*bad batch"):
        summers.sum.call(bad).get()
    with raises_bad_batch():
        lists(summers.sum.rref(bad))
    assert lists(summers.sum.rref(torch.ones(2))) == [2] * 4
    summers.stop().get()


def test_exit_raises_an_error_that_nobody_fetched_once(own_mesh):
    seen = fail(torch.ones(1))
    with raises_bad_batch():
        monarch.inspect(seen)
    monarch.remote(lambda: 1 / current_rank().rank, propagate="inspect")()
    with pytest.raises(monarch.RemoteException, match=r"(?s)on rank 0.*ZeroDivisionError"):
        own_mesh.exit()
    own_mesh.exit()
    assert type(torch.ones(1)) is torch.Tensor
    with pytest.raises(RuntimeError, match="engine has ended"):
        seen + 1


def test_after_exit_the_procs_take_a_new_engine(spawn_procs):
    procs = spawn_procs(gpus=2)
    for _ in range(2):
        with procs.activate() as mesh:
            assert lists(torch.ones(1).reduce("gpus")) == [[2]] * 2
        mesh.exit()
    with procs.activate():
        x = torch.ones(1)
    procs.stop()
    with pytest.raises(RuntimeError, match="procs were stopped"):
        monarch.inspect(x)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_costs_only_what_needs_it(own_mesh, faults, victim):
    @monarch.remote(propagate=lambda x, group: x)
    def die(x, group):
        if group.rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(x.clone(), group=group)
        return x

    x = own_mesh.rank("gpus") + 1
    for lost in (die(x, own_mesh.process_group("gpus")), x.reduce("gpus")):
        with pytest.raises(SupervisionError, match=f"rank {victim} was killed by SIGKILL"):
            monarch.inspect(lost, gpus=1)
    with pytest.raises(SupervisionError, match="SIGKILL"):
        monarch.inspect(x, gpus=victim)
    assert faults.get(timeout=30).crashed_ranks == [victim]
    living = slice(1, 3) if victim == 0 else slice(0, 2)
    survivors = x.slice_mesh(gpus=living).to_mesh(own_mesh.slice(gpus=living))
    assert lists(survivors.reduce("gpus")) == [5 if victim == 0 else 3] * 2


def test_ctrl_c_at_any_moment_leaves_the_ranks_in_step(mesh):
    chance, count = random.Random(0), torch.zeros(1)
    part = mesh.slice(hosts=0).rank("gpus")

    def work():
        signal.setitimer(signal.ITIMER_VIRTUAL, chance.uniform(0.001, 0.005))
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            count.add_(1)
            part.neg()
            mesh.engine.outbox.flush()

    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(100):
            with pytest.raises(KeyboardInterrupt):
                work()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    ((first,), *_) = counts = lists(count)
    assert counts == [[first]] * 4
    # From another thread, which a lock that was left held would stop.
    assert in_thread(lambda: lists(count.reduce(())), "fetch").get(30) == [[4 * first]] * 4


def test_a_script_finishes_its_work_and_reports_what_nobody_fetched():
    result = run_script("""
        import torch, monarch
        from monarch.actor import local_proc_mesh, this_host

        with local_proc_mesh(gpus=2).activate() as inside:
            print("inside", monarch.inspect((inside.rank("gpus") + 1).reduce("gpus")))
        this_host().spawn_procs({"gpus": 2}).activate()
        torch.ones(2)[torch.tensor([5])]
        monarch.remote(print, propagate="inspect")("done", torch.ones(1))
    """)
    assert result.returncode == 0
    assert "inside tensor(3)" in result.stdout
    assert "done tensor([1.])" in result.stdout
    assert "nobody fetched it" in result.stderr
    assert "IndexError" in result.stderr


def test_the_ranks_free_the_tensors_of_a_client_that_has_ended(shared_procs):
    class Watcher(Actor):
        @endpoint
        def is_freed(self):
            return torch.left_behind() is None

    result = run_script(f"""
        import os, pickle, weakref, torch, monarch

        pickle.loads({pickle.dumps(shared_procs)!r}).activate()
        x = torch.ones(1)
        monarch.remote(lambda x: setattr(torch, "left_behind", weakref.ref(x.untyped_storage()))).call(x).get()
        os._exit(0)
    """)
    assert result.returncode == 0
    watchers = shared_procs.spawn("watchers", Watcher)
    wait_until(lambda: all(watchers.is_freed.call().get().values()))
    watchers.stop().get()
