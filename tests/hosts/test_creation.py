import asyncio
import os
import sys
import threading

import pytest
import torch

from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    ProcMesh,
    SupervisionError,
    context,
    current_rank,
    endpoint,
    local_proc_mesh,
    proc_mesh,
    this_host,
    this_proc,
)
from monarch.allocator import AllocConstraints, AllocSpec, LocalAllocator, ProcessAllocator
from monarch.runtime.dispatch import local_dispatcher
from monarch.runtime.node import local_node
from tests.support import wait_until

TWO = AllocSpec(AllocConstraints(), gpus=2)


def make_runner():
    """It travels by value, since importing this module imports torch."""

    class Runner(Actor):
        @endpoint
        def run(self, function, *args):
            return function(*args)

    return Runner


Runner = make_runner()


@pytest.fixture
def owned():
    meshes = []
    yield lambda procs: meshes.append(procs) or procs
    for stopped in [procs.stop() for procs in meshes]:
        stopped.get()


def run_on(procs, function, *args):
    return procs.spawn("runner", Runner).run.call(function, *args).get().values()


def test_proc_mesh_starts_processes_whose_torch_has_read_env(owned):
    procs = owned(proc_mesh(hosts=2, gpus=2, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}))
    assert (procs.get().sizes, procs.initialized.get()) == ({"hosts": 2, "gpus": 2}, True)
    assert len(set(run_on(procs, os.getpid)) - {os.getpid()}) == 4
    assert run_on(procs, lambda: torch.distributed.get_debug_level().name) == ["DETAIL"] * 4
    assert procs.slice(hosts=0, gpus=0).host_mesh.sizes == {}
    with pytest.raises(NotImplementedError, match="one proc"):
        _ = procs.host_mesh


def test_bootstrap_runs_before_torch_is_imported_though_it_uses_torch_and_tensors_are_waiting(owned, tmp_path):
    def bootstrap():
        import time

        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = ["INFO", "DETAIL"][current_rank().rank]
        torch.manual_seed(7)

    def report(tensor):
        return torch.distributed.get_debug_level().name, torch.initial_seed(), tensor.item()

    procs = owned(this_host().spawn_procs({"gpus": 2}, bootstrap=bootstrap, name="early"))
    ready, early = procs.initialized, procs.spawn("runner", Runner).run.call(report, torch.ones(1))
    assert not ready.done()
    (tmp_path / "go").touch()
    assert early.get().values() == [("INFO", 7, 1), ("DETAIL", 7, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize("through", ["env", "setup"])
def test_cuda_visible_devices_is_set_in_time(owned, through):
    options = {"env": {"CUDA_VISIBLE_DEVICES": ""}, "setup": lambda: os.environ.update(CUDA_VISIBLE_DEVICES="")}
    torch.zeros(1, device="cuda")
    assert run_on(owned(proc_mesh(gpus=1, **{through: options[through]})), lambda: torch.cuda.is_available()) == [False]


@pytest.mark.parametrize("allocator", [LocalAllocator(), ProcessAllocator()], ids=["inside", "processes"])
def test_setup_may_be_async_or_take_the_context_and_its_error_is_reported(owned, allocator):
    port, receiver = Channel.open()

    async def setup(context):
        await asyncio.sleep(0.05)
        port.send(dict(context.message_rank))

    procs = owned(ProcMesh.from_alloc(allocator.allocate(TWO), setup=setup))
    run_on(procs, port.send, "actor")
    seen = [receiver.recv().get() for _ in range(4)]
    assert sorted(map(str, seen)) == ["actor", "actor", "{'gpus': 0}", "{'gpus': 1}"]
    assert seen[0] != "actor"

    procs = owned(ProcMesh.from_alloc(allocator.allocate(TWO), setup=lambda: 1 / 0))
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        procs.initialized.get()
    with pytest.raises(SupervisionError, match=r"(?s)setup callback.*ZeroDivisionError"):
        run_on(procs, int)


def test_a_setup_that_fails_on_one_inside_proc_before_the_others_have_begun_is_reported(owned, monkeypatch):
    cast, groups = local_node().cast, local_dispatcher()._groups
    earlier = set(groups)

    def cast_slowly(kind, mesh_id, receivers, shared):
        first, second = receivers
        cast(kind, mesh_id, [first], shared)
        wait_until(lambda: any(groups[name].setup_error for name in set(groups) - earlier))
        cast(kind, mesh_id, [second], shared)

    with monkeypatch.context() as patch:
        patch.setattr(local_node(), "cast", cast_slowly)
        procs = owned(ProcMesh.from_alloc(LocalAllocator().allocate(TWO), setup=lambda: 1 / 0))
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        procs.initialized.get(30)


def test_a_proc_that_dies_while_starting_gives_its_exit_code_and_traceback(owned):
    broken = ProcessAllocator(sys.executable, ["-c", "raise ImportError('no such' + ' thing')"])
    with pytest.raises(SupervisionError, match=r"(?s)exited with code 1: Traceback.*no such thing"):
        owned(ProcMesh.from_alloc(broken.allocate(TWO))).initialized.get()
    with pytest.raises(SupervisionError, match=r"could not be started.*No such file.*no-such-python"):
        owned(ProcMesh.from_alloc(ProcessAllocator("no-such-python").allocate(TWO))).initialized.get()
    with pytest.raises(SupervisionError, match=r"(?s)killed by SIGABRT: .*line \d+ in <lambda>"):
        owned(proc_mesh(gpus=1, setup=lambda: os.abort())).initialized.get()


def test_a_process_allocator_runs_its_command_with_its_variables(owned):
    allocator = ProcessAllocator("env", ["FIRST=1", sys.executable, "-X", "utf8"], {"SECOND": "2"})
    alloc = allocator.allocate(AllocSpec(AllocConstraints({"any": "label"}), a=2, b=1)).get()
    with pytest.raises(ValueError, match="number of procs"):
        alloc.reshape({"c": 3})
    procs = owned(ProcMesh.from_alloc(alloc.reshape({"c": 2}), setup=lambda: None))
    assert procs.sizes == {"c": 2}
    assert run_on(procs, lambda: (os.environ["FIRST"] + os.environ["SECOND"], sys.flags.utf8_mode)) == [("12", 1)] * 2
    with pytest.raises(RuntimeError, match="already been used"):
        ProcMesh.from_alloc(alloc)


def test_local_procs_are_separate_places_in_this_process(owned):
    procs, other = local_proc_mesh(hosts=2, gpus=2), owned(local_proc_mesh())
    tensor = torch.arange(200_000)
    runners = procs.spawn("runners", Runner)
    assert (
        runners.run.call(lambda sent: (os.getpid(), sent.add_(1)[0].item()), tensor).get().values()
        == [(os.getpid(), 1)] * 4
    )
    assert len(set(runners.run.call(lambda: context().actor_instance.proc_id).get().values())) == 4
    child = runners.slice(hosts=1, gpus=1).run.call_one(lambda: this_proc().spawn("child", Runner)).get()
    procs.logging_option().get()
    procs.stop().get()
    for mesh in (runners, child, procs.spawn("late", Runner)):
        with pytest.raises(SupervisionError, match="stopped"):
            mesh.run.call(int).get()
    assert run_on(other, int) == [0] * max(1, torch.cuda.device_count())


@pytest.mark.parametrize("create", [proc_mesh, local_proc_mesh])
def test_async_with_stops_a_mesh_when_the_outermost_block_ends(create):
    async def use():
        async with await create(gpus=1) as procs:
            async with procs, create(gpus=1) as inner:
                runner = await procs.spawn("runner", Runner)
            assert await runner.run.call_one(int) == 0
        for stopped in (procs, inner):
            with pytest.raises(RuntimeError, match="`ProcMesh` has already been stopped"):
                await stopped.slice(gpus=0).spawn("late", Runner)
            with pytest.raises(RuntimeError, match="`ProcMesh` has already been stopped"):
                await stopped.__aenter__()

    asyncio.run(use())


def test_bad_options_are_refused_before_anything_starts():
    lock = threading.Lock()
    for options, error, message in [
        ({"env": {"THREADS": 4}}, TypeError, "strings"),
        ({"env": {"A=B": ""}}, ValueError, "cannot be an environment variable"),
        ({"setup": "text"}, TypeError, "must be a function"),
        ({"setup": lambda first, second: None}, TypeError, "no argument, or only the context"),
        ({"setup": lambda: lock}, TypeError, "cannot be pickled"),
        ({"hosts": 0}, ValueError, "at least 1"),
    ]:
        with pytest.raises(error, match=message):
            proc_mesh(gpus=1, **options)


@pytest.mark.parametrize(
    ("create", "example"),
    [
        (lambda: this_host().spawn_procs(4), "spawn_procs"),
        (lambda: ProcMesh.from_alloc(LocalAllocator()), "allocator.allocate"),
        (lambda: LocalAllocator().allocate({"gpus": 4}), "AllocSpec"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_answered_with_an_example(create, example):
    with pytest.raises(TypeError, match=example):
        create()
