import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from monarch.actor import (
    Actor,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
    this_host,
    this_proc,
)
from tests.support import is_alive, run_script, wait_until


class Base(Actor):
    """It tells a port of its cleanup, and of each failure that it supervises."""

    def __init__(self, port, verdict=True, on_cleanup=None):
        self.port, self.verdict, self.on_cleanup = port, verdict, on_cleanup

    def supervise(self, failure):
        self.port.send(("supervise", failure.mesh_name, failure.crashed_ranks, failure.report()))
        return self.verdict() if callable(self.verdict) else self.verdict

    def clean_up(self, error):
        self.port.send(("cleanup", context().actor_instance.name, error and type(error).__name__))
        if self.on_cleanup:
            self.on_cleanup()


class Sync(Base):
    @endpoint
    def apply(self, function, *args):
        return function(*args)

    @endpoint(explicit_response_port=True)
    def with_port(self, port, function):
        function()

    def __supervise__(self, failure):
        return self.supervise(failure)

    def __cleanup__(self, exc):
        self.clean_up(exc)


class Async(Base):
    @endpoint
    async def apply(self, function, *args):
        result = function(*args)
        return await result if asyncio.iscoroutine(result) else result

    @endpoint(explicit_response_port=True)
    async def with_port(self, port, function):
        function()

    @concurrent_endpoint
    async def wait(self):
        try:
            self.port.send("waiting")
            await asyncio.Event().wait()
        finally:
            self.port.send("cancelled")

    async def __supervise__(self, failure):
        return self.supervise(failure)

    async def __cleanup__(self, exc):
        self.clean_up(exc)


class Events:
    def __init__(self):
        self.port, self._receiver = Channel.open()

    def next(self):
        return self._receiver.recv().get(30)

    def rest(self):
        """All that this process has received by now."""
        self.port.send(None)
        return list(iter(self.next, None))


@pytest.fixture
def events():
    return Events()


both_kinds = pytest.mark.parametrize("kind", [Sync, Async])


def explode():
    raise KeyError("exploded")


def child_on_new_procs(kind, *arguments):
    return this_host().spawn_procs({"gpus": 2}).spawn("child", kind, *arguments)


@both_kinds
@pytest.mark.parametrize(
    ("cause", "reason", "error"),
    [
        (lambda actor: actor.apply.broadcast(explode), "KeyError: 'exploded'", "KeyError"),
        (lambda actor: actor.with_port.call_one(explode), "KeyError: 'exploded'", "KeyError"),
        (lambda actor: actor.apply.call_one(sys.exit, 3), "SystemExit: 3", "SupervisionError"),
        (lambda actor: actor.apply.call_one(lambda: context().actor_instance.abort("no")), "no", "SupervisionError"),
    ],
)
def test_a_failure_reaches_callers_then_cleanup_then_the_owner(spawn_procs, events, faults, kind, cause, reason, error):
    procs = spawn_procs(gpus=2)
    actors = procs.spawn("actors", kind, events.port)
    victim = actors.slice(gpus=1)
    unanswered = victim.with_port.call_one(int)
    for future in filter(None, [cause(victim), victim.apply.call_one(int), unanswered]):
        with pytest.raises(SupervisionError, match=f"(?s)^Endpoint call actors.*failed, rank 1.*{reason}"):
            future.get()
    failure = faults.get(timeout=30)
    assert events.rest() == [("cleanup", "actors", error)]
    assert (failure.mesh, failure.crashed_ranks) == (actors, [1])
    assert failure.report().startswith(f"The actor <root>.<{__name__}.{kind.__name__} actors{{'gpus': 1/2}}> and all")
    assert str(failure).startswith("MeshFailure(mesh_name=actors-")
    assert actors.slice(gpus=0).apply.call_one(int).get() == 0
    assert procs.spawn("again", kind, events.port).apply.call(int).get().values() == [0, 0]
    procs.stop().get()
    assert faults.empty()


def test_a_failed_constructor_is_reported_and_not_cleaned_up(spawn_procs, events, faults):
    class Broken(Sync):
        def __init__(self, port):
            super().__init__(port)
            this_proc().spawn("child", Sync, port)
            explode()

    spawn_procs().spawn("broken", Broken, events.port).initialized.get()
    assert "exploded" in faults.get(timeout=30).report()
    assert events.rest() == [("cleanup", "child", None)]


def test_a_dead_proc_is_reported_once_for_each_mesh_on_it(spawn_procs, events, faults):
    procs = spawn_procs(gpus=2)
    first, _ = (procs.spawn(name, Sync, events.port) for name in ("first", "second"))
    first.apply.call(lambda: current_rank().rank and os.kill(os.getpid(), signal.SIGKILL))
    failures = [faults.get(timeout=30) for _ in range(2)]
    assert sorted(failure.mesh_name.split("-")[0] for failure in failures) == ["first", "second"]
    assert all("killed by SIGKILL" in each.report() and each.crashed_ranks == [1] for each in failures)
    procs.stop().get()
    assert faults.empty()


@both_kinds
def test_an_owner_that_handles_a_failure_lives_on(spawn_procs, events, faults, kind):
    owner = spawn_procs().spawn("owner", kind, events.port)
    child = owner.apply.call_one(child_on_new_procs, Sync, events.port).get()
    child.slice(gpus=1).apply.broadcast(os._exit, 9)
    what, name, ranks, report = events.next()
    assert (what, name.split("-")[0], ranks) == ("supervise", "child", [1])
    assert "exited with code 9" in report
    assert owner.apply.call_one(int).get() == child.slice(gpus=0).apply.call_one(int).get() == 0
    assert faults.empty()


@both_kinds
@pytest.mark.parametrize("verdict", [None, lambda: 1 / 0])
def test_an_unhandled_failure_ends_the_owner_and_all_it_owns(spawn_procs, events, faults, kind, verdict):
    owner = spawn_procs().spawn("owner", kind, events.port, verdict)
    child = owner.apply.call_one(child_on_new_procs, kind, events.port).get()
    pids = child.apply.call(os.getpid).get().values()
    child.slice(gpus=0).apply.broadcast(explode)
    failure = faults.get(timeout=30)
    assert failure.mesh_name.startswith("owner")
    assert "exploded" in failure.report()
    assert ("ZeroDivisionError" in failure.report()) == bool(verdict)
    assert not any(map(is_alive, pids))
    assert [event[1:] for event in events.rest() if event[0] == "cleanup"] == [
        ("child", "KeyError"),
        ("child", None),
        ("owner", "ZeroDivisionError" if verdict else "SupervisionError"),
    ]


def test_a_sync_owner_supervises_ahead_of_its_queue_and_an_async_one_at_any_await(spawn_procs, events):
    def fail_a_child(port):
        child = this_proc().spawn("child", Sync, port)
        child.apply.broadcast(explode)
        child.apply.call_one(int).exception()
        child.stop().get()

    owner = spawn_procs().spawn("owner", Sync, events.port)
    owner.apply.broadcast(fail_a_child, events.port)
    owner.apply.call_one(events.port.send, ("queued",)).get()
    assert [event[0] for event in events.rest()] == ["cleanup", "supervise", "queued"]

    async def fail_a_child_and_wait(port):
        this_proc().spawn("child", Sync, port).apply.broadcast(explode)
        await asyncio.Event().wait()

    owner = spawn_procs().spawn("owner", Async, events.port)
    pid = owner.apply.call_one(os.getpid).get()
    owner.apply.broadcast(fail_a_child_and_wait, events.port)
    assert [events.next()[0] for _ in range(2)] == ["cleanup", "supervise"]
    os.kill(pid, signal.SIGKILL)


@both_kinds
def test_stop_lets_the_running_message_finish_and_drops_the_rest(spawn_procs, events, faults, kind, tmp_path):
    def work(port):
        port.send("running")
        wait_until((tmp_path / "go").exists)
        port.send("finished")

    actor = spawn_procs().spawn("actor", kind, events.port)
    running, queued = actor.apply.call_one(work, events.port), actor.apply.call_one(events.port.send, "queued")
    assert events.next() == "running"
    stopped = actor.stop("enough")
    for future in (running, queued, actor.apply.call_one(int)):
        with pytest.raises(SupervisionError, match="stopped: enough"):
            future.get()
    assert not stopped.done()
    (tmp_path / "go").touch()
    assert stopped.get() is actor.stop().get() is None
    assert events.rest() == ["finished", ("cleanup", "actor", None)]
    assert faults.empty()


def test_concurrent_endpoints_are_cancelled_before_cleanup(spawn_procs, events):
    actor = spawn_procs().spawn("actor", Async, events.port)
    waiting = actor.wait.call_one()
    assert events.next() == "waiting"
    actor.stop().get()
    assert isinstance(waiting.exception(), SupervisionError)
    assert events.rest() == ["cancelled", ("cleanup", "actor", None)]


@both_kinds
def test_an_actor_can_stop_itself_after_answering(spawn_procs, events, faults, kind):
    actor = spawn_procs().spawn("actor", kind, events.port)
    assert actor.apply.call_one(lambda: context().actor_instance.stop("done") or "last").get() == "last"
    assert events.next() == ("cleanup", "actor", None)
    with pytest.raises(SupervisionError, match="stopped: done"):
        actor.apply.call_one(int).get()
    assert faults.empty()


@pytest.mark.parametrize("how", ["stop the actor", "stop its procs", "kill its proc"])
def test_what_an_actor_owns_ends_with_it(spawn_procs, events, how):
    procs, elsewhere = spawn_procs(), spawn_procs()
    # Messages from different senders arrive in any order, so each says when it was sent.
    port, times = Channel.open()
    arguments = (events.port, True, lambda: port.send((time.monotonic(), context().actor_instance.name)))
    owner = procs.spawn("owner", Sync, *arguments)
    child = owner.apply.call_one(child_on_new_procs, Async, *arguments).get()
    guest = owner.apply.call_one(lambda: elsewhere.spawn("guest", Sync, *arguments)).get()
    pids = child.apply.call(os.getpid).get().values()
    guest.apply.call_one(int).get()
    if how == "kill its proc":
        owner.apply.broadcast(os._exit, 1)
    else:
        (owner if how == "stop the actor" else procs).stop().get()
    count = 3 if how == "kill its proc" else 4
    names = [name for _, name in sorted(times.recv().get(30) for _ in range(count))]
    assert [*sorted(names[:3]), *names[3:]] == ["child", "child", "guest", "owner"][:count]
    assert how == "kill its proc" or ("cleanup", "owner", None) in [events.next() for _ in range(count)]
    wait_until(lambda: not any(map(is_alive, pids)))
    with pytest.raises(SupervisionError, match="its owner has ended"):
        guest.apply.call_one(int).get()
    assert elsewhere.initialized.get()


def test_a_cleanup_that_raises_or_overruns_is_reported(spawn_procs, events, faults):
    procs = spawn_procs()
    actors = [
        procs.spawn("actor", kind, events.port, on_cleanup=cleanup)
        for kind in (Sync, Async)
        for cleanup in (explode, lambda: time.sleep(1000))
    ]
    for stopped in [actor.stop() for actor in actors]:
        stopped.get()
    reports = [faults.get(timeout=30).report() for _ in actors]
    assert sum("exploded" in report for report in reports) == 2
    assert sum("did not finish within 3 s" in report for report in reports) == 2


def test_a_task_that_exits_fails_its_actor(spawn_procs, events):
    async def leave():
        sys.exit("from a task")

    actor = spawn_procs().spawn("actor", Async, events.port)
    waiting = actor.wait.call_one()
    actor.apply.broadcast(lambda: vars(threading.current_thread()).update(task=asyncio.create_task(leave())))
    with pytest.raises(SupervisionError, match="from a task"):
        waiting.get()


def test_hooks_of_the_wrong_kind_are_refused():
    for base, name, hook in [
        (Sync, "__cleanup__", Async.__cleanup__),
        (Async, "__cleanup__", Sync.__cleanup__),
        (Sync, "__supervise__", Async.__supervise__),
    ]:
        with pytest.raises(ValueError, match=name):
            this_proc().spawn("actor", type("Wrong", (base,), {name: hook}), None)


SCRIPT = """
import atexit, os, signal, sys, time
import monarch.actor
from monarch.actor import *

class Worker(Actor):
    @endpoint
    def run(self, function):
        return function()
    def __cleanup__(self, exc):
        print("cleaned up")

atexit.register(print, "atexit ran")
procs = this_host().spawn_procs({"gpus": 2})
workers, bystanders = procs.spawn("workers", Worker), procs.spawn("bystanders", Worker)
"""
FAIL = "workers.run.broadcast(lambda: 1 / 0)\n"
OUTCOMES = {
    "while it runs": (FAIL + "time.sleep(60)", True),
    "at its end": (FAIL, True),
    "though it catches the interrupt": (FAIL + "try: time.sleep(60)\nexcept KeyboardInterrupt: pass", True),
    "in a Future that is never read": (FAIL + "unread = workers.run.call(int)\ntime.sleep(1.5)", True),
    "in a Future that is read late": (FAIL + "late = workers.run.call(int)\ntime.sleep(2)\nlate.exception()", False),
    "received by another actor": (
        FAIL + "bystanders.run.call(lambda: bool(workers.run.call(int).exception())).get()\ntime.sleep(2)",
        False,
    ),
    "a death, received through one mesh": ("workers.run.call(lambda: os._exit(1)).exception()\ntime.sleep(2)", False),
    "a hook that returns": ("monarch.actor.unhandled_fault_hook = id\n" + FAIL + "time.sleep(2)", False),
    "a hook that raises, though a caller received it": (
        "monarch.actor.unhandled_fault_hook = sys.exit\n" + FAIL + "workers.run.call(int).exception()\ntime.sleep(60)",
        True,
    ),
}


def test_a_fault_ends_a_script_unless_a_caller_or_a_hook_takes_it():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    scripts = {
        name: subprocess.Popen([sys.executable, "-c", SCRIPT + source], **pipes)
        for name, (source, _) in OUTCOMES.items()
    }
    results = {name: (*script.communicate(timeout=50), script.returncode) for name, script in scripts.items()}
    for name, (stdout, stderr, code) in results.items():
        is_fatal = OUTCOMES[name][1]
        assert (code != 0, "Unhandled monarch error on the root actor" in stderr) == (is_fatal, is_fatal), (
            name,
            stderr,
        )
        assert ("ZeroDivisionError" in stderr) == is_fatal, name
        assert "atexit ran" in stdout, name
        assert "cleaned up" in stdout or "death" in name, name


def test_shutdown_context_stops_everything_and_kills_what_overstays():
    result = run_script(
        SCRIPT.replace("procs = ", "assert shutdown_context().done()\nprocs = ")
        + """
here = this_proc().spawn("here", Worker)
pids = workers.run.call(os.getpid).get().values()
workers.slice(gpus=0).run.broadcast(lambda: __import__("ctypes").PyDLL(None).sleep(1000))
shutdown_context(host_timeout=0.5).get(8)
assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
assert isinstance(here.run.call_one(int).exception(), SupervisionError)
here.stop().get()
assert shutdown_context().done()
assert this_host().spawn_procs().spawn("again", Worker).run.call_one(int).get() == 0
try:
    shutdown_context(-1)
except ValueError as error:
    print(error)
"""
    )
    assert result.returncode == 0, result.stderr
    assert "host_timeout must be" in result.stdout


def test_in_a_notebook_a_fault_is_shown_once_and_nothing_is_interrupted(kernel):
    kernel.ok("%monarch start 2")
    cell = """
        import time, monarch_kernel
        from monarch.actor import Actor, endpoint, this_proc

        class Worker(Actor):
            @endpoint
            def divide(self, by):
                return 1 / by

        workers = PROCS.spawn("workers", Worker)
        assert set(workers.divide.call(2).get().values()) == {0.5}
        workers.divide.broadcast(0)
        time.sleep(2.5)
    """
    shown = kernel.ok(cell.replace("PROCS", "monarch_kernel.current().procs")).stderr
    assert shown.count("ZeroDivisionError") == 1
    assert "The same happened on rank" in shown
    # Here the owner is a rank's shell, which must outlive what a cell spawns.
    result = kernel.ok("        %%remote --ranks 0" + cell.replace("PROCS", "this_proc()").replace("2.5", "4"))
    assert (result.stdout + result.stderr).count("ZeroDivisionError") == 1
    assert kernel.ok("%remote print('alive')").stdout == "[0-1] alive\n"
