"""The prompt inside a cell, through a real kernel."""

import os
import signal

import pytest

from tests.support import is_alive, wait_until

STEP = """
%%remote
def step(scale):
    loss = torch.tensor([scale * (rank // 2)])
    breakpoint()
    dist.all_reduce(loss)
    print("sum", loss.item())
    return loss
result = step(5)
done = True
"""
ACTOR = """
from monarch.actor import Actor, debug_client, endpoint, this_host
class Divider(Actor):
    @endpoint
    {}def divide(self, by):
        breakpoint()
        return 6 // by
procs = this_host().spawn_procs({{"hosts": 1, "gpus": 3}})
dividers = procs.slice(gpus=slice(1, 3)).spawn("dividers", Divider)
"""


@pytest.fixture
def mesh(kernel):
    kernel.ok("%monarch start hosts=1 gpus=3 --backend gloo")
    kernel.ok("%remote import asyncio, gc, os, pdb, sys, threading, time, weakref")
    return kernel


def debug(kernel, code, *lines):
    running = kernel.send(code)
    for line in lines:
        kernel.answer(line)
    return kernel.finish(running)


def assert_healthy(mesh):
    assert mesh.ok("%remote x = torch.ones(1); dist.all_reduce(x); x.item(), sys.gettrace()").shown == [
        "[0-2] (3.0, None)"
    ]


def test_commands_go_to_all_ranks_and_equal_replies_merge(mesh):
    running = mesh.send(STEP)
    assert mesh.answer("cast ranks(:) p loss") == "monarch_dbg> "
    for line in ["n", "w", "ll", "cast ranks(gpus=(0,2), hosts=0) p 'chosen'", "cast ranks(0,) n", "help", "c"]:
        mesh.answer(line)
    out = mesh.finish(running).stdout
    assert out.startswith("MONARCH DEBUGGER")
    for expected in ["[0-2] stopped in step at", "[0-1] tensor([0])\n[2] tensor([5])", "[0,2] 'chosen'", "[0-2] sum 5"]:
        assert expected in out
    assert "-> result = step(5)" in out
    assert "4  ->\t    dist.all_reduce(loss)" in out
    assert "cast ranks(0,) n\n                 ^" in out
    assert ".py" not in out
    assert_healthy(mesh)


def test_a_rank_that_steps_into_a_collective_shows_as_running(mesh):
    out = debug(mesh, STEP, "n", "ranks 0", "n", "list", "ranks", "ranks :", "n", "p loss.item()", "c").stdout
    assert "[0] (running)\n[0] running, from step" in out
    assert out.count("Commands go to rank 0.") == 2
    assert "sum 5" in out


def test_breakpoints_outlast_continue_but_not_the_cell(mesh):
    result = debug(mesh, STEP, "b 8", "c", "p result.item()", "!result = 'changed'", "c")
    assert "[0-2] 5\n" in result.stdout
    assert mesh.ok("%remote result, done").shown == ["[0-2] ('changed', True)"]
    assert "Breakpoint 1 at" in debug(mesh, STEP, "b 8", "clear", "c").stdout


def test_a_bar_that_has_just_ended_is_shown_before_the_prompt(mesh):
    running = mesh.send("%%remote\nfrom tqdm import tqdm\nfor _ in tqdm(range(3)): pass\nbreakpoint()\npass")
    mesh.answer(None)
    mesh.read_until(running, lambda running: "MONARCH DEBUGGER" in running.stdout)
    before_prompt = running.stderr
    mesh.client.input("c")
    assert mesh.finish(running).stderr == before_prompt
    assert before_prompt.startswith("[0-2] 100%|")


def test_attach_replays_the_last_output(mesh):
    running = mesh.send(STEP)
    mesh.answer("attach 2")
    assert mesh.answer("p scale * 9") == "[2] (Pdb) "
    for line in ("detach", "attach 7", "a 2", "detach", "c"):
        mesh.answer(line)
    out = mesh.finish(running).stdout
    assert out.count("\n45\n") == 2
    assert "Rank 7 has not stopped. These have: 0-2." in out


def test_a_statement_of_several_lines(mesh):
    assert "[0-2] 0\n      1\n" in debug(mesh, STEP, "for i in range(2):", "    print(i)", "", "c").stdout


def test_a_header_and_commands_show_with_or_without_a_prompt(mesh):
    code = "%%remote\nx = 7\nbreakpoint(header='Look', commands=['p x'])\npdb.set_trace(commands=['p -x', 'c'])"
    out = debug(mesh, code, "c").stdout
    assert out.startswith("[0-2] Look\n[0-2] 7\nMONARCH DEBUGGER")
    assert out.endswith("-> breakpoint(header='Look', commands=['p x'])\n[0-2] -7\n")


def test_a_breakpoint_takes_a_list_of_commands(mesh):
    running = mesh.send("%%remote\nbreakpoint()\nfor i in range(2):\n    x = i")
    prompts = [mesh.answer(line).strip() for line in ("b 3", "commands", "p 'at', i", "c", "c")]
    assert prompts == ["monarch_dbg>", "monarch_dbg>", "(com)", "(com)", "monarch_dbg>"]
    assert mesh.finish(running).stdout.endswith("[0-2] ('at', 0)\n[0-2] ('at', 1)\n")


def test_await_at_the_prompt(mesh):
    code = "%%remote\nasync def f(x):\n    await pdb.set_trace_async()\n    return x\nawait f(1)"
    lines = ["x = await asyncio.sleep(0.01, rank // 2)", "await missing()", "p $_asynctask.done()", "n", "c"]
    result = debug(mesh, code, *lines)
    for expected in ["[0-2] stopped in f", "[0-2] *** NameError", "[0-2] False\n", "-> return x"]:
        assert expected in result.stdout
    assert (result.shown, result.stderr) == (["[0-1] 0", "[2] 1"], "")
    assert debug(mesh, code, "q").error_name == "KeyboardInterrupt"
    assert_healthy(mesh)


@pytest.mark.parametrize("stop", ["breakpoint()", "await pdb.set_trace_async()"])
def test_code_that_survives_pdbs_quit_stops_again(mesh, stop):
    code = f"%%remote --ranks 0\nfor i in range(2):\n    try: {stop}\n    except Exception: pass"
    assert debug(mesh, code, "cast ranks(0) q", "p 'at', i", "c").stdout.endswith("[0] ('at', 1)\n")


def test_threads_step_apart_with_variables_of_their_own(mesh):
    code = """
        %%remote --ranks 0 --bg
        pdb.set_default_backend("monitoring")
        def work(name):
            breakpoint()
            return name
        threads = [threading.Thread(target=work, args=[name]) for name in "ab"]
        for each in threads: each.start()
        for each in threads: each.join()
    """
    mesh.ok(code.rstrip())
    sessions = "len(__import__('monarch_kernel').current()._link.debugger.list.call_one().get())"
    wait_until(lambda: mesh.value(sessions) == 2)
    lines = ["n", "if name:", "    twice = name * 2", "", "$mine = twice"]
    lines += ["cast ranks(0) $mine, $_frame.f_locals['name'], $_frame.f_lineno"]
    out = debug(mesh, "%monarch debug", *lines, "c").stdout
    assert ("[0] ('aa', 'a', 4)\n" in out, "[0] ('bb', 'b', 4)\n" in out) == (True, True), out


def test_nothing_of_a_session_outlasts_the_cell(mesh):
    code = """
        %%remote
        def inner(): breakpoint()
        def outer():
            global seen
            big = torch.ones(1); seen = weakref.ref(big)
            eval("inner()", {"inner": inner})
        outer()
    """
    debug(mesh, code.rstrip(), "b 1", "u 2", "display big.shape", "$kept = big", "c")
    left = "gc.collect(); seen(), [name for name in dir() if '__pdb' in name], pdb.Pdb._last_pdb_instance"
    assert mesh.ok(f"%remote {left}").shown == ["[0-2] (None, [], None)"]


def test_after_continue_nothing_is_traced_and_compiled_code_runs(mesh):
    code = """
        %%remote --ranks 0
        import dis
        graphs = []
        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False)
        def double(x): return x * 2
        def work():
            breakpoint()
            double(torch.ones(1))
            double(torch.ones(2))
            return [each for each in dis.get_instructions(work, adaptive=True) if "INSTRUMENTED" in each.opname]
        work(), sys.gettrace(), double(torch.ones(1)).item(), len(graphs)
    """
    assert debug(mesh, code.rstrip(), "n", "c").shown == ["[0] ([], None, 2.0, 2)"]


@pytest.mark.parametrize(
    "lines",
    [["q"], [None], ["attach 1", "exit()"], ["debug abs(1)", "exit"], ["x = (", None], ["b 3", "commands", None]],
    ids=str,
)
def test_quit_or_stop_ends_the_cell_on_all_ranks(mesh, lines):
    running = mesh.send("%%remote\nif rank: breakpoint()\ndist.barrier()\ndone = True")
    for line in lines:
        mesh.answer(line)
    if lines[-1] is None:
        mesh.interrupt()
    result = mesh.finish(running)
    assert (result.error_name, "did not stop" in result.error) == ("KeyboardInterrupt", False)
    assert mesh.ok("%remote 'done' in dir()").shown == ["[0-2] False"]
    assert_healthy(mesh)


def test_stop_during_a_command_leaves_the_next_breakpoint_its_prompt(mesh, tmp_path):
    running = mesh.send("%remote breakpoint()")
    mesh.answer(f"os.makedirs('{tmp_path}/begun', exist_ok=True); time.sleep(60)")
    wait_until((tmp_path / "begun").exists)
    mesh.interrupt()
    assert mesh.finish(running).error_name == "KeyboardInterrupt"
    assert debug(mesh, "%remote breakpoint()", "p 6 * 7", "c").stdout.endswith("[0-2] 42\n")


def test_with_no_input_it_says_where_and_goes_on(mesh):
    result = mesh.finish(mesh.send("%%remote\nfor i in range(999):\n    breakpoint()\n    x = i\nx", allow_stdin=False))
    assert "There is no input to debug with" in result.stdout
    assert "stopped in <module> at <remote-" in result.stdout
    assert result.shown == ["[0-2] 998"]


@pytest.mark.parametrize(
    "code",
    [
        "dist.breakpoint(1)",
        "if rank == 1: __import__('pdb').set_trace()\npass",
        "from IPython.core.debugger import set_trace\nif rank == 1: set_trace()\npass",
        "try: 1 / (rank - 1)\nexcept ZeroDivisionError: __import__('pdb').post_mortem()",
        "def work():\n  if rank == 1: breakpoint()\nt = threading.Thread(target=work); t.start(); t.join()",
    ],
)
def test_other_ways_to_stop(mesh, code):
    assert "[1] 11\n" in debug(mesh, f"%%remote\n{code}", "p rank * 11", "c").stdout
    assert_healthy(mesh)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_breakpoint_in_a_data_loaders_worker_says_why_not(mesh, method):
    workers = f"num_workers=1, worker_init_fn=breakpoint, multiprocessing_context='{method}'"
    code = f"torch.utils.data.DataLoader([0], {workers})"
    result = mesh.ok(f"%remote --ranks 0 len(list({code}))")
    assert (result.shown, "num_workers=0" in result.stderr) == (["[0] 1"], True)


def test_a_pause_trips_no_timeout(mesh):
    running = mesh.send("%%remote --timeout 1\nif rank: breakpoint()\ndist.barrier()")
    for line in ("time.sleep(0.6)", "time.sleep(0.6)", "time.sleep(0.6)", "c"):
        mesh.answer(line)
    assert mesh.finish(running).status == "ok"
    days = "[group._get_backend(device).options._timeout.days for group in (dist.group.WORLD, dist.new_group())]"
    assert mesh.ok(f"%remote {days}").shown == ["[0-2] [20, 20]"]


def test_post_mortem_of_the_ranks_that_raised(mesh):
    assert "There is nothing to debug" in mesh.fails("%monarch debug").error
    mesh.fails(
        "%%remote\ndef f(width): return torch.nn.Linear(2, 1)(torch.ones(width))\nf(2 + rank // 2)\ndist.barrier()"
    )
    for ending in ("c", "q"):
        result = debug(mesh, "%monarch debug", "p width", ending)
        assert (result.status, "[2] post-mortem of RuntimeError" in result.stdout) == ("ok", True)
        assert result.stdout.endswith("[2] 3\n")
    assert_healthy(mesh)


def test_a_post_mortem_reaches_the_causes_of_the_error(mesh):
    mesh.fails("%%remote\ndef f(by): 1 / by\ntry: f(0)\nexcept Exception as error: raise ValueError from error")
    out = debug(mesh, "%monarch debug", "exceptions 0", "p by, type($_exception).__name__", "c").stdout
    assert out.endswith("[0-2] (0, 'ZeroDivisionError')\n")


def test_a_cell_that_runs_with_breakpoints_set_is_paused_in_its_own_code(mesh):
    start = "breakpoint(commands=['b 5', 'c'])"
    mesh.ok(f"%%remote --bg\n{start}\ngo = False\nwhile not go:\n    x = 1\nrank")
    wait_until(lambda: "[0-2] True" in mesh.ok("%monarch peek 'x' in globals()").stdout)
    out = debug(mesh, "%monarch debug", "w", "go = True", "clear", "c").stdout
    assert ("stopped in <module>" in out, ".py" in out) == (True, False), out
    assert mesh.ok("%monarch wait").shown == ["[0] 0", "[1] 1", "[2] 2"]


def test_a_background_cell_is_paused_where_it_is(mesh):
    mesh.ok("%%remote --bg\ngo = False\nwhile rank and not go:\n    time.sleep(0.01)\ndist.barrier()\nrank + 0.5")
    wait_until(lambda: "[0] in barrier" in mesh.ok("%monarch stacks").stdout)
    out = debug(mesh, "%monarch debug", "go = True", "c").stdout
    assert "[0] stopped in <module>" in out
    assert "-> dist.barrier()" in out
    assert mesh.ok("%monarch wait").shown == ["[0] 0.5", "[1] 1.5", "[2] 2.5"]


def test_a_background_cell_waits_at_its_breakpoint(mesh):
    mesh.ok("%remote --bg breakpoint()")
    wait_until(lambda: mesh.ok("%monarch status").stdout.count("at a breakpoint") == 3)
    assert "The cell was stopped." in debug(mesh, "%monarch debug", "q").stdout
    assert_healthy(mesh)


def test_a_rank_that_dies_while_attached_returns_the_prompt(mesh):
    mesh.ok("%remote --ranks 1 --out pid os.getpid()")
    pid, running = mesh.value("pid"), mesh.send(STEP)
    mesh.answer("attach 1")
    mesh.answer(None)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))
    mesh.client.input("p 1")
    assert mesh.answer("c") == "monarch_dbg> "
    result = mesh.finish(running)
    assert "(was killed by SIGKILL)" in result.stdout
    assert "restart --ranks 1" in result.error


@pytest.mark.parametrize(
    ("kind", "call"), [("", "dividers.divide.call({}).get()"), ("async ", "await dividers.divide.call({})")]
)
def test_actors_from_a_local_cell(kernel, kind, call):
    kernel.ok(ACTOR.format(kind))
    try:
        result = debug(kernel, call.format(0), "ll", "c", "cast dividers ranks(gpus=2) p by", "c")
        assert "[dividers 1-2] stopped in divide" in result.stdout
        assert "        return 6 // by" in result.stdout
        assert "[dividers 1-2] post-mortem of ZeroDivisionError" in result.stdout
        assert ("[2] 0\n" in result.stdout, result.error_name) == (True, "ActorError")
        assert debug(kernel, call.format(1), "q").status == "error"
        entered = "f = dividers.divide.call(2); d = debug_client(); d.wait_pending_session.call_one().get()\n"
        result = debug(kernel, entered + "d.enter.call_one().get(); print(f.get().values())", "c")
        assert result.stdout.endswith("[3, 3]\n")
    finally:
        kernel.ok("procs.stop().get()")
