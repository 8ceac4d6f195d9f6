import gzip
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from monarch.actor import Actor, SupervisionError, current_rank, endpoint, this_host
from monarch.hosts.client import host_client
from monarch.runtime.addresses import runtime_root
from monarch.runtime.node import Node, Sink
from tests.support import is_alive, lines_of, run_script, wait_until

SCRIPT = """
import os, sys, time
from monarch.actor import Actor, current_rank, endpoint, this_host

class Runner(Actor):
    @endpoint
    def run(self, function):
        return function()

procs = this_host().spawn_procs({"gpus": 2})
runners = procs.spawn("runners", Runner)
"""


class Runner(Actor):
    @endpoint
    def run(self, function):
        return function()


def start_daemon():
    """A grandchild in a session of its own, whose parent has gone."""
    return int(subprocess.check_output("setsid sleep 1000 >/dev/null 2>&1 & echo $!", shell=True))


def run_on(procs, function):
    return procs.spawn("runner", Runner).run.call(function).get().values()


def test_procs_inherit_the_present_environment_directory_and_path(spawn_procs, monkeypatch, tmp_path):
    run_on(spawn_procs(), lambda: None)
    (tmp_path / "only_here.py").write_text("import os\nSEEN = os.environ['SET_LATE'], os.getcwd()")
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert run_on(spawn_procs(), lambda: __import__("only_here").SEEN) == [("yes", str(tmp_path))]


def test_forks_have_their_own_random_streams(spawn_procs):
    import random

    import numpy as np
    import torch

    draws = run_on(spawn_procs(gpus=3), lambda: (torch.rand(1).item(), np.random.rand(), random.random()))
    assert [len(set(stream)) for stream in zip(*draws, strict=True)] == [3, 3, 3]


def test_procs_can_be_new_interpreters(spawn_procs, monkeypatch):
    monkeypatch.setenv("MONARCH_START_METHOD", "spawn")
    assert len(set(run_on(spawn_procs(gpus=2), lambda: hash("a fork would share this")))) == 2


def test_stopping_ends_a_proc_as_python_does(spawn_procs, tmp_path):
    def leave_things_open():
        import atexit
        from concurrent.futures import ThreadPoolExecutor

        sys.kept = [open(tmp_path / "plain", "w"), gzip.open(tmp_path / "zipped", "wt"), ThreadPoolExecutor()]  # noqa: SIM115
        sys.kept[0].write("plain")
        sys.kept[1].write("zipped")
        sys.kept[2].submit(lambda: (time.sleep(0.1), (tmp_path / "pool").touch()))
        threading.Thread(target=time.sleep, args=[1000], daemon=False).start()
        atexit.register((tmp_path / "atexit").touch)

    procs = spawn_procs()
    runner = procs.spawn("runner", Runner)
    runner.run.broadcast(leave_things_open)
    procs.stop().get()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["atexit", "plain", "pool", "zipped"]
    assert (tmp_path / "plain").read_text() == "plain"
    assert gzip.decompress((tmp_path / "zipped").read_bytes()) == b"zipped"
    with pytest.raises(SupervisionError, match="stopped"):
        runner.run.call_one(int).get()
    with pytest.raises(RuntimeError, match="already been stopped"):
        procs.spawn("late", Runner).initialized.get()


def test_a_proc_runs_its_own_finalizers_and_not_those_of_the_fork_server(spawn_procs, tmp_path):
    import torch  # noqa: F401  So that the server imports it.

    def finalize():
        import weakref

        due = sum(each.atexit for each in weakref.finalize._registry)
        weakref.finalize(sys, (tmp_path / "finalized").touch)
        return due, len(weakref.finalize._registry)

    procs = spawn_procs()
    ((due, known),) = run_on(procs, finalize)
    procs.stop().get()
    assert due == 0 < known - 1
    assert (tmp_path / "finalized").exists()


def test_torchs_compile_times_are_laid_out_only_if_they_are_logged(spawn_procs, tmp_path):
    import torch._dynamo  # noqa: F401

    def watch_report():
        utils, rank = sys.modules["torch._dynamo.utils"], current_rank().rank
        utils.compile_times = lambda **_: (tmp_path / str(rank)).touch()
        utils.log.setLevel(["WARNING", "INFO"][rank])

    procs = spawn_procs(gpus=2)
    run_on(procs, watch_report)
    procs.stop().get()
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_a_resting_node_ticks_again_for_whoever_needs_it():
    node, ticked = Node(str(runtime_root() / "resting"), tick_seconds=0.01), threading.Event()
    sink = Sink()
    sink.tick = ticked.set
    node.start()
    wait_until(lambda: node._is_resting)
    node.keep_ticking(sink)
    assert ticked.wait(30)
    node.ticking.discard(sink)
    wait_until(lambda: node._is_resting)
    node.close()


def test_stopping_a_mesh_ends_its_daemons_and_no_others(spawn_procs):
    first, second = spawn_procs(), spawn_procs()
    (doomed,), (spared,) = run_on(first, start_daemon), run_on(second, start_daemon)
    first.stop().get()
    assert (is_alive(doomed), is_alive(spared)) == (False, True)


def test_only_the_original_can_be_stopped_and_sizes_are_checked(spawn_procs):
    with pytest.raises(ValueError, match="slice or a copy"):
        spawn_procs(gpus=2).slice(gpus=0).stop()
    for size, message in [(0, "at least 1"), (1.5, "whole number"), (10**6, "Ask for fewer")]:
        with pytest.raises(ValueError, match=message):
            this_host().spawn_procs({"gpus": size})


def test_a_script_prints_all_output_with_ranks_and_needs_no_torch():
    result = run_script(
        SCRIPT
        + """
def chatter():
    import ctypes
    print("python")
    ctypes.CDLL(None).printf(b"c\\n")
    os.system("echo child")
    print("warning", current_rank().rank, file=sys.stderr)
    print("no newline", end="")

runners.run.broadcast(chatter)
assert not {"torch", "IPython"} & set(sys.modules)
"""
    )
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        assert lines_of(result.stdout, rank) == ["python", "c", "child", "no newline"]
        assert lines_of(result.stderr, rank) == [f"warning {rank}"]


@pytest.mark.parametrize("victim", ["client", "agent", "fork server"])
def test_nothing_survives_a_sigkill(victim):
    source = f"""{SCRIPT}
def misbehave():
    import subprocess
    return int(subprocess.check_output("setsid sleep 1000 >/dev/null 2>&1 & echo $!", shell=True)), os.getpid()

print(*(pid for pids in runners.run.call(misbehave).get().values() for pid in pids), flush=True)
runners.run.call(lambda: __import__("ctypes").PyDLL(None).sleep(1000)).get()  # It holds the GIL.
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as client:
        pids = list(map(int, client.stdout.readline().split()))
        server = psutil.Process(pids[1]).parent()
        victims = {"client": client.pid, "agent": server.ppid(), "fork server": server.pid}
        os.kill(victims[victim], signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, [*pids, *victims.values()])), seconds=10)
        assert victim == "client" or f"ended with its {victim.replace('agent', 'host agent')}" in client.stderr.read()


def test_a_fork_server_that_cannot_import_says_why(spawn_procs, monkeypatch, tmp_path):
    (tmp_path / "psutil.py").write_text("raise ImportError('broken on purpose')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SupervisionError, match="broken on purpose"):
        spawn_procs().initialized.get()


def test_sockets_are_in_a_private_folder(spawn_procs, monkeypatch, tmp_path_factory):
    (pid,) = run_on(spawn_procs(), os.getpid)
    for process in map(psutil.Process, (pid, host_client().agent_process.pid)):
        assert process.net_connections("inet") == []
        paths = {each.laddr for each in process.net_connections("unix") if each.laddr}
        assert paths
        assert all(path.startswith(f"{runtime_root()}/") for path in paths)
    assert runtime_root().stat().st_mode & 0o777 == 0o700
    shared = runtime_root() / "open"
    shared.mkdir()
    shared.chmod(0o755)
    monkeypatch.setenv("MONARCH_RUNTIME_DIR", str(shared))
    with pytest.raises(PermissionError, match="0700"):
        runtime_root()
