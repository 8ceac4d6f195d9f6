"""Arguments and results are values, whichever way they travel."""

import numpy as np
import psutil
import pytest
import torch

from monarch.actor import Actor, endpoint
from monarch.runtime import bulk
from monarch.runtime.node import local_node
from monarch.runtime.serialize import dump
from tests.support import wait_until

SIZES = [8, bulk.SHARED_FROM * 4]


class Keeper(Actor):
    def __init__(self):
        self.kept = []

    @endpoint
    def keep(self, value):
        self.kept.append(value)

    @endpoint
    def apply(self, function):
        return function(self.kept)


@pytest.fixture
def keeper(spawn_procs):
    return spawn_procs().spawn("keeper", Keeper)


def round_trip(keeper, value):
    keeper.keep.broadcast(value)
    return keeper.apply.call_one(list.pop).get()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_neither_side_sees_the_others_changes(spawn_procs, zeros, size):
    keepers, value = spawn_procs(gpus=2).spawn("keepers", Keeper), zeros(size)
    for _ in range(40):  # More than there are segments.
        keepers.keep.broadcast(value)
        value += 1
    keepers.slice(gpus=0).apply.call_one(lambda kept: [each.__imul__(-1) is None for each in kept]).get()
    ends = keepers.apply.call(lambda kept: [(float(each.min()), float(each.max())) for each in kept]).get()
    assert ends.values() == [[(-step, -step) for step in range(40)], [(step, step) for step in range(40)]]
    assert value.min() == value.max() == 40


@pytest.mark.parametrize("size", SIZES)
def test_views_and_tied_weights_stay_tied_and_can_be_resized(keeper, size):
    base, weight = torch.arange(size * 2.0), torch.nn.Parameter(torch.ones(3))
    sent = [base[3:], base.view(2, -1).t(), weight, weight.detach()]
    tail, transposed, parameter, detached = arrived = round_trip(keeper, sent)
    assert all(map(torch.equal, arrived, sent))
    tail[0] = detached[0] = -1
    assert transposed[3, 0] == parameter[0] == -1
    assert type(parameter) is torch.nn.Parameter
    assert parameter.requires_grad
    assert tail.resize_(size * 4).zero_().sum() == 0


def test_unusual_tensors_and_buffers(keeper):
    labelled = torch.ones(2)
    labelled.note = "mine"
    tensors = [
        torch.rand(5, 3).bfloat16()[1:, ::2],
        torch.tensor(True),
        torch.empty(0, 3),
        torch.rand(4, dtype=torch.complex64).conj(),
        torch.ones(1).expand(4),
        labelled,
    ]
    others = [torch.eye(3).to_sparse(), torch.empty(2, device="meta"), b"x" * 1_000_000, np.arange(9)[::2]]
    *arrived, sparse, meta, data, array = round_trip(keeper, [*tensors, *others])
    for got, sent in zip(arrived, tensors, strict=True):
        assert (got.dtype, got.stride(), got.tolist()) == (sent.dtype, sent.stride(), sent.tolist())
    assert arrived[-1].note == "mine"
    assert torch.equal(sparse.to_dense(), torch.eye(3))
    assert (meta.is_meta, data, array.tolist()) == (True, others[2], [0, 2, 4, 6, 8])


def test_a_small_view_does_not_bring_its_whole_storage():
    (span,) = dump(torch.zeros(1_000_000)[500_000:500_010]).buffers
    assert len(span.view()) < 200


def test_shared_memory_is_reused_and_then_given_back(keeper):
    def segments():
        return {each.path for each in psutil.Process().memory_maps(grouped=False) if "memfd:monarch" in each.path}

    for _ in range(5):
        keeper.keep.call_one(torch.ones(1_000_000)).get()
    assert len(local_node().segments._segments) == 1
    assert segments()
    wait_until(lambda: not segments())


@pytest.mark.gpu
def test_cuda_tensors_arrive_on_their_device(keeper):
    base = torch.arange(8.0, device="cuda")
    whole, tail = round_trip(keeper, [base, base[4:]])
    tail[0] = -1
    assert (whole.device, whole[4].item()) == (base.device, -1)
