"""Arguments and results are values, whichever way they travel."""

import copyreg
import functools
import math
import os
from collections import OrderedDict
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch.actor import Actor, endpoint
from monarch.runtime import bulk, tensors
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
    assert all(map(torch.equal, arrived, sent, strict=True))
    tail[0] = detached[0] = -1
    assert transposed[3, 0] == parameter[0] == -1
    assert type(parameter) is torch.nn.Parameter
    assert parameter.requires_grad
    assert tail.resize_(size * 4).zero_().sum() == 0


def test_unusual_tensors_and_buffers(keeper):
    labelled = torch.ones(2)
    labelled.note = "mine"
    unusual = [
        torch.rand(5, 3).bfloat16()[1:, ::2],
        torch.tensor(True),
        torch.empty(0, 3),
        torch.rand(4, dtype=torch.complex64).conj(),
        torch.ones(1).expand(4),
        labelled,
    ]
    others = [torch.eye(3).to_sparse(), torch.empty(2, device="meta"), b"x" * 1_000_000, np.arange(9)[::2]]
    *arrived, sparse, meta, data, array = round_trip(keeper, [*unusual, *others])
    for got, sent in zip(arrived, unusual, strict=True):
        assert (got.dtype, got.stride(), got.tolist()) == (sent.dtype, sent.stride(), sent.tolist())
    assert arrived[-1].note == "mine"
    assert torch.equal(sparse.to_dense(), torch.eye(3))
    assert (meta.is_meta, data, array.tolist()) == (True, others[2], [0, 2, 4, 6, 8])


def test_a_small_view_does_not_bring_its_whole_storage():
    (span,) = dump(torch.zeros(1_000_000)[500_000:500_010]).buffers
    assert len(span.view()) < 200


def as_received(value):
    pool = bulk.SegmentPool("")
    try:
        return bulk.unpack(pool.pack(dump(value), ["receiver"])).load()
    finally:
        pool.release("receiver")
        pool.trim(idle_seconds=0)


def size_sent(value):
    return sum(len(span.view()) for span in dump(value).buffers)


@pytest.mark.parametrize("wrap", [lambda view: view, torch.nn.Parameter])
def test_a_view_that_is_mostly_gaps_travels_without_them(keeper, wrap):
    base = torch.rand(1000, 500)
    for view in map(wrap, [base[:, 3], base.t()[10:20], base[::7, 5:6].expand(-1, 9)]):
        arrived = round_trip(keeper, view)
        assert torch.equal(arrived, view)
        assert (type(arrived), arrived.requires_grad) == (type(view), view.requires_grad)
        assert size_sent(view) <= view.nbytes + 64


def test_a_view_with_gaps_stays_tied_to_others_of_its_storage(keeper):
    base = torch.zeros(1000, 500)
    for sent in ([base[:, 3], base[7]], [base[7], base[:, 3]]):
        row, column = sorted(round_trip(keeper, sent), key=len)
        row[3] = 1
        assert column.nonzero().tolist() == [[7]]


@pytest.mark.parametrize("data", [torch.rand(4000, 50), torch.rand(50, 4000).t()], ids=["by row", "by column"])
def test_the_parts_of_a_scatter_cost_what_they_hold(data):
    for whole in ([data[:, :-1], data[:, -1]], [data[:3000], data[3000:]]):
        parts = [each[:200] for each in whole]
        assert all(map(torch.equal, as_received(parts), parts, strict=True))
        assert size_sent(parts) < 1.1 * sum(part.nbytes for part in parts)


AXES = st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 2, 3, 9, 40, 41, 200])), max_size=3)
DTYPES = st.sampled_from([torch.uint8, torch.int16, torch.int64, torch.complex128])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(AXES, st.sampled_from([0, 1, 2, 9, 70, 900]), DTYPES), min_size=1, max_size=3))
def test_any_views_keep_their_values_and_which_bytes_they_share(views):
    def places(tensor):
        starts = torch.arange(50_000).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).flatten()
        return [start * tensor.itemsize + byte for start in starts.tolist() for byte in range(tensor.itemsize)]

    base = torch.randint(64, (48_000,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    sent = [
        base.view(dtype).as_strided([count for count, _ in axes], [step for _, step in axes], offset)
        for axes, offset, dtype in views
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "_GAPS_FROM", 0)
        arrived = as_received(sent)
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0)
    before, after = ([place for tensor in each for place in places(tensor)] for each in (sent, arrived))
    assert len(set(before)) == len(set(after)) == len(set(zip(before, after, strict=True)))


def test_arrays_with_gaps_travel_out_of_band():
    base = np.arange(24_000.0).reshape(20, 30, 40)
    for array in [base[:, ::2], base[::-1], base.T[1:, 1:], np.broadcast_to(base[0], base.shape)]:
        arrived = as_received(array)
        assert np.array_equal(arrived, array)
        assert arrived.flags.writeable
        assert len(dump(array).stream) < 1000
    for array in [base.transpose(1, 0, 2), base.astype(object)[::2], base.astype("M8[s]")[::2]]:
        arrived, again = as_received([array, array])
        assert np.array_equal(arrived, array)
        assert arrived is again


def test_a_model_of_many_small_tensors_keeps_its_ties_hooks_and_metadata(keeper):
    model = torch.nn.Sequential(*(torch.nn.Linear(12, 12) for _ in range(600)))  # More than one system call takes.
    model[1].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model[3].bias.note = "mine"
    model.register_forward_hook(lambda _module, _inputs, output: output * 2)
    copy, state = round_trip(keeper, (model, model.state_dict()))
    assert type(state) is OrderedDict
    assert state._metadata == model.state_dict()._metadata
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
    assert torch.equal(copy(torch.ones(12)), model(torch.ones(12)))
    assert copy[1].weight is copy[0].weight
    assert copy[5].weight.data_ptr() == state["5.weight"].data_ptr()
    assert [each.requires_grad for each in copy.parameters()] == [each.requires_grad for each in model.parameters()]
    assert copy[3].bias.note == "mine"


def test_reducers_that_are_registered_late_are_used(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, range, lambda each: (list, (tuple(each),)))
    assert as_received(range(2)) == [0, 1]


@pytest.mark.parametrize("most", [1, 7, 64, 10_000])
def test_a_read_that_stops_short_is_continued(tmp_path, most):
    """As one does at 2 GiB."""

    def read_some(descriptor, views, offset):
        room, shortened = most, []
        for view in views:
            shortened.append(view[:room])
            room -= len(shortened[-1])
        return os.preadv(descriptor, shortened, offset)

    views = [memoryview(bytearray(size)) for size in (0, 64, 3, 0, 100, 89)]
    (tmp_path / "data").write_bytes(bytes(range(256)))
    with open(tmp_path / "data") as file:
        bulk._move(read_some, file.fileno(), views)
    assert b"".join(views) == bytes(range(256))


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


def test_cached_functions_and_properties_travel():
    names = {"__name__": "__main__", "functools": functools}
    exec("class Box:\n    @functools.cached_property\n    def size(self): return [3]", names)
    root, power = functools.cache(math.sqrt), functools.lru_cache(2)(functools.partial(pow, 2))
    root.unit = "m"
    box, root, power, named = dump((names["Box"](), root, power, urlsplit)).load()
    assert (box.size, root(9), root.unit, power(3), power.cache_info().maxsize) == ([3], 3, "m", 8, 2)
    assert named is urlsplit
