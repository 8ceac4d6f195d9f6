import copy
import io
import operator
import os
import random
import threading
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import monarch
from monarch.actor import Actor, endpoint
from monarch.hosts import limits
from tests.support import wait_until
from tests.tensor.support import assert_close, lists, local, per_rank, shards


def test_operations_run_on_every_rank_and_the_client_holds_no_values(mesh):
    x = torch.arange(3.0) + mesh.rank(("hosts", "gpus"))
    assert isinstance(x, monarch.Tensor)
    assert (x.shape, x.dtype, x.mesh, x.stream) == ((3,), torch.float32, mesh, monarch.get_active_stream())
    assert lists(x) == [[rank, rank + 1, rank + 2] for rank in range(4)]
    assert f"{x}" == "monarch.Tensor(shape=(3,), dtype=torch.float32, mesh=DeviceMesh({hosts: 2, gpus: 2}))"
    for read in (x[0].item, x.tolist, x.numpy, lambda: bool(x[0]), lambda: f"{x[0]:.2f}", lambda: x.apply_(abs)):
        with pytest.raises(RuntimeError, match=r"monarch\.inspect"):
            read()
    with pytest.raises(TypeError, match=r"monarch\.inspect"):
        torch.save(x, io.BytesIO())
    with pytest.raises(RuntimeError, match="only the ranks have"):
        x[x > 1]
    with pytest.raises(RuntimeError, match=r"reduction dim|inconsistent"):
        torch.ones(2, 3) @ torch.ones(2, 3)


def test_ranks_and_tables(mesh, shared_procs):
    assert lists(mesh.rank(("gpus", "hosts"))) == [0, 2, 1, 3]
    assert {name: lists(each) for name, each in shared_procs.rank_tensors().items()} == {
        "hosts": [0, 0, 1, 1],
        "gpus": [0, 1, 0, 1],
    }
    assert lists(shared_procs.slice(gpus=1).rank_tensor("hosts")) == [0, 1]
    assert shared_procs.slice(gpus=1).to_table() == "hosts  rank\n    0     1\n    1     3"


def test_ranks_share_the_cores(mesh):
    assert set(monarch.remote(torch.get_num_threads).call().get().values()) == {
        int(os.environ.get("OMP_NUM_THREADS", max(1, limits.cpu_count() // 4)))
    }


def test_activation_nests_and_a_tensor_stays_on_its_mesh(shared_procs):
    first, second = shared_procs.slice(hosts=0), shared_procs.slice(hosts=1)
    with first.activate() as mesh:
        x = torch.ones(3, requires_grad=True)
        with local():
            assert type(torch.ones(1)) is torch.Tensor
            with pytest.raises(ValueError, match="No mesh is active"):
                monarch.get_active_mesh()
        assert monarch.get_active_mesh() is mesh
    with second.activate():
        y = torch.where(x > 0, x, 0.0)[[0, 2]][1:]  # These make tensors within torch, and so does their backward.
        y.sum().backward()
        with pytest.raises(TypeError, match=r"Incorrect arguments to monarch operation.*WRONG_MESH"):
            x + torch.ones(3)
    with pytest.raises(TypeError, match="LOCAL_TENSOR"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="LOCAL_TENSOR"):
        torch.ones(()).add_(x.detach()[0])
    assert lists(x.grad + torch.tensor(1.0)) == [[1, 1, 2]] * 2

    first.activate()
    first.activate()
    assert torch.ones(1).mesh is mesh
    mesh.deactivate()
    assert type(torch.ones(1)) is torch.Tensor


def test_fetching(mesh):
    x = mesh.rank(()) * torch.ones(300, 300)
    tree = monarch.inspect({"rows": [x[0, :2], x.t()[1:]], "name": "x", "whole": x}, hosts=1, gpus=0)
    assert (tree["rows"][0].tolist(), tree["rows"][1].sum().item(), tree["name"]) == ([2, 2], 2 * 299 * 300, "x")
    assert type(tree["whole"]) is torch.Tensor
    model = monarch.inspect(nn.Linear(2, 2))
    assert type(model.weight) is nn.Parameter
    for coordinates, error in [({"hosts": 1}, ValueError), ({"hosts": 0, "gpus": 0, "x": 0}, KeyError)]:
        with pytest.raises(error):
            monarch.fetch_shard(x, **coordinates)
    with pytest.raises(IndexError):
        monarch.fetch_shard(x, {"hosts": 2, "gpus": 0})


def test_replies_and_files_stay_local_while_a_mesh_is_active(mesh, shared_procs):
    class Maker(Actor):
        @endpoint
        def make(self):
            return torch.ones(2), nn.Linear(2, 2)

    maker = shared_procs.slice(hosts=0, gpus=0).spawn("maker", Maker)
    ones, theirs = maker.make.call_one().get()
    maker.stop().get()
    assert (type(ones), type(theirs.weight)) == (torch.Tensor, nn.Parameter)
    torch.save(theirs.state_dict(), file := io.BytesIO())
    model = nn.Linear(2, 2)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert lists(model.weight) == [theirs.weight.tolist()] * 4
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ones), shuffle=True)
    assert [batch.tolist() for (batch,) in batches] == [[1], [1]]


def random_step(pool, chance):
    """Returns a function that changes a list of tensors. Many of them raise, and must then do so everywhere."""
    i, j, k = (chance.randrange(len(pool)) for _ in range(3))
    d, e = (chance.randrange(max(1, pool[i].dim())) for _ in range(2))
    n, number = chance.randrange(3), chance.choice([2, -1, 0.5, -0.0, 3.0, True])
    dtype = chance.choice([torch.float64, torch.float32, torch.int64])

    def assign(p, index, value):
        p[i][index] = value

    def set_data(p):
        p[i].data = p[j].to(p[i].dtype)

    return chance.choice(
        [
            lambda p: p[i] + p[j],
            lambda p: p[i] * number,
            lambda p: torch.add(p[i], p[i].flip(d), alpha=n),
            lambda p: p[i].sum(d, keepdim=bool(n)),
            lambda p: p[i].cumsum(d),
            lambda p: p[i].sort(dim=d, stable=True),
            lambda p: torch.cat([p[i], p[i]], d),
            lambda p: torch.where(p[i] > n, p[i], number),
            lambda p: p[i].to(dtype),
            lambda p: p[i].clone(),
            lambda p: p[i][[0, -1]],
            lambda p: torch.full_like(p[i], number),
            lambda p: torch.tensor(number),
            lambda p: torch.arange(6, dtype=dtype).view(2, 3),
            # Views, and operations that give one when they can.
            lambda p: p[i].transpose(d, e),
            lambda p: p[i].select(d, n),
            lambda p: p[i][..., n::2],
            lambda p: p[i].narrow(d, n, 1),
            lambda p: p[i].unsqueeze(d),
            lambda p: p[i].diagonal(),
            lambda p: p[i].unbind(d)[:2],
            lambda p: p[i].chunk(2, d),
            lambda p: p[i].detach(),
            lambda p: p[i].view(-1),
            lambda p: p[i].reshape(-1, 2),
            lambda p: p[i].contiguous(),
            lambda p: p[i].expand(2, *p[i].shape) + 1,
            # In place.
            lambda p: p[i].add_(number),
            lambda p: p[i].mul_(p[j].clone()),
            lambda p: p[i].neg_(),
            lambda p: p[i].clamp_(-9, 9),
            lambda p: p[i].zero_(),
            lambda p: p[i].fill_(n),
            lambda p: p[i].copy_(p[j].clone()),
            lambda p: p[i].masked_fill_(p[i] > n, number),
            lambda p: torch._foreach_add_([p[i], p[j]], n),
            lambda p: assign(p, n, number),
            lambda p: assign(p, p[i] < n if p[i].dim() else ..., 7),
            lambda p: assign(p, (..., slice(n)), p[k].sum()),
            lambda p: torch.mul(p[i], 2, out=p[i].new_empty(0)),
            lambda p: torch.neg(p[i].clone(), out=p[i]),
            lambda p: p[i].transpose_(d, e),
            lambda p: p[i].unsqueeze_(d),
            lambda p: p[i].squeeze_(),
            set_data,
        ]
    )


def run_step(step, pool):
    result = step(pool)
    pool += [] if result is None else list(result) if isinstance(result, tuple | list) else [result]


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_random_programs_match_plain_torch(shared_procs, seed):
    chance, mesh = random.Random(seed), monarch.spawn_tensor_engine(shared_procs.slice(hosts=seed % 2))
    generator = torch.Generator().manual_seed(seed)
    shapes = [(3, 4), (2, 3, 4), (4,)]
    plain = [[torch.randint(-5, 6, shape, generator=generator).double() for shape in shapes] for _ in range(2)]
    pool = [per_rank(list(values), mesh).clone() for values in zip(*plain, strict=True)]
    for _ in range(40):
        step = random_step(plain[0], chance)
        try:
            run_step(step, copy.deepcopy(plain[0]))
        except RuntimeError, IndexError:
            continue
        for each in plain:
            run_step(step, each)
        with mesh.activate():
            run_step(step, pool)
        if chance.random() < 0.3 and len(pool) > 2:
            dropped = chance.randrange(len(pool))
            for each in (pool, *plain):
                del each[dropped]
    assert [tensor.shape for tensor in pool] == [tensor.shape for tensor in plain[0]]
    assert_close(shards(pool, mesh), plain, rtol=0, atol=0, equal_nan=True)


def test_views_of_other_dtypes_conjugates_and_implied_zeros(mesh):
    def program():
        z = torch.complex(torch.arange(4.0), torch.ones(4))
        torch.view_as_real(z)[1].mul_(2)
        z.conj().imag[2:].add_(5)
        bits = torch.ones(3)
        bits.view(torch.int32)[1:].bitwise_xor_(-(2**31))
        (signed := torch.ones(2, requires_grad=True)).sgn().sum().backward()
        return z, z.conj(), z.conj() @ z, bits, signed.grad

    with local():
        expected = program()
    assert_close(monarch.inspect(program()), expected)


def test_the_clients_modes_and_default_dtype_hold_on_the_ranks(mesh):
    def program():
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None), nn.Dropout()), torch.rand(5, 4)
        with torch.autocast("cpu", torch.bfloat16):
            low = model(x)
        with torch.inference_mode():
            inferred = model.eval()(x[1:].reshape(2, 2, 4).flatten(0, 1))
        torch.set_default_dtype(torch.float64)
        try:
            thirds = torch.arange(3) / 3, torch.full((2,), 0.1)
        finally:
            torch.set_default_dtype(torch.float32)
        return thirds, low.detach(), inferred, copy.deepcopy(model).double().state_dict()

    with local():
        expected = program()
    actual = monarch.inspect(program())
    assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert_close(actual[1], expected[1])
    assert_close(actual[2:], expected[2:], rtol=1e-5, atol=1e-6)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.head.weight = self.embed.weight
        nn.init.trunc_normal_(self.embed.weight, std=0.1)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(checkpoint(self.layers, self.embed(tokens), mask, use_reentrant=False))


@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.AdamW,
        lambda parameters: torch.optim.Adam(parameters, foreach=True),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    ],
)
def test_a_transformer_with_dropout_and_checkpointing_trains_as_in_one_process(mesh, optimizer):
    def train():
        torch.manual_seed(1)
        model = Transformer()
        steps = optimizer(model.parameters())
        for _ in range(3):
            tokens = torch.randint(11, (3, 6))
            nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            steps.step()
            steps.zero_grad()
        return model.state_dict()

    torch.set_default_dtype(torch.float64)
    try:
        with local():
            expected = train()
        assert_close(monarch.inspect(train(), hosts=1, gpus=1), expected, rtol=0, atol=1e-8)
    finally:
        torch.set_default_dtype(torch.float32)


def test_torch_reads_a_value_only_if_the_ranks_agree(mesh):
    x = torch.arange(4.0)
    assert lists(x[x.argmax()]) == [3] * 4
    assert [torch.equal(x, x + 1e-9), torch.equal(x[1:], x[1:] + 1e-9), torch.allclose(x, x + 1e-9)] == [
        False,
        True,
        True,
    ]
    with pytest.raises(RuntimeError, match="the ranks have different ones"):
        x[mesh.rank(())]
    with pytest.raises(TypeError, match="generator"):
        torch.rand(2, generator=torch.Generator())


def test_torch_compile_leaves_distributed_tensors_alone(mesh, recwarn):
    assert lists(torch.compile(lambda x: (x + 1).relu(), backend="eager")(mesh.rank(()))) == [1, 2, 3, 4]
    assert not [warning for warning in recwarn if "Dynamo" in str(warning.message)]


def test_ranks_free_what_the_client_drops(mesh):
    @monarch.remote
    def watch(tensor):
        torch.watched = weakref.ref(tensor.untyped_storage())

    is_freed = monarch.remote(lambda: torch.watched() is None)
    view = torch.ones(4)[1:]
    watch.call(view).get()
    assert not any(is_freed.call().get().values())
    del view
    assert all(is_freed.call().get().values())

    x = torch.ones(4)
    view = x[1:]
    watch.call(x).get()
    x.drop()
    assert all(is_freed.call().get().values())
    with pytest.raises(TypeError, match="DROPPED"):
        view + 1


def test_work_starts_without_a_fetch_and_the_client_does_not_wait_for_it(mesh, tmp_path):
    @monarch.remote(propagate=lambda: torch.ones(1))
    def held():
        (tmp_path / "started").touch()
        wait_until((tmp_path / "go").exists)
        return torch.ones(1)

    x = held()
    for _ in range(500):
        x = x + 1
    wait_until((tmp_path / "started").exists)
    (tmp_path / "go").touch()
    assert lists(x) == [[501]] * 4


def test_threads_share_an_engine(mesh):
    results = {}

    def count(step):
        with mesh.activate():
            x = torch.zeros(2)
            for _ in range(600):
                x = x + step
            results[step] = monarch.inspect(x.reduce(())).tolist()

    threads = [threading.Thread(target=count, args=(step,)) for step in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {step: [2400 * step] * 2 for step in (1, 2, 3)}


def test_streams_and_borrows(mesh):
    side, x = monarch.Stream("side"), torch.ones(2)

    def refused(tag, action):
        with pytest.raises(TypeError, match=f"Incorrect arguments to monarch operation.*{tag}"):
            action()

    with side.activate():
        assert monarch.get_active_stream() is side
        refused("WRONG_STREAM", lambda: x + 1)
    alias, borrow = side.borrow(x)
    with borrow:
        refused("BORROWED", lambda: x[0].add_(1))
        refused("BORROWED", lambda: operator.iadd(x, 1))
        refused("BORROWED", x.drop)
        assert lists(x + 1)[0] == [2, 2]
        with side.activate():
            refused("MUTATING_BORROW", lambda: alias.add_(1))
            doubled, view = alias * 2, alias[0]
    assert (doubled.stream, lists(doubled)[0]) == (side, [2, 2])
    with side.activate():
        refused("DROPPED", lambda: view + 1)

    alias, borrow = side.borrow(x, mutable=True)
    refused("BORROWED", lambda: x + 1)
    refused("BORROWED", lambda: monarch.inspect(x))
    with side.activate():
        alias.add_(doubled)
    borrow.drop()
    borrow.drop()
    side.borrow(x, mutable=True)  # Nothing holds this one.
    assert lists(x.add_(1))[0] == [4, 4]


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_deep_copies_keep_their_ties_and_have_their_own_attributes(mesh, order):
    def program():
        base = torch.arange(6.0).reshape(2, 3).t().clone()
        base.notes = [1]
        whole, row, bits = copy.deepcopy([base, base[1], base[2].view(torch.int32)][order])[order]
        whole += 1
        row *= 2
        whole.notes.append(2)
        assert base.notes == [1]
        return base, whole, row, bits

    with local():
        expected = program()
    assert_close(monarch.inspect(program()), expected, rtol=0, atol=0)


def test_integers_are_compared_with_a_float_in_the_default_dtype(mesh):
    def compare():
        return lists(torch.tensor([2**24 + 1]) == float(2**24))[0]

    torch.set_default_dtype(torch.float64)
    try:
        assert compare() == [False]
    finally:
        torch.set_default_dtype(torch.float32)
    assert compare() == [True]
