"""The Monarch kernel and the REPL start a fork server at once. Only the time of a start may show that."""

import contextlib
import os
import signal
from pathlib import Path

import pexpect
import psutil
import pytest

from monarch.runtime.addresses import runtime_root
from tests.support import MONARCH, is_alive, our_processes, run_script, wait_until


@pytest.fixture(autouse=True)
def no_earlier_meshes():
    (runtime_root() / "latest-size").unlink(missing_ok=True)


def servers_in(folder):
    for process in our_processes():
        with contextlib.suppress(psutil.Error):
            if "monarch.hosts.fork_server" in process.cmdline() and process.cwd() == str(folder):
                yield process


def server_in(folder):
    return wait_until(lambda: next(servers_in(folder), None), what="a fork server")


def parent_of_ranks(kernel):
    return int(kernel.ok("%remote import os; print(os.getppid())").stdout.split()[-1])


def finish_importing(server):
    """Until then it has torch's libraries yet to load, or is running."""

    def is_waiting():
        return "libtorch_python" in Path(f"/proc/{server.pid}/maps").read_text() and server.status() == "sleeping"

    wait_until(is_waiting, what="the server to wait")


def test_the_first_mesh_is_forked_from_the_early_server(new_kernel, tmp_path):
    (runtime_root() / "latest-size").write_bytes(b"\xffdamaged")
    for harmless in ("helpers.py", "torch.ipynb"):
        (tmp_path / harmless).write_text("VALUE = 7")
    kernel, early = new_kernel(), server_in(tmp_path)
    command = early.cmdline()
    kernel.ok("%monarch start")
    assert (parent_of_ranks(kernel), early.cmdline()) == (early.pid, command)
    assert kernel.ok("%remote import helpers; print(helpers.VALUE)").stdout == "[0-1] 7\n"


def test_no_command_line_shows_the_kernels_variables(new_kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "only-for-me")
    kernel, early = new_kernel(), server_in(tmp_path)
    kernel.ok("%monarch start")
    assert parent_of_ranks(kernel) == early.pid
    assert not [each for each in (early, early.parent()) if "only-for-me" in "".join(each.cmdline())]


@pytest.mark.parametrize("name", ["tqdm", "pynvml"], ids=["installed", "optional"])
def test_a_file_beside_the_notebook_runs_only_once_a_mesh_is_started(new_kernel, tmp_path, name):
    (tmp_path / f"{name}.py").write_text("open('ran', 'w').close()\nraise ImportError")
    kernel, early = new_kernel(), server_in(tmp_path)
    finish_importing(early)
    assert not (tmp_path / "ran").exists()
    kernel.ok("%monarch start")
    assert (tmp_path / "ran").exists()


def test_ranks_get_what_has_been_put_on_the_path_since(new_kernel, tmp_path, monkeypatch):
    (target := tmp_path / "target").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)
    kernel, early = new_kernel(), server_in(tmp_path)
    finish_importing(early)
    (target / "tqdm.py").write_text("import os\nos.environ['SAW_NEW'] = 'yes'\nraise ImportError")
    assert kernel.ok("%monarch start\n%remote import os; print(os.environ['SAW_NEW'])").stdout.endswith("[0-1] yes\n")


def test_ranks_are_in_a_folder_that_has_been_made_anew(new_kernel, tmp_path):
    kernel, early = new_kernel(), server_in(tmp_path)
    finish_importing(early)
    tmp_path.rmdir()
    tmp_path.mkdir()
    (tmp_path / "data.txt").write_text("fresh")
    kernel.ok(f"import os; os.chdir({str(tmp_path)!r})\n%monarch start")
    assert kernel.ok("%remote print(open('data.txt').read())").stdout == "[0-1] fresh\n"


def test_the_size_of_the_last_mesh_is_expected_again(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.ok("%monarch start 1")
    kernel.shut_down()
    wait_until(lambda: not list(servers_in(tmp_path)))
    kernel, early = new_kernel(), server_in(tmp_path)
    kernel.ok("%monarch start 1")
    assert parent_of_ranks(kernel) == early.pid


def test_the_repl_has_a_head_start_too(tmp_path):
    with pexpect.spawn(MONARCH, ["repl"], cwd=tmp_path, encoding="utf-8", env={**os.environ, "TERM": "dumb"}) as repl:
        early = server_in(tmp_path)
        repl.expect("In ")
        repl.sendline("%monarch start")
        repl.expect("Started")
        assert len(early.children()) == 3
        repl.sendline("exit")
        repl.expect(pexpect.EOF)


@pytest.mark.parametrize(
    ("change", "reading", "expected"),
    [
        ("os.environ['TORCHDYNAMO_VERBOSE'] = '1'", "torch._dynamo.config.verbose", "True"),
        ("os.chdir('/')", "os.getcwd()", "/"),
        ("sys.path.append('/late')", "sys.path[-1]", "/late"),
        ("os.umask(0o027)", "oct(os.umask(0))", "0o27"),
        ("resource.setrlimit(resource.RLIMIT_CPU, (999, 999))", "resource.getrlimit(resource.RLIMIT_CPU)[0]", "999"),
        ("os.setpriority(os.PRIO_PROCESS, 0, 19)", "os.nice(0)", "19"),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "len(os.sched_getaffinity(0))", "1"),
    ],
)
def test_ranks_inherit_what_the_kernel_has_changed_since(new_kernel, tmp_path, change, reading, expected):
    kernel, early = new_kernel(), server_in(tmp_path)
    kernel.ok(f"import os, resource, sys\n{change}\n%monarch start")
    assert kernel.ok(f"%remote import os, resource, sys; print({reading})").stdout == f"[0-1] {expected}\n"
    wait_until(lambda: not is_alive(early.pid), what="the early server to end")


@pytest.mark.parametrize("victim", ["server", "agent"])
def test_a_start_does_not_need_the_early_processes(new_kernel, tmp_path, victim):
    kernel, early = new_kernel(), server_in(tmp_path)
    (early if victim == "server" else early.parent()).kill()
    wait_until(lambda: not psutil.pid_exists(early.pid) or (victim == "agent" and not is_alive(early.pid)))
    kernel.ok("%monarch start")
    assert parent_of_ranks(kernel) != early.pid


def test_a_kernel_that_is_killed_with_no_mesh_leaves_nothing(new_kernel, tmp_path):
    kernel, early = new_kernel(), server_in(tmp_path)
    agent = early.parent()
    folder = os.path.dirname(os.readlink(f"/proc/{agent.pid}/fd/2"))
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not (is_alive(early.pid) or is_alive(agent.pid) or os.path.exists(folder)))


def test_an_unusable_runtime_folder_is_reported_by_the_start(new_kernel, tmp_path, monkeypatch):
    usable = os.environ["MONARCH_RUNTIME_DIR"]
    with monkeypatch.context() as patch:
        patch.setenv("MONARCH_RUNTIME_DIR", "/" + "long" * 20)
        kernel = new_kernel()
    assert "too long to hold sockets" in kernel.fails("%monarch start").error
    kernel.ok(f"%env MONARCH_RUNTIME_DIR={usable}\n%monarch start")


def test_a_server_that_is_not_wanted_ends(tmp_path):
    script = """
        import os, sys, psutil
        from monarch.hosts import agent_launch, environment
        from tests.support import wait_until

        agent_launch.launch_early(os.environ, environment.current([]), seconds=1)
        agent = psutil.Process(agent_launch.launch("").process.pid)
        wait_until(agent.children)
        wait_until(lambda: not agent.children())
        print(agent.is_running())
    """
    assert run_script(script).stdout == "True\n"
