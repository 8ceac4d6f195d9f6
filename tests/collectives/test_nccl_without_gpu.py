"""torch's real NCCL backends, as far as they go without a GPU. With `lazy_init` they need none until they send."""

import pytest
import torch.distributed as dist

from monarch.collectives.work import is_caused_by_others
from tests.collectives.test_groups import fails

needs_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="this build of torch has no NCCL")

PRELUDE = """
import contextlib, ctypes
from monarch.collectives import c10d_hooks, stamps, world
c10d_hooks.warm_up = lambda backends: None
gpu, x, (ours,) = torch.device("cuda", 0), torch.ones(1), stamps.instances(world.World)

def kept(backend):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))  # Without a driver, freeing one ends the process.
    return backend

def idle_options(switch="lazy_init"):
    options = dist.ProcessGroupNCCL.Options()
    setattr(options, switch, True)
    return options

def new(backend, ranks=None):
    group = dist.new_group(ranks, backend=backend, pg_options=idle_options(), device_id=gpu)
    return group if group == dist.GroupMember.NON_GROUP_MEMBER else kept(group)
"""
# Under the CPU's name, so that operations reach it. Until it is reconfigured, it refuses each.
REFUSING = """
from monarch.collectives.group import Group
backend = kept(dist.ProcessGroupNCCL(dist.HashStore(), rank, 2, idle_options("enable_reconfigure")))
handle = kept(dist.ProcessGroup(rank, 2))
handle._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.NCCL, backend)
handle._set_group_name("refusing")
ours._track(group := Group(c10d_hooks.GroupSpec("refusing", (0, 1), "nccl", None, False), rank, handle, ours.activity))
"""


@pytest.fixture
def mesh(start):
    mesh = start(2, backend="gloo")
    mesh.run(PRELUDE)
    return mesh


@needs_nccl
@pytest.mark.parametrize("name", ["nccl", "nccl2", "nccl-lazy"])
def test_each_name_gives_a_tracked_group_of_one_class(mesh, name):
    mesh.run(f"group = new({name!r}, [1])")
    facts = "dist.get_backend(group), c10d_hooks._is_nccl(group._get_backend(gpu)), ours.find(group).issued()"
    assert mesh.run(facts, ranks=1, out=True) == (name, True, 0)


@needs_nccl
def test_a_lazy_group_from_before_the_mesh_is_left_alone(mesh):
    code = """
options = dict(backend_options=idle_options(), timeout=c10d_hooks.PATIENCE, device_id=gpu)
group = kept(ours._torch_create(2, rank, [0, 1], "nccl-lazy", dist.HashStore(), "old", **options)[0])
dist.distributed_c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
ours.adopt_others(), ours.find(group)"""
    assert mesh.run(code, out=True).values() == [(None, None)] * 2


@needs_nccl
def test_the_gloo_half_of_a_mixed_group_raises_no_false_alarm(mesh):
    code = """
both = new("cpu:gloo,cuda:nccl")
dist.all_reduce(x, group=both)
dist.send(x, 1, both) if rank == 0 else dist.recv(x, 0, both)
dist.monitored_barrier(both)
dist.all_gather([x.clone(), x.clone()], x, both)
x.item(), {key.tag: count for key, count in ours.find(both).counts().items()}"""
    assert mesh.run(code, out=True).values() == [(2, {1: 2})] * 2


@needs_nccl
def test_a_new_connection_meets_under_torchs_keys_on_the_same_gpu(mesh):
    """As a replaced rank has torch create the group, the two must agree."""
    code = """
group, make = new("nccl"), c10d_hooks._new_nccl
def idle(store, rank, size, options, gpu):
    global keys
    keys, options.lazy_init = store, True
    return kept(make(store, rank, size, options, gpu))
c10d_hooks._new_nccl, store, old = idle, dist.HashStore(), group._get_backend(gpu)
made = ours.find(group).connect_again(store)
keys.set("key", "")
c10d_hooks.swap_backends(group, made, 0)
def facts(each): return each.rank(), each.bound_device_id, each.options.group_name, each.options.global_ranks_in_group
now = group._get_backend(gpu)
now is made["cuda"], facts(now) == facts(old), store.check([f"{group.group_name}//cuda//key"])"""
    assert mesh.run(code, out=True).values() == [(True, True, True)] * 2


@needs_nccl
def test_destroying_a_group_waits_for_its_members_where_it_can_be_released(mesh):
    mesh.run("first, second = new('nccl'), new('nccl'); dist.destroy_process_group(first)")
    mesh.run("c10d_hooks.close_backends = lambda backends: None")  # An abort needs a driver.
    assert "[1] waited in destroy_process_group" in fails(mesh, "1 / rank; dist.destroy_process_group(second)")


@needs_nccl
def test_a_collective_that_nccl_counts_and_then_refuses_is_not_in_the_ledger(mesh):
    mesh.run(REFUSING)
    code = """
options = dist.BarrierOptions(); options.device = x.device
with contextlib.suppress(RuntimeError): handle.barrier(options)
c10d_hooks.operations_issued(backend), group.issued()"""
    assert mesh.run(code, ranks=0, out=True) == (1, 0)


@needs_nccl
def test_the_sends_of_a_batch_count_until_it_is_refused(mesh):
    mesh.run(REFUSING)
    code = """
class AsIfOnGpu(torch.Tensor): is_cuda = True
handle._start_coalescing(x.device)
handle.send([x.as_subclass(AsIfOnGpu)], 1, 0)
def sent(): return sum(count for key, count in ours.ledger().counts.items() if key.kind == "send")
before = sent()
with contextlib.suppress(RuntimeError): handle._end_coalescing(x.device)
before, sent(), c10d_hooks.operations_issued(backend)"""
    assert mesh.run(code, ranks=0, out=True) == (1, 0, 0)


@needs_nccl
def test_a_backend_in_error_asks_for_a_recovery(mesh):
    mesh.run(REFUSING)
    code = """
before = ours.ledger()
with contextlib.suppress(RuntimeError): backend.abort()
after = ours.ledger()
del ours.groups["refusing"]
before.is_broken, after.is_broken, after.broken_groups"""
    assert mesh.run(code, ranks=0, out=True) == (False, True, {"refusing"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NCCL communicator was aborted after a previous error", True),
        ("NCCL operation failed", True),
        ("NCCL Async Error: remote process exited or there was a network error", True),
        ("NCCL operation timed out", False),
        ("Cannot use ReduceOp.BAND with NCCL", False),
    ],
)
def test_which_of_nccls_errors_are_another_ranks_doing(text, expected):
    assert is_caused_by_others(RuntimeError(text)) == expected


@needs_nccl
def test_a_barrier_does_not_pair_with_another_collective(mesh):
    mesh.run("both, options = new('cpu:gloo,cuda:nccl'), dist.BarrierOptions(); options.device = x.device")
    mesh.run("theirs = ours.find(both)._board; rank and theirs.post(3, 'all_reduce', ([x],))")
    code = "try: both.barrier(options)\nexcept RuntimeError as error: said = str(error)"
    said = mesh.run(f"{code}\nours.activity.waits.has_failed = False; said", ranks=0, out=True)
    assert "this one called barrier, where rank 1 called all_reduce on 1 x torch.float32" in said
