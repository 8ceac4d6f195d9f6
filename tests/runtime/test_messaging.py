import asyncio
import gc
import operator
import os
import pickle
import signal
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch.actor import (
    Accumulator,
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    as_endpoint,
    concurrent_endpoint,
    context,
    current_actor_name,
    current_rank,
    endpoint,
    local_proc_mesh,
    send,
    this_host,
    this_proc,
)
from monarch.runtime.node import local_node
from tests.support import run_script, wait_until


class Worker(Actor):
    def __init__(self):
        self.seen, self.ports = [], []

    @endpoint
    def note(self, item):
        self.seen.append(item)
        return current_rank().rank

    @endpoint
    def take_notes(self):
        seen, self.seen = self.seen, []
        return seen

    @endpoint
    def apply(self, function, *args):
        return function(*args)

    @endpoint(explicit_response_port=True)
    def with_port(self, port, function, *args):
        function(self, port, *args)
        return "ignored"

    @endpoint
    def answer_kept(self, value):
        threading.Thread(target=self.ports.pop().send, args=[value]).start()

    def double(self, number):
        return 2 * number

    def reply_through(self, port, value):
        port.send(value)


class Selfish(Actor):
    @endpoint
    async def name(self):
        return "me"

    @endpoint
    async def await_own(self, me, through_gather):
        own = me.name.call_one()
        return await (asyncio.gather(own) if through_gather else own)

    @endpoint
    async def leave_a_task(self, me):
        async def ask():
            return await me.name.call_one()

        self.task = asyncio.create_task(ask())
        await asyncio.sleep(0)

    @concurrent_endpoint
    async def await_own_meanwhile(self, me):
        return await me.name.call_one(), await self.task

    @concurrent_endpoint(explicit_response_port=True)
    async def later(self, port, value):
        await asyncio.sleep(0)
        port.send(value)


def keep_port(actor, port):
    actor.ports.append(port)


@pytest.fixture
def workers(spawn_procs):
    return spawn_procs(hosts=2, gpus=2).spawn("workers", Worker)


@pytest.fixture
def worker(spawn_procs):
    return spawn_procs().spawn("worker", Worker)


def test_choose_calls_one_actor_which_sees_its_place_in_the_view(workers):
    column = workers.slice(gpus=1)
    ranks = [column.note.choose(number).get() for number in range(60)]
    assert set(ranks) == {0, 1}
    expected = [[number for number, rank in enumerate(ranks) if rank == host] for host in (0, 1)]
    assert workers.take_notes.call().get().values() == [[], expected[0], [], expected[1]]


def test_stream_gives_replies_in_order_of_arrival(workers):
    replies = workers.with_port.stream(keep_port)
    for rank in (2, 0, 3, 1):
        workers.flatten("all").slice(all=rank).answer_kept.broadcast(rank)
        assert next(replies).get() == rank
    assert list(replies) == []

    async def collect():
        return sorted([rank async for rank in workers.note.stream(None)])

    assert asyncio.run(collect()) == [0, 1, 2, 3]
    outcomes = [reply.exception() for reply in workers.apply.stream(lambda: 1 / current_rank().rank)]
    assert sorted(type(each).__name__ for each in outcomes) == ["ActorError", "NoneType", "NoneType", "NoneType"]


def test_an_accumulator_folds_every_reply(workers):
    total = Accumulator(workers.note, 100, operator.add)
    assert [total.accumulate(None).get() for _ in range(2)] == [106, 106]
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        Accumulator(workers.apply, 0, operator.add).accumulate(lambda: 1 / current_rank().rank).get()


def test_send_routes_replies_errors_and_deaths_to_a_port(workers):
    port, receiver = Channel.open_ranked()
    send(workers.apply, (lambda: current_rank().rank * 10,), {}, port=port)
    assert sorted(receiver.recv().get() for _ in range(4)) == [(0, 0), (1, 10), (2, 20), (3, 30)]
    send(workers.note, (), {"item": None}, port, selection="choose")
    rank, value = receiver.recv().get()
    assert rank == value
    port.send("plain")
    assert isinstance(receiver.recv().exception(), ValueError)

    first, last = workers.slice(hosts=0, gpus=0), workers.slice(hosts=1, gpus=1)
    last.apply.broadcast(lambda: send(first.apply, (lambda: 1 / 0,), {}, port))
    assert isinstance(receiver.recv().exception().exception, ZeroDivisionError)
    send(first.with_port, (lambda _, port: [port.send(n) for n in range(3)],), {}, port)
    assert [receiver.recv().get() for _ in range(3)] == [(0, 0), (0, 1), (0, 2)]
    send(first.apply, (os._exit, 7), {}, port)
    with pytest.raises(SupervisionError, match="exited with code 7"):
        receiver.recv().get()
    with pytest.raises(ValueError, match="selection"):
        send(last.note, (1,), {}, selection="any")


def test_a_response_port_answers_later_from_a_thread_or_from_another_actor(worker, spawn_procs):
    waiting = worker.with_port.call_one(keep_port)
    assert worker.note.call_one(None).get() == 0
    assert not waiting.done()
    worker.answer_kept.broadcast("later")
    assert waiting.get() == "later"

    other = spawn_procs().spawn("other", Worker)
    delegate = lambda _, port: other.apply.broadcast(lambda: port.send("delegated"))  # noqa: E731
    assert worker.with_port.call_one(delegate).get() == "delegated"
    with pytest.raises(KeyError, match="as it is"):
        worker.with_port.call(lambda _, port: port.exception(KeyError("as it is"))).get()
    worker.with_port.broadcast(lambda _, port: port.send("to nobody"))
    assert worker.note.call_one(None).get() == 0


@pytest.mark.parametrize(("end", "message"), [(lambda: 1 / 0, "ZeroDivision"), (lambda: os._exit(5), "code 5")])
def test_a_caller_hears_if_the_holder_of_its_response_port_dies(worker, spawn_procs, end, message):
    other = spawn_procs().spawn("other", Worker)
    holder = lambda port: vars(threading.main_thread()).update(kept=port)  # noqa: E731
    waiting = worker.with_port.call_one(lambda _, port: other.apply.call_one(holder, port).get())
    worker.note.call_one(None).get()
    other.apply.broadcast(end)
    with pytest.raises(SupervisionError, match=message):
        waiting.get()


def test_as_endpoint_calls_a_plain_method(worker):
    assert as_endpoint(worker.double).call_one(4).get() == 8
    assert as_endpoint(worker.reply_through, explicit_response_port=True).call_one("x").get() == "x"
    with pytest.raises(TypeError, match="number"):
        as_endpoint(worker.double).call_one()
    with pytest.raises(ValueError, match="not an endpoint already"):
        as_endpoint(worker.note)


def test_a_channel_keeps_each_senders_order_and_loses_nothing_to_a_flood(workers):
    def flood(port):
        rank = current_rank().rank
        for number in range(3000):
            port.send((rank, number, bytes([number % 256]) * (300_000 if number % 50 == 0 else 1)))

    port, receiver = Channel[tuple].open()
    early = receiver.recv()
    with pytest.raises(TimeoutError):
        early.get(timeout=0)
    workers.apply.call(flood, port).get()
    items = [early.get(), *(receiver.recv().get() for _ in range(4 * 3000 - 1))]
    for rank in range(4):
        assert [number for sender, number, _ in items if sender == rank] == list(range(3000))
    assert all(data == bytes([number % 256]) * len(data) for _, number, data in items)


def test_a_sender_that_outruns_a_frozen_receiver_loses_nothing(worker):
    pid = worker.apply.call_one(os.getpid).get()
    items = [str(number).encode() * (100_000 if number % 100 == 0 else 1) for number in range(5000)]
    os.kill(pid, signal.SIGSTOP)
    try:
        for item in items:
            worker.note.broadcast(item)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert worker.take_notes.call_one().get() == items


def test_ports_refuse_misuse_and_close_with_their_receiver():
    port, receiver = Channel.open(once=True)
    port.exception(KeyError("sent"))
    with pytest.raises(RuntimeError, match="once"):
        port.send(2)
    with pytest.raises(TypeError, match="send the Port instead"):
        pickle.dumps(receiver)
    assert isinstance(receiver.recv().exception(), KeyError)

    port, receiver = Channel.open()
    waiting = receiver.recv()
    del receiver
    port.send("still open")
    assert waiting.get() == "still open"
    gc.collect()
    wait_until(lambda: port.port_id not in local_node().sinks)


def test_an_undeliverable_message_is_reported_unless_the_port_says_otherwise(spawn_procs, caplog):
    procs = spawn_procs()
    worker = procs.spawn("worker", Worker)
    loud, quiet = worker.apply.call_one(lambda: [Channel.open()[0] for _ in range(2)]).get()
    procs.stop().get()
    quiet.return_undeliverable = False
    quiet.send(1)
    assert not caplog.text
    loud.send(1)
    assert "undeliverable" in caplog.text


VIEWS = [{}, {"hosts": 0}, {"gpus": 1}, {"hosts": 1, "gpus": 0}, {"gpus": slice(0, 1)}]


@pytest.mark.parametrize("is_inside", [False, True])
def test_order_holds_for_any_mix_of_adverbs_slices_and_sizes(spawn_procs, is_inside):
    procs = local_proc_mesh(hosts=2, gpus=2) if is_inside else spawn_procs(hosts=2, gpus=2)
    workers = procs.spawn("workers", Worker)
    ranks = workers.apply.call(lambda: current_rank().rank).get()
    adverbs = st.sampled_from(["call", "choose", "stream", "broadcast", "send"])

    @settings(max_examples=25)
    @given(st.lists(st.tuples(adverbs, st.sampled_from(VIEWS), st.sampled_from([0, 0, 0, 300_000])), max_size=40))
    def check(steps):
        reached = []
        for number, (adverb, view, size) in enumerate(steps):
            note, item = workers.slice(**view).note, (number, bytes(size))
            reply = send(note, (item,), {}) if adverb == "send" else getattr(note, adverb)(item)
            reached.append((ranks.slice(**view).values(), reply if adverb == "choose" else None))
        reached = [[all[chosen.get()]] if chosen else all for all, chosen in reached]
        for rank, seen in enumerate(workers.take_notes.call().get().values()):
            assert [number for number, _ in seen] == [number for number, each in enumerate(reached) if rank in each]

    try:
        check()
    finally:
        procs.stop().get()


def test_meshes_and_values_travel_as_arguments_and_results(workers, spawn_procs):
    def build(procs, values):
        inner = procs.split(gpus=("a", "b"), b=1).spawn("inner", Worker)
        return inner.rename(a="c"), values.slice(hosts=1), this_host().sizes, this_proc().sizes

    values = workers.note.call(None).get()
    inner, part, *sizes = workers.slice(hosts=0, gpus=0).apply.call_one(build, spawn_procs(gpus=2), values).get()
    assert (part.values(), sizes) == ([2, 3], [{}, {}])
    assert inner.apply.call(lambda: dict(current_rank())).get().values() == [{"c": 0, "b": 0}, {"c": 1, "b": 0}]
    assert (inner.size("c"), inner.flatten("all").sizes) == (2, {"all": 2})
    with pytest.raises(NotImplementedError, match="slice or a copy"):
        inner.stop()


def test_the_context_knows_the_actor_its_proc_and_its_creators(workers):
    def describe():
        actor = context().actor_instance
        child = this_proc().spawn("child", Worker)
        pid, path, creator = child.apply.call_one(
            lambda: (os.getpid(), repr(context()), context().actor_instance.creator)
        ).get()
        assert (pid, creator, repr(creator.creator)) == (os.getpid(), actor, "<root>")
        return actor.name, actor.class_name, dict(actor.rank), actor.proc_mesh.sizes, len(actor.proc), path

    worker = f"{__name__}.Worker"
    assert workers.slice(hosts=1, gpus=0).apply.call_one(describe).get() == (
        "workers",
        worker,
        {"hosts": 1, "gpus": 0},
        {"hosts": 2, "gpus": 2},
        1,
        f"<root>.<{worker} workers{{'hosts': 1/2, 'gpus': 0/2}}>.<{worker} child>",
    )
    ids = workers.apply.call(lambda: (current_actor_name(), context().actor_instance.proc_id)).get().values()
    assert [len(set(column)) for column in zip(*ids, strict=True)] == [4, 4]
    assert all(name.startswith("workers") for name, _ in ids)
    assert (repr(context()), current_rank().extent.labels) == ("<root>", [])


def test_an_actor_can_live_in_the_client():
    here = this_proc().get().spawn("here", Worker)
    assert here.apply.call_one(os.getpid).get() == os.getpid()
    here.stop().get()


def test_waiting_for_ones_own_endpoint_is_an_error_only_where_it_would_hang(worker, spawn_procs):
    with pytest.raises(ActorError, match="would wait for ever"):
        worker.apply.call_one(lambda me: me.note.call_one(1).get(), worker).get()
    me = spawn_procs().spawn("me", Selfish)
    for through_gather in (False, True):
        with pytest.raises(ActorError, match="would wait for ever"):
            me.await_own.call_one(me, through_gather).get()
    me.leave_a_task.broadcast(me)
    assert me.await_own_meanwhile.call_one(me).get() == ("me", "me")
    assert me.later.call_one(3).get() == 3


def test_a_controller_is_one_actor_for_the_whole_program():
    result = run_script("""
        import os
        from monarch.actor import *

        class Tally(Actor):
            def __init__(self, count):
                self.count = count
            @endpoint
            def add(self, amount=1):
                self.count += amount
                return self.count, os.getpid()

        class User(Actor):
            @endpoint
            async def use(self):
                return await (await get_or_spawn_controller("tally", Tally, 0)).add.call_one()

        users = this_host().spawn_procs({"gpus": 4}).spawn("users", User)
        assert sorted(users.use.call().get().values()) == [(count, os.getpid()) for count in (1, 2, 3, 4)]
        tally = get_or_spawn_controller("tally", Tally, 100).get()
        assert tally.add.call_one().get()[0] == 5

        tally.add.broadcast("text")
        assert isinstance(tally.add.call_one().exception(), SupervisionError)
        error = get_or_spawn_controller("tally", Tally, 0).exception()
        assert isinstance(error.exception, ValueError) and "TypeError" in str(error)

        class Tally(Tally):  # As when its cell is run again.
            pass

        assert get_or_spawn_controller("tally", Tally, 10).get().add.call_one().get()[0] == 11
    """)
    assert result.returncode == 0, result.stderr
    assert "A controller has failed" in result.stderr
