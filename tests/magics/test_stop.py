"""Stop, timeouts, and ranks that are busy, stuck or dead, in a real kernel."""

import os
import signal

import pytest

from tests.support import is_alive, monarch, wait_until

SUM = "%remote total = torch.tensor(rank); dist.all_reduce(total); total.item(), kept"


@pytest.fixture
def mesh(kernel):
    kernel.ok("%monarch start 3 --backend gloo\n%remote import asyncio, ctypes, os, time; kept = 'kept'")
    return kernel


def begin(mesh, code, options=""):
    return mesh.read_until(mesh.send(f"%%remote {options}\ndist.barrier(); print('begun')\n{code}"), lambda r: r.stdout)


def assert_healthy(mesh):
    assert mesh.ok(SUM).shown == ["[0-2] (3, 'kept')"]


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "time.sleep(999)",
        "await asyncio.sleep(999)\nkept = 'resumed'",
        "!sleep 999; sleep 999\nkept = 'went on'",
        "while True: print('flood' * 20)",
        "while True: dist.all_reduce(torch.ones(1000))",
        "dist.all_reduce(torch.ones(1)) if rank else time.sleep(999)",
        "dist.recv(torch.ones(1)) if rank else time.sleep(999)",
        "dist.new_group() if rank else time.sleep(999)",
        "dist.monitored_barrier() if rank else time.sleep(999)",
    ],
)
def test_stop_frees_the_ranks_however_often_it_is_pressed(mesh, code):
    running = begin(mesh, code)
    for _ in range(3):
        mesh.interrupt()
    result = mesh.finish(running)
    assert (result.status, result.error_name) == ("error", "KeyboardInterrupt")
    assert "did not stop" not in result.error
    mesh.ok("%remote await asyncio.sleep(0.01)")
    assert_healthy(mesh)


def test_stop_during_a_pull_shows_none_of_our_frames(mesh, tmp_path):
    wait = f"open('{tmp_path}/begun', 'w').close()\n        while not os.path.exists('{tmp_path}/go'): time.sleep(0.01)"
    mesh.ok(f"%%remote\nclass Slow:\n    def __reduce__(self):\n        {wait}\nslow = Slow()")
    running = mesh.send("%monarch pull slow")
    wait_until((tmp_path / "begun").exists)
    mesh.interrupt()
    assert mesh.finish(running).error == "%monarch pull was interrupted."
    (tmp_path / "go").touch()
    assert_healthy(mesh)


def test_a_timeout_acts_like_stop(mesh):
    result = mesh.fails("%%remote --timeout 0.2\ndist.barrier() if rank else time.sleep(999)")
    assert "timed out after 0.2 s" in result.error
    assert "[0-2] KeyboardInterrupt on line 1" in result.error
    assert_healthy(mesh)


def test_a_rank_stuck_in_native_code_is_named_and_later_cells_refuse(mesh, tmp_path):
    hold_gil = f"ctypes.PyDLL(None).system(b'until [ -e {tmp_path}/go ]; do sleep 0.05; done')"
    running = begin(mesh, f"if rank == 1: {hold_gil}\ndist.barrier()")
    mesh.interrupt()
    error = mesh.finish(running).error
    assert "Rank 1 did not stop" in error
    assert "line 2, in <module>\n    if rank == 1: ctypes" in error
    assert "%monarch restart --ranks 1" in error
    assert "rank 1 did not stop" in mesh.fails("%remote kept").error
    assert mesh.ok("%remote --ranks 0,2 time.sleep(0.2); kept").shown == ["[0,2] 'kept'"]
    (tmp_path / "go").touch()
    wait_until(lambda: "did not stop" not in mesh.ok("%monarch status").stdout)
    assert_healthy(mesh)


def test_a_stuck_rank_can_be_replaced(mesh):
    mesh.ok("%%remote --setup\nkept = 'kept'")
    assert (
        "Rank 2 did not stop"
        in mesh.fails("%remote --timeout 0.1 rank == 2 and ctypes.PyDLL(None).system(b'sleep 999')").error
    )
    mesh.ok("%monarch restart --ranks 2")
    assert_healthy(mesh)


def test_an_error_shows_while_other_ranks_run_and_progress_names_them(mesh, tmp_path):
    running = mesh.send(
        f"%%remote\n1 / rank\nwhile rank == 2 and not os.path.exists('{tmp_path}/go'): time.sleep(0.01)"
    )
    mesh.read_until(running, lambda result: "ZeroDivisionError" in result.stderr and result.progress)
    assert running.progress[0].startswith("Still running on rank 2 (")
    (tmp_path / "go").touch()
    result = mesh.finish(running)
    assert result.error == "[0] ZeroDivisionError: division by zero (traceback above)"
    assert result.progress[-1] == ""


def test_a_background_cell_can_be_inspected_followed_and_interrupted(mesh):
    mesh.ok("""
        %%remote --bg
        def train():
            step = 7
            print("started")
            while rank == 2: time.sleep(0.01)
            dist.all_reduce(torch.ones(1))
        train()
    """)
    wait_until(lambda: "[0-1] in all_reduce on line 5" in mesh.ok("%monarch stacks").stdout)
    stacks = monarch("stacks", "shared-one").stdout
    assert ("[2] running on line 4" in stacks, "_dynamo" in stacks) == (True, False)
    assert mesh.ok("%monarch status").stdout.count("waiting in all_reduce") == 2
    assert mesh.ok("%monarch peek {'step': step}['step'] + rank // 2").stdout == "[0-1] 7\n[2] 8\n"
    assert mesh.ok("%monarch peek nothing --ranks 1").stdout == "[1] NameError: name 'nothing' is not defined\n"
    assert "cannot run here" in mesh.ok("%monarch peek dist.barrier()").stdout
    for line in ("%remote 1", "%monarch pull kept"):
        assert "A cell is still running on ranks 0-2" in mesh.fails(line).error
    following = mesh.read_until(mesh.send("%monarch wait"), lambda result: "started" in result.stdout)
    mesh.interrupt()
    assert "The cell goes on" in mesh.finish(following).error
    assert "[2] KeyboardInterrupt on line 4" in mesh.ok("%monarch interrupt").stdout
    assert mesh.ok("%monarch interrupt").stdout == "No cell is running.\n"
    assert_healthy(mesh)


@pytest.mark.parametrize(
    ("death", "signs"),
    [
        ("ctypes.string_at(0)", ["was killed by SIGSEGV", "last known stack", "line 3, in <module>"]),
        ("os.kill(os.getpid(), 9)", ["was killed by SIGKILL", "ran out of memory"]),
        ("os._exit(7)", ["exited with code 7"]),
    ],
)
def test_a_rank_dies_and_is_replaced(mesh, death, signs):
    mesh.ok("%%remote --setup\nkept = 'kept'; pair = dist.new_group([0, 2])")
    mesh.ok("%remote mine = rank")
    error = mesh.fails(f"%%remote\nif rank == 0:\n    print('last words')\n    {death}\ndist.barrier()").error
    for sign in ["Rank 0 (pid ", *signs, "  last words", "[1-2] waited in barrier on line 4", "restart --ranks 0"]:
        assert sign in error
    assert "gloo" not in error
    assert "--ranks 1-2" in mesh.fails("%remote 1").error
    assert "rank 0 is dead" in mesh.fails("%remote --ranks 1-2 dist.barrier()").error
    assert "rank 0 cannot" in mesh.fails("%monarch restart --ranks 1").error
    mesh.ok("%monarch pull mine --ranks 2\n%monarch restart --ranks 0")
    assert_healthy(mesh)
    mesh.ok("%remote x = torch.ones(1); rank != 1 and dist.all_reduce(x, group=pair); dist.barrier(dist.new_group())")
    assert mesh.ok("%remote x.item(), 'mine' in dir()").shown == [
        "[0] (2.0, False)",
        "[1] (1.0, True)",
        "[2] (2.0, True)",
    ]


def test_a_background_failure_is_announced_and_never_lost(mesh):
    started = mesh.ok("%remote --bg 1 / rank")
    assert "The background cell has failed: [0] ZeroDivisionError" in wait_until(
        lambda: started.stderr or mesh.ok("pass").stderr
    )
    assert "    1 / rank" in mesh.ok("%remote pass").stderr
    assert mesh.ok("%remote pass").stderr == ""


def test_a_death_while_idle_is_shown_once_and_interrupts_nothing(mesh):
    mesh.ok("%remote --ranks 1 --out pid os.getpid()")
    os.kill(pid := mesh.value("pid"), signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))
    notice = wait_until(lambda: mesh.ok("pass").stderr)
    assert "Rank 1 (pid " in notice
    status = mesh.ok("%monarch status")
    assert ("dead (killed by SIGKILL)" in status.stdout, status.stderr) == (True, "")


def test_a_setup_cell_that_needs_the_other_ranks_gets_an_answer(mesh):
    mesh.ok("%%remote --setup\nkept = 'kept'\ndist.barrier()")
    error = mesh.fails("%monarch restart --ranks 1").error
    assert "The setup cell that begins `kept = 'kept'` needs the other ranks" in error
    assert "[1] waited in barrier on line 2" in error
    assert_healthy(mesh)
    mesh.ok("%monarch restart")
    assert_healthy(mesh)


def test_a_sticky_cuda_error_says_to_restart(mesh):
    error = mesh.fails("%remote --ranks 1 raise RuntimeError('CUDA error: device-side assert triggered')").error
    assert "rank 1 cannot use the GPU again. To replace it: `%monarch restart --ranks 1`" in error
