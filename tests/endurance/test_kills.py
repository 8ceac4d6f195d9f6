"""SIGKILL for each process that a mesh depends on."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest

from monarch.runtime.addresses import runtime_root
from monarch_kernel import MonarchError
from tests.support import is_alive, run_script, wait_until

CAUSES = {
    "agent": "its coordinator ended with its host agent",
    "fork server": "its coordinator ended with its fork server, which was killed by SIGKILL.",
    "coordinator": "its coordinator was killed by SIGKILL, as by `monarch stop` or for lack of memory.",
}
START = "%monarch start 2 --name doomed"
BUSY = """%%remote
import ctypes, os
os.system("setsid sleep 1000 >/dev/null 2>&1 &")
dist.barrier()
print("busy", flush=True)
ctypes.PyDLL(None).sleep(1000)  # It holds the GIL.
"""


def agent_of(kernel):
    kernel.ok("from monarch.hosts.client import host_client")
    return psutil.Process(kernel.value("(host_client().agent(), host_client().agent_process.pid)[1]"))


def wait_for_a_proc(agent):
    """The agent opens its pipes as soon as it is asked for one."""

    def is_asked():
        with contextlib.suppress(FileNotFoundError):  # A descriptor was closed meanwhile.
            return any(each.readlink().is_fifo() for each in Path(f"/proc/{agent.pid}/fd").iterdir())

    wait_until(is_asked, what="the start to reach the agent")


def kill(agent, victim):
    """Returns the processes that must end with it."""
    (server,) = wait_until(agent.children)
    process = {"agent": agent, "fork server": server}.get(victim) or wait_until(server.children)[0]
    doomed = [process, *(server if victim == "coordinator" else process).children(recursive=True)]
    process.kill()
    return doomed


def assert_explained(kernel, cell, victim, doomed):
    error = kernel.finish(cell).error
    assert CAUSES[victim] in error and error.endswith("`%monarch start` starts a new one."), error
    wait_until_gone(doomed)


def wait_until_gone(processes):
    wait_until(lambda: not any(is_alive(each.pid) for each in processes), what="processes to end")


def test_a_kill_is_explained_leaves_nothing_and_the_next_start_works(new_kernel):
    kernel, folders = new_kernel(), set(runtime_root().glob("host-*"))
    for victim in CAUSES:
        agent, cell = agent_of(kernel), kernel.send(START)
        wait_for_a_proc(agent)  # Before that, the start would only launch another agent.
        assert_explained(kernel, cell, victim, kill(agent, victim))
    assert kernel.ok(START).stdout.startswith("Started")
    for victim in CAUSES:
        agent, cell = agent_of(kernel), kernel.read_until(kernel.send(BUSY), lambda cell: "busy" in cell.stdout)
        assert_explained(kernel, cell, victim, kill(agent, victim))
        kernel.ok(START)
        doomed = kill(agent_of(kernel), victim)
        wait_until_gone(doomed[:1])
        assert kernel.ok(START).stdout.startswith("Started")  # At once, which is before the kernel has been told.
        wait_until_gone(doomed)
    assert kernel.ok("%remote x = torch.ones(1); dist.all_reduce(x); print(x.item())").stdout == "[0-1] 2.0\n"
    assert len(set(runtime_root().glob("host-*")) - folders) == 1


def test_a_push_names_the_ranks_that_die_in_it_together(start):
    class Fatal:
        def __reduce__(self):
            return os._exit, (3,)

    with pytest.raises(MonarchError, match=r"^Nothing was pushed: on ranks 0-1, the process exited with code 3\.$"):
        start(2).push(fatal=Fatal())


def test_variables_that_no_process_can_have_cost_no_other_mesh(start):
    other = start(1, name="other")
    for variables in [{"A": 1}, {"A": "\0"}, {"A=B": "c"}, {"A": "x" * 200_000}]:
        with pytest.raises(MonarchError, match="could not be started"):
            start(1, name="bad", env=variables)
    assert other.run("1 + 1", ranks=0, out=True) == 2


def test_a_background_script_ends_in_the_usual_way_when_its_proc_is_killed():
    result = run_script("""
        import atexit, os, signal, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        from monarch.actor import Actor, this_host

        class Doomed(Actor):
            def __init__(self):
                os.kill(os.getpid(), signal.SIGKILL)

        atexit.register(print, "atexit")
        try:
            this_host().spawn_procs().spawn("doomed", Doomed)
            time.sleep(60)
        finally:
            print("finally")
    """)
    assert (result.returncode != 0, result.stdout) == (True, "finally\natexit\n")
    assert "was killed by SIGKILL" in result.stderr
