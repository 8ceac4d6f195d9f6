import inspect
import linecache

import pytest

from benchmarks import soak
from monarch.actor import SupervisionError
from monarch.runtime.serialize import dump
from monarch_kernel import RemoteError
from tests.cluster.helper import Helper

NAME = "__import__('sys')._getframe().f_code.co_filename"
COUNT_TEXTS = "sum(name.startswith('<remote') for name in list(__import__('linecache').cache))"


def test_a_short_soak_leaves_all_flat(monkeypatch):
    sizes = {"cells": (100, 100), "starts and stops": (2, 2), "pushes of 64 MB": (2, 3), "broken collectives": (2, 3)}
    with soak.soaking() as session:
        for phase in soak.PHASES:
            warm_up, count = sizes[phase.work]
            assert soak.grown(session.run(phase._replace(warm_up=warm_up, count=count))) == [], phase.work
        monkeypatch.setattr(soak, "SETTLING_SECONDS", 0)
        leak = soak.Phase("leak", lambda _: ["%%remote\nheld = open('/dev/null'), b'x' * 2**23"], 0, 1)
        assert {("rank 0", "descriptors"), ("rank 1", "memory")} <= {gain[:2] for gain in soak.grown(session.run(leak))}


def test_a_cell_keeps_its_text_for_as_long_as_its_code_lives(start):
    mesh = start(2)
    mesh.run("def fail():\n    raise ValueError('from a function')")
    mesh.run("class Crash:\n    def now(self):\n        __import__('ctypes').string_at(0)  # an old line")
    mesh.run("try:\n    1 / 0  # in a traceback\nexcept ZeroDivisionError as error:\n    kept = error")
    forgotten = mesh.run(NAME, ranks=0, out=True)
    for number in range(400):
        mesh.run(f"def replaced():\n    return {number}", ranks=number % 2 if number < 200 else None)
    assert max(mesh.run(COUNT_TEXTS, out=True).values()) <= 140
    ask = mesh._link.debugger.source.call_one
    assert [bool(ask(name).get()) for name in (forgotten, mesh.run(NAME, ranks=0, out=True))] == [False, True]
    with pytest.raises(RemoteError) as caught:
        mesh.run("fail()")
    assert "raise ValueError('from a function')" in caught.value.report
    assert "in a traceback" in mesh.run("import traceback; traceback.format_exception(kept)[1]", ranks=0, out=True)
    with pytest.raises(RemoteError) as caught:
        mesh.run("Crash().now()", ranks=1)
    assert "# an old line" in caught.value.report  # Only the coordinator can tell that.


def test_functions_that_arrive_leave_no_text_behind():
    def travelled(number):
        name, text, names = f"<sent-{number}>", f"def sent():\n    return {number}\n", {"__name__": "__main__"}
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        exec(compile(text, name, "exec"), names)
        payload = dump(names.pop("sent"))
        del linecache.cache[name]
        return payload.load()

    first = travelled(0)
    for number in range(1, 500):
        travelled(number)
    assert inspect.getsource(first) == "def sent():\n    return 0\n"
    assert sum(name.startswith("<sent-") for name in linecache.cache) <= 140


def test_of_an_actor_that_has_ended_only_its_report_is_kept(spawn_procs):
    def count_runners():
        import gc

        from monarch.runtime.runner import Runner

        gc.collect()
        return sum(issubclass(type(each), Runner) for each in gc.get_objects())

    procs = spawn_procs()
    helpers = [procs.spawn("helper", Helper) for _ in range(30)]
    for helper in helpers:
        helper.stop("it was done").get()
    assert procs.spawn("counter", Helper).run.call_one(count_runners).get() < 5
    with pytest.raises(SupervisionError, match="it was done"):
        helpers[0].hear.call_one(bytes(1 << 20)).get()
