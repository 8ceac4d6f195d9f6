"""Other users, tight limits, odd paths and full disks."""

import shlex
import subprocess
import sys
import textwrap

import pytest

from tests.endurance import sandbox
from tests.support import MONARCH, wait_until

pytestmark = pytest.mark.skipif(bool(sandbox.missing()), reason=sandbox.missing() or "")

ODD = "/tmp/Zoë's files (old)/" + "a long name with $paces " * 6


@pytest.fixture
def machine():
    with sandbox.running() as machine:
        yield machine
        wait_until(lambda: not machine.processes(), what="the users' processes to end")


def run(user, *command):
    return subprocess.run([*user, *command], capture_output=True, text=True, timeout=100)


def test_all_works_beside_another_user_with_odd_paths_and_many_descriptors(machine):
    names = ["HOME", "TMPDIR", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "directory"]
    folders = {name: f"{ODD}/my {name}" for name in names}
    machine.as_root(f"install -d -o 4001 {shlex.join(folders.values())}; install -d -o 4002 /tmp/plain")
    odd = machine.as_user(4001, descriptors="1024:4096", **folders)
    plain = machine.as_user(4002, "/tmp/plain", HOME="/tmp/plain")
    start = "import monarch_kernel; monarch_kernel.start(2, name='work', keep=True).run('dist.barrier()')"
    for result in (run(plain, sys.executable, "-c", start), run(odd, sys.executable, "-m", "tests.endurance.tour")):
        assert result.returncode == 0, result.stderr

    prying = run(machine.as_user(4002, MONARCH_RUNTIME_DIR="/tmp/monarch-4001"), MONARCH, "stop", "work")
    assert prying.stderr.startswith("Error: /tmp/monarch-4001 must be a folder of yours")
    assert run(plain, MONARCH, "stop", "work").returncode == 0
    assert [run(user, MONARCH, "ps").stdout.count("work") for user in (odd, plain)] == [1, 0]
    assert run(odd, MONARCH, "stop", "work").returncode == 0


def test_a_full_disk_costs_only_lines_of_the_log(machine):
    """The logs and the runtime folder share it, as they often do."""
    machine.as_root("mkdir /tmp/disk; mount -t tmpfs -o size=2m,mode=1777 none /tmp/disk")
    user = machine.as_user(4001, HOME="/tmp", XDG_STATE_HOME="/tmp/disk/state", MONARCH_RUNTIME_DIR="/tmp/disk/a run")
    script = r"""
        import contextlib, os, pytest, monarch_kernel
        from monarch.actor import this_host

        def fill():
            with contextlib.suppress(OSError), open("/tmp/disk/filler", "ab", buffering=0) as filler:
                while True:
                    filler.write(bytes(4096))

        mesh, procs, other = monarch_kernel.start(2), this_host().spawn_procs(), this_host().spawn_procs()
        mesh.run("print('before')")
        fill()
        total = "x = torch.ones(1); [dist.all_reduce(x.fill_(1)) for _ in range(300)]; x.item()"
        assert mesh.run("print('lost ' * 4000); print('shown')\n" + total, out=True).values() == [2, 2]
        with pytest.raises(monarch_kernel.RemoteError, match="AssertionError"):
            mesh.run("assert rank\ndist.barrier()")
        fill()
        mesh.restart(ranks=1)
        assert mesh.run(total, out=True).values() == [2, 2]
        fill()
        procs.stop().get()
        fill()
        with pytest.raises(monarch_kernel.MonarchError, match="No space left on device.*MONARCH_RUNTIME_DIR"):
            monarch_kernel.start(1, name="another")
        mesh.take_over()

        os.remove("/tmp/disk/filler")
        mesh.run("print('after')")
        assert all(word in mesh.logs() for word in ("before", "could not all be saved (No space left", "after"))
    """
    result = run(user, sys.executable, "-c", textwrap.dedent(script))
    assert result.returncode == 0, result.stderr
    assert "[0-1] shown" in result.stdout


def test_a_mesh_asks_no_name_server(tmp_path):
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n")
    script = """
        import contextlib, select, socket, monarch_kernel

        silent = socket.socket(type=socket.SOCK_DGRAM)
        silent.bind(("127.0.0.1", 53))
        mesh = monarch_kernel.start(2)
        with contextlib.suppress(monarch_kernel.RemoteError):
            mesh.run("1 / rank; dist.barrier()")
        mesh.run("dist.barrier()")
        print(select.select([silent], [], [], 0)[0] == [])
        mesh.run("import socket; print(socket.getfqdn('192.0.2.1'))", ranks=0)
        print(select.select([silent], [], [], 0)[0] == [])
    """
    prepare = 'ip link set lo up; for name in resolv.conf hosts; do mount --bind $name /etc/$name; done; exec "$@"'
    isolated = ["env", f"--chdir={tmp_path}", "unshare", "--mount", "--net", "sh", "-ec", prepare, "sh"]
    result = run(isolated, sys.executable, "-c", textwrap.dedent(script))
    assert (result.stdout, result.stderr) == ("True\n[0] 192.0.2.1\nFalse\n", "")
