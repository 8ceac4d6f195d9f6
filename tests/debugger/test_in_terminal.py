"""`monarch debug`, `enter` and the REPL, through a real pty."""

import contextlib
import os
import signal
import subprocess
import sys

import pexpect
import pytest

from tests.support import MONARCH, monarch, run_script, wait_until

SCRIPT = """
import os, sys, threading
from monarch.actor import Actor, current_rank, debug_client, endpoint, this_host

class Trainer(Actor):
    @endpoint
    def train(self):
        loss_of_step = current_rank().rank // 2
        breakpoint()
        return loss_of_step + 1

procs = this_host().spawn_procs({"gpus": 3})
trainers = procs.spawn("trainers", Trainer)
"""


@contextlib.contextmanager
def terminal(*command):
    environment = {**os.environ, "TERM": "xterm"}
    with pexpect.spawn(command[0], list(command[1:]), env=environment, encoding="utf-8", timeout=40) as pty:
        yield pty


def prompt(pty):
    """Wait for a prompt, and say where the cursor is, as a terminal does. The toolbar is drawn only then."""
    pty.expect_exact("\x1b[6n")
    pty.send("\x1b[1;1R")


def enter(pty, keys, expected):
    prompt(pty)
    pty.send(keys + "\r")
    pty.expect(expected)


@pytest.fixture
def script(tmp_path):
    processes = []

    def run(name="train"):
        (tmp_path / f"{name}.py").write_text(SCRIPT + "print(trainers.train.call().get().values())")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(process := subprocess.Popen([sys.executable, tmp_path / f"{name}.py"], **pipes))
        assert any(line == f"To debug it, run: monarch debug {name}-{process.pid}\n" for line in process.stderr)
        return process

    yield run
    for process in processes:
        process.kill()
        process.communicate()


def test_a_script_waits_through_a_quit_and_a_dead_terminal(script):
    process = script()
    with terminal(MONARCH, "debug") as pty:
        pty.expect_exact("MONARCH DEBUGGER")
        prompt(pty)
        pty.expect(r"\[0-2\] train:\d+ .* focus: all stopped ranks")
        pty.send("p loss_of\t")
        pty.expect_exact("_step")
        pty.send("\r")
        pty.expect_exact("[0-1] 0\r\n[2] 1")
        enter(pty, "cast ranks(1) !loss_of_step = 41", "")
        enter(pty, "exit", "The ranks stay paused")
    with terminal(MONARCH, "debug", "train") as pty:
        enter(pty, "attach 0", "Attached to rank 0")
        pty.kill(signal.SIGKILL)
    with terminal(MONARCH, "debug", str(process.pid)) as pty:
        prompt(pty)
        pty.send("\x12loss_of_step =")  # The history is still there.
        pty.expect("41")
        pty.send("\x07c\r")
        pty.expect(pexpect.EOF)
    assert process.communicate() == ("[1, 42, 2]\n", "")


def test_notices_come_above_the_prompt_and_a_death_returns_it(script):
    process = script()
    with terminal(MONARCH, "debug") as pty:
        enter(pty, "cast ranks(1) p 'pid', __import__('os').getpid()", r"\('pid', (\d+)\)")
        pid = int(pty.match[1])
        enter(pty, "attach 1", "Attached")
        prompt(pty)
        process.send_signal(signal.SIGSTOP)  # It would otherwise end on the death, before that is shown.
        os.kill(pid, signal.SIGKILL)
        process.send_signal(signal.SIGCONT)
        pty.expect(r"was killed by SIGKILL|has ended")
        pty.expect(pexpect.EOF)


def test_source_is_coloured_and_statements_are_indented_or_dropped(script, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    process = script()
    with terminal(MONARCH, "debug") as pty:
        pty.expect(r"-> \x1b\[[\d;]+mbreakpoint")
        enter(pty, "ll", r"\t.*\x1b\[[\d;]+mreturn")
        enter(pty, "for _ in range(2):", "")
        enter(pty, "loss_of_step += 10", "")
        enter(pty, "", "")
        enter(pty, "half = (", "")
        prompt(pty)
        pty.send("\x03")
        prompt(pty)
        pty.send("p $_fr\t")
        pty.expect_exact("ame")
        pty.send(".f_code.co_name\r")
        pty.expect_exact("[0-2] 'train'")
        enter(pty, "exit", "The ranks stay paused")
    monkeypatch.setenv("NO_COLOR", "1")
    with terminal(MONARCH, "debug") as pty:
        pty.expect_exact("-> breakpoint()")
        enter(pty, "c", pexpect.EOF)
    assert process.communicate() == ("[21, 21, 22]\n", "")


def test_several_candidates_are_listed(script):
    assert "has a mesh running" in monarch("debug").stderr
    first, second = script("first"), script("second")
    listed = monarch("debug")
    assert listed.returncode == 1
    assert f"monarch debug first-{first.pid}    (" in listed.stderr
    assert f"monarch debug second-{second.pid}    (" in listed.stderr
    assert "Nothing is named 'third'" in monarch("debug", "third").stderr


def test_the_api_lists_sessions_and_enter_reads_the_programs_input():
    body = """
import time
call, debugger = trainers.train.call(), debug_client()
debugger.wait_pending_session.call_one().get()
while len(rows := debugger.list.call_one().get()) < 3:
    time.sleep(0.01)
print([(row.rank, row.coords, row.actor_id.split("-")[0], row.function) for row in rows][2])
debugger.enter.call_one().get()
print(call.get().values(), debugger.list.call_one().get())
"""
    out = run_script(SCRIPT + body, input="cast trainers ranks(0) !loss_of_step = 9\ncontinue\n").stdout
    assert "(2, {'gpus': 2}, 'trainers', '<string>.train')" in out
    assert out.endswith("[10, 1, 2] []\n")


def test_source_comes_from_the_client_and_threads_stop_too(tmp_path):
    (tmp_path / "only_here.py").write_text(
        "def work():\n    breakpoint()\n    return 'a line that only the client has'\n"
    )
    body = f"""
os.chdir({str(tmp_path)!r})
exec(compile(open("only_here.py").read(), "only_here.py", "exec"))
class Starter(Actor):
    @endpoint
    def start(self):
        thread = threading.Thread(target=work); thread.start(); thread.join()
call = procs.slice(gpus=2).spawn("starter", Starter).start.call_one()
debug_client().wait_pending_session.call_one().get()
debug_client().enter.call_one().get()
call.get()
"""
    out = run_script(SCRIPT + body, input="ll\nc\n").stdout
    assert "[starter 2] stopped in work" in out
    assert "\t    return 'a line that only the client has'" in out


def test_a_notebooks_ranks_from_a_terminal(kernel):
    kernel.ok("%monarch start 2\n%remote --bg x = rank; breakpoint(); x")
    wait_until(lambda: kernel.ok("%monarch status").stdout.count("at a breakpoint") == 2)
    with terminal(MONARCH, "debug", "shared-one") as pty:
        enter(pty, "p x + 100", r"\[1\] 101")
        enter(pty, "c", pexpect.EOF)
    assert kernel.ok("%monarch wait").shown == ["[0] 0", "[1] 1"]


def test_the_repl_prompts_in_place():
    with terminal(MONARCH, "repl", "-n", "2") as pty:
        enter(pty, "%remote x = rank + 7; breakpoint(); print('after', x)", "MONARCH DEBUGGER")
        enter(pty, "p x * 2", r"\[1\] 16")
        enter(pty, "c", r"In \[")
        pty.send("\x1b[1;1Rexit\r")
        pty.expect(pexpect.EOF)
