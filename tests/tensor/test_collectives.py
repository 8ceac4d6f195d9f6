import functools
import warnings

import pytest
import torch
import torch.distributed as dist

import monarch
from tests.tensor.support import assert_close, lists, local, per_rank, shards

REFERENCES = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
GROUPS = {"gpus": [[0, 1], [2, 3]], "hosts": [[0, 2], [1, 3]], (): [[0, 1, 2, 3]]}


def check_every_reduction(mesh, groups, dtype, device):
    with local():
        generator = torch.Generator().manual_seed(0)
        values = [torch.randint(4, (3, 2), generator=generator).to(dtype).t() for _ in range(len(mesh))]
        if dtype.is_floating_point:
            values[1][0, 0] = torch.nan
        x = per_rank([value.t() for value in values], mesh).to(device).t()
        is_exact = not (dtype.is_floating_point or dtype.is_complex)
        for reduction in [*REFERENCES, "stack"]:
            is_defined = {"avg": not is_exact, "min": not dtype.is_complex, "max": not dtype.is_complex}
            if not is_defined.get(reduction, is_exact or reduction[0] != "b"):
                with pytest.raises(TypeError, match="not defined"):
                    x.reduce((), reduction)
                continue
            for dims, members in groups.items():
                for scatter in [False, True] if dims else [False] * (reduction != "stack"):
                    expected = {}
                    for group in members:
                        for index, rank in enumerate(group):
                            parts = [values[each][index] if scatter else values[each] for each in group]
                            if reduction == "stack":
                                expected[rank] = torch.stack(parts)
                            else:
                                expected[rank] = functools.reduce(REFERENCES[reduction], parts)
                            if reduction == "avg":
                                expected[rank] = expected[rank] / len(group)
                    in_order = [expected[rank] for rank in range(len(mesh))]
                    if dims == "hosts":  # With others in one buffer.
                        _, result, _ = monarch.reduce([x[:, :1], x, x[:, :0]], dims, reduction, scatter)
                    else:
                        result = x.reduce(dims, reduction, scatter)
                    assert_close(shards(result), in_order, equal_nan=True)
        assert_close(shards(x), values, equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.int16, torch.bool, torch.complex64]
)
def test_every_reduction_matches_torch(mesh, dtype):
    check_every_reduction(mesh, GROUPS, dtype, "cpu")


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
def test_every_reduction_and_a_copy_with_nccl(spawn_procs, dtype):
    with spawn_procs(gpus=2).activate() as mesh:
        check_every_reduction(mesh, {"gpus": [[0, 1]]}, dtype, "cuda")
        x = (mesh.rank("gpus") + 1).cuda()
        assert monarch.remote(lambda x: x.device.index).call(x).get().values() == [0, 1]
        assert lists(x.slice_mesh(gpus=1).to_mesh(mesh.slice(gpus=0))) == [2]
        backend = monarch.remote(lambda x, group: group.name())
        assert backend.call(x, mesh.process_group("gpus")).get().values() == ["nccl"] * 2


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_reduce_through_gloo(spawn_procs):
    with spawn_procs(hosts=2, gpus=1).activate():
        x = torch.ones(2, device="cuda", requires_grad=True)
        (x * torch.tensor([1.0, 2.0], device="cuda")).sum().backward()
        assert lists(x.grad.reduce("hosts")) == [[2, 4]] * 2


def test_reducing_in_place_into_out_and_over_trees(mesh):
    x = torch.ones(2, 3) * mesh.rank("gpus")
    assert x[:, 1].reduce_("gpus", "max").shape == (2,)
    assert lists(x)[0] == [[0, 1, 0]] * 2
    out = torch.zeros(2, 2, 3)
    assert x.reduce("gpus", "stack", out=out) is out
    assert lists(out.sum((1, 2)))[0] == [2, 6]
    tree = {"a": torch.ones(()), "b": [torch.ones(0), None]}
    assert monarch.reduce_(tree, "hosts")["a"] is tree["a"]
    assert lists(monarch.reduce(tree, ("hosts", "gpus"))["a"]) == [8] * 4
    assert lists(mesh.slice(hosts=slice(1)).rank("gpus").reduce("hosts")) == [0, 1]


def test_reductions_refuse_what_they_cannot_do(mesh):
    x = torch.ones(3)
    for error, text, call in [
        (KeyError, "no dimension", lambda: x.reduce("nodes")),
        (ValueError, "not a reduction", lambda: x.reduce("gpus", "mean")),
        (TypeError, "first axis", lambda: x.reduce("gpus", scatter=True)),
        (ValueError, "one dimension", lambda: x.reduce((), "stack")),
        (ValueError, "in place", lambda: x.reduce_("gpus", scatter=True)),
        (NotImplementedError, "to_mesh", lambda: x.reduce("gpus", mesh=mesh)),
        (TypeError, "cannot be written", lambda: x.reduce("gpus", out=torch.ones(2, 3))),
        (TypeError, "REQUIRES_GRAD", lambda: torch.ones(1, requires_grad=True).reduce("gpus")),
        (TypeError, "generator", lambda: monarch.reduce_((each for each in [x]), "gpus")),
        (ValueError, "slice_mesh", lambda: x.to_mesh(mesh.slice(hosts=0))),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_to_mesh_matches_dimensions_by_name(mesh):
    first, second = mesh.slice(hosts=0), mesh.slice(hosts=1)
    x = (torch.arange(4).view(2, 2) + 10 * mesh.rank(())).t()
    with warnings.catch_warnings(action="error"):
        moved = x.slice_mesh(hosts=0).to_mesh(second)
        x.zero_()
        assert moved.mesh is second
        assert lists(moved) == [[[0, 2], [1, 3]], [[10, 12], [11, 13]]]
        side = monarch.Stream("side")
        assert monarch.to_mesh({"x": moved}, first, side)["x"].stream is side
        swapped = mesh.rename(hosts="a", gpus="b").rank(()).to_mesh(mesh.rename(hosts="b", gpus="a"))
        assert lists(swapped) == [0, 2, 1, 3]
        line = mesh.flatten("all")
        shifted = line.rank("all").slice_mesh(all=slice(3)).to_mesh(line.slice(all=slice(1, 4)))
        assert lists(shifted) == [0, 1, 2]
    with pytest.warns(UserWarning, match="broadcasts along"):
        (everywhere,) = monarch.to_mesh(monarch.slice_mesh([mesh.rank(())], hosts=1), mesh)
    assert lists(everywhere) == [2, 3, 2, 3]


def test_a_remote_function_gets_a_real_process_group(mesh):
    @monarch.remote(propagate=lambda x, *groups: x)
    def ring_then_sum(x, ring, across):
        received = torch.empty_like(x)
        sending = dist.isend(x, group=ring, group_dst=1 - ring.rank())
        dist.recv(received, group=ring, group_src=1 - ring.rank())
        sending.wait()
        dist.all_reduce(received, group=across)
        assert not dist.is_initialized()
        return received

    groups = mesh.process_group("gpus"), mesh.process_group("hosts")
    assert lists(ring_then_sum(mesh.rank(()), *groups)) == [4, 2, 4, 2]
    with pytest.raises(TypeError, match="every rank"):
        monarch.call_on_shard_and_fetch(ring_then_sum, mesh.rank(()), *groups)
