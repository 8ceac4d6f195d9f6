import asyncio
import logging

import pytest
import torch

import monarch
from monarch.actor import Accumulator, Actor, Channel, as_endpoint, concurrent_endpoint, current_rank, endpoint, send
from monarch.builtins import log, random
from tests.support import wait_until
from tests.tensor.support import lists, local, shards


def test_a_propagate_function_gives_the_results_and_what_is_changed(mesh):
    def step(model, x, scale):
        x.mul_(scale)
        return {"y": model(x), "same": (x, None)}

    def reordered(*args):
        return dict(reversed(step(*args).items()))

    model, x = torch.nn.Linear(2, 1, bias=False), torch.ones(2)
    torch.nn.init.ones_(model.weight)
    with local():
        scale = torch.tensor([2.0, 3.0])
    result = monarch.remote(reordered, propagate=step)(model, x, scale)
    scale.zero_()
    result["same"][0].add_(100)
    assert (lists(result["y"])[3], lists(x)[3], result["same"][1]) == ([5], [2, 3], None)

    _, borrow = monarch.Stream("side").borrow(x)
    with borrow, pytest.raises(TypeError, match="BORROWED"):
        monarch.remote(step, propagate=step)(model, x, 2)
    with pytest.raises(monarch.RemoteException, match=r"shape \(3,\), where `propagate`.*shape \(2,\)"):
        monarch.inspect(monarch.remote(lambda x: torch.ones(3), propagate=lambda x: x)(x))


def test_without_propagate_the_first_rank_tries_it_once_on_copies(mesh, tmp_path):
    @monarch.remote
    def noisy(x, count):
        with (tmp_path / str(current_rank().rank)).open("a") as file:
            file.write("x")
        return x.add_(1).repeat(count) + 0 * torch.rand(1)

    x = torch.zeros(2)
    torch.manual_seed(0)
    results = [noisy(x, 2), noisy(x, 2), noisy(x, 1)]
    assert [lists(each)[0] for each in results] == [[1] * 4, [2] * 4, [3] * 2]
    assert len({each.item() for each in shards(torch.rand(1))}) == 1
    assert [(tmp_path / str(rank)).read_text() for rank in (0, 1)] == ["x" * 5, "x" * 3]
    assert lists(monarch.remote("torch.eye")(1)) == [[[1]]] * 4
    with pytest.raises(TypeError, match=r"\.call\(\)"):
        monarch.remote(lambda x: x.sum().item())(x)
    with pytest.raises(NotImplementedError):
        monarch.remote("torch.eye", propagate="mocked")(1)


def test_adverbs_give_real_values(mesh):
    above = monarch.remote(lambda x, least: (current_rank().rank, x[x >= least]))
    x = torch.arange(2) + mesh.rank(())
    assert [(rank, each.tolist()) for rank, each in above.call(x, 3).get().values()] == [
        (0, []),
        (1, []),
        (2, [3]),
        (3, [3, 4]),
    ]
    assert monarch.call_on_shard_and_fetch(above, x, least=4, shard={"hosts": 1, "gpus": 1}).get()[1].tolist() == [4]
    rank = monarch.remote(lambda: current_rank().rank)
    assert sorted(reply.get() for reply in rank.stream()) == [0, 1, 2, 3]
    assert rank.choose().get() in range(4)
    assert Accumulator(rank, 0, int.__add__).accumulate().get() == 6
    with mesh.slice(hosts=1, gpus=1).activate():
        assert rank.call_one().get() == 0
    port, receiver = Channel.open_ranked()
    send(rank, (), {}, port)
    assert sorted(receiver.recv().get() for _ in range(4)) == [(each, each) for each in range(4)]
    with pytest.raises(monarch.RemoteException, match="ZeroDivisionError"):
        monarch.remote(lambda: 1 / 0).call().get()


class Keeper(Actor):
    def __init__(self, start):
        self.kept = start

    @endpoint
    def keep(self, x):
        self.kept = x.add_(1)

    @endpoint(propagate=lambda: torch.empty(2))
    def get(self):
        return self.kept

    @endpoint(propagate=lambda x, y: (x.mul_(2), y))
    def double(self, x, y):
        return x.mul_(2), y.sqrt()

    def plain(self, x):
        return x + self.kept


def test_endpoints_take_and_give_distributed_tensors_in_order(mesh, shared_procs):
    x = torch.ones(2) * mesh.rank(())
    keepers = shared_procs.spawn("keepers", Keeper, x)
    assert keepers.get.call().get()[3].tolist() == [3, 3]
    keepers.keep.broadcast(x.add_(10))
    x.add_(10)
    assert keepers.get.call().get()[3].tolist() == [14, 14]
    kept = keepers.get.rref()
    keepers.slice(hosts=1, gpus=1).keep.call_one(kept.mul_(2))
    assert lists(as_endpoint(keepers.plain, propagate=lambda x: x).rref(x))[2:] == [[35, 35], [52, 52]]
    _, root = keepers.double.rref(x, torch.full((1,), 9.0))
    assert (lists(x)[0], lists(root)[0]) == ([40, 40], [3])

    with pytest.raises(TypeError, match="WRONG_MESH"):
        keepers.keep.call(mesh.slice(hosts=0).rank("gpus"))
    with pytest.raises(NotImplementedError, match="propagate"):
        keepers.keep.rref(x)
    with pytest.raises(monarch.RemoteException, match=r"(?s)rref.*in plain.*size of tensor"):
        monarch.inspect(as_endpoint(keepers.plain, propagate=lambda x: x).rref(torch.ones(3)))
    keepers.stop().get()
    with pytest.raises(monarch.RemoteException, match="stopped"):
        monarch.inspect(keepers.get.rref())


def test_an_async_actor_goes_on_while_its_next_arguments_are_computed(mesh, shared_procs):
    class Slow(Actor):
        @concurrent_endpoint(propagate=lambda x: x)
        async def add(self, x):
            await asyncio.sleep(0.05)
            return x + 1

    slow = shared_procs.spawn("slow", Slow)
    assert lists(slow.add.rref(slow.add.rref(slow.add.rref(mesh.rank(()))))) == [3, 4, 5, 6]
    slow.stop().get()


def test_seeds_and_states(mesh):
    def draws(*seeds):
        with local():
            return [torch.rand(2, generator=torch.Generator().manual_seed(seed)).tolist() for seed in seeds]

    random.set_manual_seed_remote(2**64 - 1, mesh.rank(()))
    state = random.get_rng_state_remote()
    assert lists(torch.rand(2)) == draws(*((2**64 - 1) ^ rank for rank in range(4)))
    seeds = random.seed_remote()
    assert monarch.remote(torch.initial_seed).call().get().values() == lists(seeds)
    assert len(set(lists(seeds))) == 4
    random.set_rng_state_remote(state)
    assert lists(torch.rand(2))[0] == draws(2**64 - 1)[0]
    random.set_manual_seed_remote(seeds)
    assert lists(torch.rand(2)) == draws(*lists(seeds))


def test_logging_on_the_ranks(mesh, capfd):
    log.log_remote("hidden", level=logging.DEBUG)
    log.set_logging_level_remote(logging.ERROR)
    log.log_remote("hidden")
    log.log_remote("rank is %d", mesh.rank(()), level=logging.ERROR)
    printed = []
    wait_until(lambda: printed.extend(capfd.readouterr()) or "rank is 3" in "".join(printed))
    assert "hidden" not in "".join(printed)


def test_a_function_takes_a_tensor_that_has_grown(mesh):
    grown = torch.add(torch.ones(3), 1, out=torch.empty(0))
    assert lists(monarch.remote(lambda x: x * 2)(grown))[0] == [4, 4, 4]


def test_a_copy_of_a_generator_state_is_refused_where_it_would_rewind_the_ranks(mesh):
    torch.manual_seed(1)
    torch.rand(2)
    state = torch.get_rng_state()
    following = lists(torch.rand(2))
    with local():
        copy, plain = state.clone(), torch.Generator().manual_seed(7).get_state()
        torch.set_rng_state(copy)
        assert torch.equal(torch.default_generator.get_state(), torch.Generator().manual_seed(1).get_state())
        expected = torch.rand(2, generator=torch.Generator().manual_seed(7)).tolist()
    with pytest.raises(RuntimeError, match="lacks the ranks' states"):
        torch.set_rng_state(copy)
    torch.set_rng_state(state)
    assert lists(torch.rand(2)) == following
    torch.set_rng_state(plain)
    assert lists(torch.rand(2))[0] == expected
