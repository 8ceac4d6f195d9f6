import asyncio
import os
import signal
import sys
import threading
import time

import pytest

from monarch.actor import (
    Actor,
    ActorError,
    Future,
    SupervisionError,
    concurrent_endpoint,
    current_rank,
    current_size,
    endpoint,
)
from tests.support import wait_until


class Counter(Actor):
    def __init__(self, start=0):
        self.seen = [start]

    @endpoint
    def add(self, item):
        self.seen.append(item)
        return self.seen

    @endpoint
    def apply(self, function, *args):
        return function(*args)

    def helper(self):
        pass


class Gate(Actor):
    def __init__(self):
        self.opened, self.inside = asyncio.Event(), 0

    @concurrent_endpoint
    async def wait(self):
        await self.opened.wait()
        return "through"

    @endpoint
    async def open(self):
        self.opened.set()

    @endpoint
    async def alone(self):
        self.inside += 1
        await asyncio.sleep(0.001)
        self.inside -= 1
        return self.inside

    @endpoint
    async def relay(self, counter, item):
        return await counter.add.call_one(item)


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail_with(make):
    raise make()


@pytest.fixture
def counters(spawn_procs):
    return spawn_procs(hosts=2, gpus=2).spawn("counters", Counter, start="first")


@pytest.fixture
def counter(spawn_procs):
    return spawn_procs().spawn("counter", Counter)


def test_call_gives_a_value_for_each_point_of_the_view(counters):
    assert len(set(counters.apply.call(os.getpid).get().values()) - {os.getpid()}) == 4
    column = counters.slice(gpus=1)
    assert column.apply.call(lambda: dict(current_rank())).get().values() == [{"hosts": 0}, {"hosts": 1}]
    assert column.apply.call(current_size).get().item(hosts=1) == {"hosts": 2}


def test_order_holds_across_adverbs_and_slices(counters):
    one = counters.slice(hosts=1, gpus=0)
    senders = [counters.add.broadcast, one.add.call_one, counters.slice(gpus=0).add.call]
    for number in range(300):
        senders[number % 3](number)
    assert one.add.call_one("last").get() == ["first", *range(300), "last"]


def test_futures_work_in_any_mix_of_get_and_await(counter):
    async def use():
        future = counter.apply.call_one(time.sleep, 0.05)
        with pytest.warns(UserWarning, match="blocks the running event loop"):
            future.get()
        return await future, await counter.add.call_one(1), await (await counter).add.call_one(2).as_asyncio()

    assert asyncio.run(use()) == (None, [0, 1], [0, 1, 2])
    with pytest.raises(TypeError):
        Future()


def test_a_timeout_leaves_the_future_usable(spawn_procs):
    gate = spawn_procs().spawn("gate", Gate)
    waiting = gate.wait.call_one()
    with pytest.raises(TimeoutError):
        waiting.get(timeout=0.01)
    with pytest.raises(ValueError, match="timeout"):
        waiting.get(timeout=-1)
    assert not waiting.done()
    gate.open.broadcast()
    assert waiting.get() == "through"


def test_async_endpoints_run_one_at_a_time_and_call_other_actors(spawn_procs, counter):
    gate = spawn_procs().spawn("gate", Gate)
    assert [future.get() for future in [gate.alone.call_one() for _ in range(20)]] == [0] * 20
    assert gate.relay.call_one(counter, "relayed").get() == [0, "relayed"]


def test_an_error_names_its_ranks_once_and_the_actor_lives(counters):
    with pytest.raises(ActorError) as caught:
        counters.apply.call(lambda: 1 / current_rank()["gpus"]).get()
    assert isinstance(caught.value.exception, ZeroDivisionError)
    assert [point.rank for point in caught.value.points] == [0, 2]
    text = str(caught.value)
    assert text.startswith("Actor call counters.apply failed.\nOn ranks 0,2:\nTraceback of where the remote call")
    assert text.count("ZeroDivisionError") == 1
    assert "dispatch.py" not in text
    assert counters.add.call(1).get().values() == [["first", 1]] * 4


@pytest.mark.parametrize(
    ("make", "message"), [(lambda: TwoArguments(1, 2), "1 and 2"), (lambda: ValueError(threading.Lock()), "lock")]
)
def test_an_exception_that_cannot_travel_is_still_reported(counter, make, message):
    with pytest.raises(ActorError, match=message) as caught:
        counter.apply.call_one(fail_with, make).get()
    assert "pickled" in str(caught.value.exception)


def test_an_error_is_logged_while_other_ranks_have_yet_to_answer(counters, caplog, tmp_path):
    def work():
        assert current_rank().rank != 1, "early"
        wait_until((tmp_path / "go").exists)

    future = counters.apply.call(work)
    wait_until(lambda: "AssertionError: early" in caplog.text)
    assert not future.done()
    (tmp_path / "go").touch()
    assert isinstance(future.exception(), ActorError)


def test_mistakes_are_refused_in_the_caller(counters, spawn_procs):
    class Mixed(Counter):
        @endpoint
        async def other(self):
            pass

    class Colliding(Actor):
        @endpoint
        def size(self):
            pass

    procs = spawn_procs()
    for mistake, error, message in [
        (lambda: counters.add.call(), TypeError, "item"),
        (lambda: counters.add.call(threading.Lock()), TypeError, "cannot be pickled"),
        (lambda: counters.add.call_one(1), ValueError, "exactly 1 actor, but mesh has 4"),
        (lambda: counters.add(1), TypeError, r"\.call\("),
        (lambda: counters.helper(), RuntimeError, "is not annotated as an endpoint"),
        (lambda: procs.spawn("x", dict), ValueError, "subclass"),
        (lambda: procs.spawn("x", Counter, 1, 2), TypeError, "too many"),
        (lambda: procs.spawn("x", Mixed), ValueError, "mixes both async and sync"),
        (lambda: procs.spawn("x", Colliding), ValueError, "collides"),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def test_a_dead_proc_fails_its_calls_at_once_and_the_others_live(counters, tmp_path):
    def work():
        if current_rank().rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        wait_until((tmp_path / "go").exists)

    with pytest.raises(SupervisionError, match="rank 2 was killed by SIGKILL"):
        counters.apply.call(work).get()
    (tmp_path / "go").touch()
    with pytest.raises(SupervisionError, match="rank 2 was killed by SIGKILL"):
        counters.slice(hosts=1).add.call(1).get()
    assert counters.slice(gpus=1).add.call(2).get().values() == [["first", 2]] * 2


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (lambda counter: counter.apply.broadcast(lambda: 1 / 0), "ZeroDivisionError"),
        (lambda counter: counter.apply.call_one(sys.exit, 3), "SystemExit: 3"),
        (lambda counter: counter.apply.broadcast(os._exit, 3), "exited with code 3"),
    ],
)
def test_later_calls_report_why_an_actor_failed(counter, cause, message):
    cause(counter)
    with pytest.raises(SupervisionError, match=message):
        counter.add.call_one(1).get()


def test_a_failed_constructor_fails_its_calls_only(spawn_procs):
    class Broken(Counter):
        def __init__(self):
            raise KeyError("no such thing")

    procs = spawn_procs()
    with pytest.raises(SupervisionError, match="no such thing"):
        procs.spawn("broken", Broken).get().add.call_one(1).get()
    assert procs.spawn("sound", Counter).add.call_one(1).get() == [0, 1]
