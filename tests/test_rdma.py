import os
import pickle
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monarch.actor import Actor, Port, SupervisionError, endpoint
from monarch.rdma import RDMAAction, RDMABuffer, direct, get_rdma_backend, is_ibverbs_available
from monarch.rdma.lender import GIVE_BACK, LEND
from monarch.runtime import calls
from monarch.runtime.node import local_node
from tests.support import freeze, run_script, wait_until


class Holder(Actor):
    @endpoint
    def hold(self, make):
        self.data = make()
        return RDMABuffer(self.data)

    @endpoint
    def apply(self, function, *args):
        return function(self.data, *args)

    @endpoint
    def run(self, function, *args):
        return function(*args)


@pytest.fixture
def holder(spawn_procs):
    return spawn_procs().spawn("holder", Holder)


@pytest.fixture(params=["direct", "transport"])
def path(request, monkeypatch):
    def forbidden(*_):
        raise PermissionError("as under Yama's ptrace_scope=1")

    if request.param == "transport":
        monkeypatch.setattr(direct, "copy", forbidden)
    return request.param


@pytest.mark.parametrize("count", [5, 5_000_001])
def test_reads_and_writes_reach_live_memory_while_its_owner_is_busy(holder, path, count):
    buffer = holder.hold.call_one(lambda: torch.arange(count + 3, dtype=torch.int32)[3:]).get()
    assert (buffer.size(), buffer.owner[:7]) == (4 * count, "holder-")
    assert len(pickle.dumps(buffer)) < 1000
    holder.apply.call_one(lambda data: data.neg_()[0].item()).get()
    busy = holder.apply.call_one(lambda data: wait_until(lambda: data[1] == 77) and data[:3].tolist())

    larger = torch.ones(count + 1, dtype=torch.int32)
    assert buffer.read_into(larger).get() is None
    assert torch.equal(larger[:-1], -torch.arange(3, count + 3))
    assert (larger[-1], buffer.last_path, busy.done()) == (1, path, False)
    buffer.write_from(torch.tensor([66, 77], dtype=torch.int32)).get()
    assert busy.get() == [66, 77, -5]
    buffer.write_from(larger[1:]).get()
    assert holder.apply.call_one(torch.equal, larger[1:]).get()


def test_memoryviews_work_between_any_processes_with_no_torch():
    result = run_script("""
        import sys
        from monarch.actor import Actor, endpoint, this_host
        from monarch.rdma import RDMABuffer

        class Shouter(Actor):
            @endpoint
            async def shout(self, buffer):
                text = bytearray(buffer.size())
                await buffer.read_into(memoryview(text))
                await buffer.write_from(memoryview(bytes(text).upper()))

        text, copy = bytearray(b"quiet"), bytearray(5)
        buffer = RDMABuffer(memoryview(text))
        this_host().spawn_procs().spawn("shouter", Shouter).shout.call_one(buffer).get()
        buffer.read_into(memoryview(copy)).get()
        buffer.drop().get()
        text += b"!"  # It can be resized only once the buffer has let go.
        print(text.decode(), copy.decode(), "torch" in sys.modules)
    """)
    assert result.stdout == "QUIET! QUIET False\n", result.stderr


def test_a_buffer_follows_storage_that_moves_and_refuses_storage_that_is_freed(holder):
    buffer, seen = holder.hold.call_one(lambda: torch.ones(4, dtype=torch.bfloat16)).get(), torch.zeros(4).bfloat16()
    holder.apply.call_one(lambda data: data.resize_(1_000_000).fill_(2).numel()).get()
    buffer.read_into(seen).get()
    assert seen.tolist() == [2] * 4
    holder.apply.call_one(lambda data: data.untyped_storage().resize_(0) and None).get()
    with pytest.raises(RuntimeError, match="freed"):
        buffer.write_from(seen).get()
    buffer.drop().get(30)


def test_drop_waits_for_transfers_that_have_begun_and_fails_later_ones(holder):
    buffer = holder.hold.call_one(lambda: torch.ones(4)).get()
    lender, key = buffer._remote[:2]
    _, addresses = calls.ask("loan", lender, (LEND, 1, [key])).get()
    dropped = buffer.drop()
    with pytest.raises(RuntimeError, match="has been dropped"):
        buffer.read_into(torch.zeros(4)).get()
    assert addresses[key]
    assert not dropped.done()
    lender.send((Port(local_node().address, 0), (GIVE_BACK, 1)))
    assert dropped.get() is buffer.drop().get() is None


def test_no_transfer_waits_for_an_owner_that_has_ended_or_is_frozen(holder, spawn_procs):
    procs = spawn_procs()
    stopped = procs.spawn("stopped", Holder)
    buffers = [each.hold.call_one(lambda: torch.ones(4)).get() for each in (stopped, holder)]
    stopped.stop().get()
    with pytest.raises(RuntimeError, match="has ended"):
        buffers[0].read_into(torch.zeros(4)).get()
    pid = holder.run.call_one(os.getpid).get()
    freeze(pid)
    with pytest.raises(TimeoutError, match=r"did not answer within 0\.05 s"):
        buffers[1].read_into(torch.zeros(4), timeout=0.05).get()
    waiting = buffers[1].read_into(torch.zeros(4))
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(SupervisionError, match="SIGKILL"):
        waiting.get()


def test_an_action_moves_data_of_several_owners(spawn_procs, path):
    holders = spawn_procs(gpus=2).spawn("holders", Holder)
    first, second = holders.hold.call(lambda: torch.full([4], os.getpid())).get().values()
    local = torch.zeros(3, 4, dtype=torch.int64)
    action = RDMAAction().read_remote(local[0], first).read_remote(local[1], second)
    action.write_remote(first, local[2]).write_remote(second, local[2]).submit().get()
    assert local[:2, 0].tolist() == holders.run.call(os.getpid).get().values()
    action.submit().get()
    assert not local.any()


def test_an_action_refuses_exactly_the_transfers_that_race():
    memory = memoryview(bytearray(24))
    buffers = {size: RDMABuffer(memoryview(bytearray(size))) for size in range(1, 9)}

    @given(st.lists(st.tuples(st.integers(0, 16), st.integers(1, 8), st.booleans()), max_size=8))
    def check(transfers):
        action, written, read = RDMAAction(), set(), set()
        for start, size, fills in transfers:
            touched, part = set(range(start, start + size)), memory[start : start + size]
            add, arguments = (
                (action.read_remote, (part, buffers[size])) if fills else (action.write_remote, (buffers[size], part))
            )
            if touched & (written | read if fills else written):
                with pytest.raises(ValueError, match="race"):
                    add(*arguments)
            else:
                add(*arguments)
                (written if fills else read).update(touched)

    check()
    for buffer in buffers.values():
        buffer.drop().get()


def test_mistakes_are_refused_at_once():
    buffer, constant = RDMABuffer(torch.zeros(4)), RDMABuffer(memoryview(b"text"))
    for mistake, error, message in [
        (lambda: RDMABuffer(torch.zeros(2, 2)), ValueError, "1-D"),
        (lambda: RDMABuffer(torch.zeros(4)[::2]), ValueError, "contiguous"),
        (lambda: RDMABuffer(torch.zeros(0)), ValueError, "empty"),
        (lambda: RDMABuffer(memoryview(b"")), ValueError, "empty"),
        (lambda: RDMABuffer(torch.zeros(4, device="meta")), ValueError, "CPU or a CUDA"),
        (lambda: RDMABuffer(b"bytes"), TypeError, "memoryview"),
        (lambda: buffer.read_into(torch.zeros(3)), ValueError, "12 bytes, too few"),
        (lambda: buffer.read_into(memoryview(bytes(16))), ValueError, "read-only"),
        (lambda: buffer.write_from(torch.zeros(5)), ValueError, "20 bytes, too many"),
        (lambda: buffer.read_into(torch.zeros(4), timeout=-1), ValueError, "timeout"),
        (lambda: constant.write_from(memoryview(b"more")), ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    assert (get_rdma_backend(), is_ibverbs_available()) == (buffer.backend, False)
    for each in (buffer, constant):
        each.drop().get()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [("cuda", "cuda", "cuda-ipc"), ("cuda", "cpu", "transport"), ("cpu", "cuda", "direct")],
)
def test_cuda_memory_on_either_side(holder, theirs, ours, expected):
    buffer = holder.hold.call_one(lambda: torch.arange(1000.0, device=theirs)).get()
    local = torch.zeros(1000, device=ours)
    buffer.read_into(local).get()
    assert (local.tolist(), buffer.last_path) == (list(range(1000)), expected)
    buffer.write_from(-local).get()
    assert holder.apply.call_one(lambda data: data[999].item()).get() == -999
