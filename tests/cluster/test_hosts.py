"""The actor API across workers on this machine, which talk only through their ports."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import numpy
import pytest
import torch
import zmq

from monarch.actor import (
    ActorError,
    Channel,
    SupervisionError,
    attach_to_workers,
    current_rank,
    start_worker_loop_forever,
    this_host,
    this_proc,
)
from monarch.links import curve, key, packet
from monarch.logs import catalog, query
from monarch.runtime import future as futures
from monarch.tools.config.workspace import Workspace
from tests.cluster.helper import Helper, helpers_on
from tests.support import is_alive, monarch, wait_until


def test_calls_ports_errors_and_output_cross_hosts(workers, attach, capfd):
    procs = attach(*workers).spawn_procs({"gpus": 2}, bootstrap=lambda: None, name="across")
    helpers = procs.spawn("helper", Helper)
    ranks = helpers.run.call(lambda: dict(current_rank())).get()
    assert ranks.values() == [{"hosts": host, "gpus": gpu} for host in (0, 1) for gpu in (0, 1)]
    port, receiver = Channel.open()
    helpers.slice(gpus=1).run.call(lambda: port.send(current_rank().rank)).get()
    assert sorted(receiver.recv().get() for _ in range(2)) == [0, 1]
    with pytest.raises(ActorError, match=r"On ranks 0-3:(?s:.*)ZeroDivisionError"):
        helpers.run.call(lambda: 1 / 0).get()
    helpers.run.call(print, "from everywhere").get()
    procs.stop().get()
    assert capfd.readouterr().out == "[0-3] from everywhere\n"
    (log,) = (log for log in catalog.stored() if log.name == "across")
    assert "[0-3]" in "".join(query.read(log.folder, query.Query(range(4))))


def test_large_and_small_values_keep_their_order_between_any_two_hosts(workers, attach):
    helpers = helpers_on(attach(*workers), 1)
    here, first, second = this_proc().spawn("here", Helper), helpers.slice(hosts=0), helpers.slice(hosts=1)

    def send_to(receiver):
        for at in range(80):
            receiver.hear.broadcast(numpy.full((1, 70_000, 400_000)[at % 3], at))
        return [(int(each[0]), int(each[-1]), len(each)) for each in receiver.recall.call_one().get()[-80:]]

    expected = [(at, at, (1, 70_000, 400_000)[at % 3]) for at in range(80)]
    assert send_to(first) == expected
    assert first.run.call_one(send_to, second).get() == expected
    assert second.run.call_one(send_to, here).get() == expected
    here.stop().get()


def test_a_cast_crosses_once_for_each_host_and_is_encrypted(relay, attach):
    helpers = helpers_on(attach(relay.address), 8)
    helpers.initialized.get()
    for text in (b"plain text" * 10_000, b"plain text" * 1_000_000):
        before = len(relay.sent)
        assert helpers.run.call(len, text).get().values() == [len(text)] * 8
        assert len(text) < len(relay.sent) - before < 1.2 * len(text)
    assert b"plain text" not in relay.sent


def test_broken_connections_lose_repeat_and_reorder_nothing(relay, attach):
    helper = helpers_on(attach(relay.address), 1)
    helper.initialized.get()
    relay.cut_every(1_500_000)
    items = [bytes([at]) * (at % 4 * 100_000) for at in range(20)]
    for item in items:
        helper.hear.broadcast(item)
    assert helper.recall.call_one().get() == items
    assert relay.cuts >= 3
    relay.cut_every(0)


def test_workers_may_be_any_iterable_of_addresses_or_futures(workers):
    hosts = attach_to_workers(workers=iter([workers[0], futures.finished(workers[1])])).get()
    assert len(hosts) == 2
    hosts.stop().get()
    with pytest.raises(ValueError, match="must be a list of addresses"):
        attach_to_workers(workers=iter([]))


def test_tensors_arrive_with_their_views(workers, attach):
    whole = torch.arange(1_000_000, dtype=torch.bfloat16)
    back, part = helpers_on(attach(workers[0]), 1).run.call_one(lambda *both: both, whole, whole[5::2]).get()
    assert back.equal(whole) and part.data_ptr() == back[5:].data_ptr()


def test_procs_end_with_an_owner_on_another_host(workers, attach, faults):
    hosts = attach(*workers)
    owner = helpers_on(hosts.slice(hosts=0), 1)

    def spawn_on(*meshes):
        return [helpers_on(mesh, 1).run.call_one(os.getpid).get() for mesh in meshes]

    pids = owner.run.call_one(spawn_on, hosts.slice(hosts=1), this_host()).get()
    os.kill(owner.run.call_one(os.getpid).get(), signal.SIGKILL)
    assert "SIGKILL" in faults.get(timeout=30).report()
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_worker_that_ends_fails_its_calls_by_name_and_the_others_go_on(workers, new_worker, attach):
    worker = new_worker()
    helpers = helpers_on(attach(workers[0], worker.address))
    pids = helpers.run.call(os.getpid).get().values()
    pending = helpers.slice(hosts=1).run.call(time.sleep, 1000)
    worker.signal(signal.SIGTERM)
    with pytest.raises(
        SupervisionError, match=f"host {worker.address.removeprefix('tcp://')}, whose worker got SIGTERM"
    ):
        pending.get()
    assert helpers.slice(hosts=0).run.call(os.getpid).get().values() == pids[:2]
    assert worker.process.wait(30) == 0
    assert not any(map(is_alive, pids[2:]))


def test_a_worker_serves_several_clients_and_outlives_one_that_is_killed(workers, attach):
    helper = helpers_on(attach(workers[0]), 1)
    source = f"""
        import os, sys
        from monarch.actor import attach_to_workers
        attach_to_workers(workers=[{workers[0]!r}]).spawn_procs(bootstrap=lambda: print("pid", os.getpid())).get()
        sys.stdin.read()"""
    command = [sys.executable, "-uc", textwrap.dedent(source)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        pid = int(other.stdout.readline().split()[-1])
        other.kill()
    wait_until(lambda: not is_alive(pid))
    assert helper.run.call_one(abs, -1).get() == 1


def test_stop_leaves_the_workers_and_shutdown_ends_them(private_folders):
    address = f"ipc://{private_folders}/in-thread"
    serving = start_worker_loop_forever(ca="trust_all_connections", address=address)
    for end, how in (("stop", "stopped"), ("shutdown", "shut down")):
        hosts = attach_to_workers(workers=[address])
        pid = helpers_on(hosts, 1).run.call_one(os.getpid).get()
        with pytest.raises(ValueError, match="Only the whole HostMesh"):
            hosts.slice(hosts=0).stop()
        assert not serving.done()
        getattr(hosts, end)().get()
        assert not is_alive(pid)
        with pytest.raises(RuntimeError, match=f"HostMesh has already been {how}"):
            hosts.spawn_procs()
    serving.get(30)


def test_each_reason_for_not_attaching_names_the_host(new_worker, attach, tmp_path):
    other_key = new_worker(MONARCH_KEY_FILE=str(tmp_path / "key"))
    older = "import monarch.runtime as r; r.__version__ = '0.0.1'; from monarch_kernel.cli import worker; worker()"
    other_version = new_worker(command=[sys.executable, "-uc", older])
    with socket.create_server(("127.0.0.1", 0)) as stranger, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        causes = {
            f"tcp://127.0.0.1:{closed.getsockname()[1]}": "No worker is listening on {}",
            f"tcp://127.0.0.1:{stranger.getsockname()[1]}": "What answers for {} .* is not a Monarch worker",
            other_key.address: "The worker on {} has another key",
            other_version.address: "{} has monarch-notebook 0.0.1 on Python",
        }
        meshes = {address: attach(address) for address in causes}
        calls = {address: helpers_on(hosts, 1).run.call(int) for address, hosts in meshes.items()}
        for address, cause in causes.items():
            for failing in (meshes[address].initialized, calls[address]):
                with pytest.raises(RuntimeError, match=cause.format(address.removeprefix("tcp://"))):
                    failing.get()


def test_a_worker_admits_only_the_key_and_shrugs_off_stray_bytes(workers, attach):
    helper = helpers_on(attach(workers[0]), 1)
    greeting = b"\xff" + bytes(8) + b"\x7f"
    huge_frame = greeting + b"\x03\x01" + b"CURVE".ljust(52, b"\0") + b"\x06" + b"\x7f" * 8
    for stray in (b"GET / HTTP/1.1\r\n\r\n", bytes(range(256)) * 64, b"\x01\x00\x06\x00hello", greeting, huge_frame):
        with socket.create_connection(("127.0.0.1", int(workers[0].rpartition(":")[2]))) as connection:
            connection.sendall(stray)
    with zmq.Context() as context, curve.dial(context, key.load()) as knows_public_key:
        knows_public_key.curve_publickey, knows_public_key.curve_secretkey = zmq.curve_keypair()
        outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        with knows_public_key.get_monitor_socket(outcomes) as monitor:
            knows_public_key.connect(workers[0])
            knows_public_key.send(packet.HELLO)
            assert int.from_bytes(monitor.recv()[:2], sys.byteorder) == zmq.EVENT_HANDSHAKE_FAILED_AUTH
            knows_public_key.disable_monitor()
    assert helper.run.call_one(abs, -1).get() == 1


def test_the_worker_command_refuses_a_busy_address_and_ends_when_idle(workers):
    for address in workers:
        refused = monarch("worker", "--addr", address)
        assert (refused.returncode, "in use" in refused.stderr) == (1, True), refused.stderr
    command = [os.path.join(os.path.dirname(sys.executable), "process_allocator"), "--port=0", "--timeout-sec=0.1"]
    bare = {name: os.environ[name] for name in ("PATH", "MONARCH_KEY_FILE", "MONARCH_RUNTIME_DIR")}
    assert "Listening at tcp://127.0.0.1:" in subprocess.check_output(command, env=bare, text=True, timeout=60)


def test_sync_workspace_mirrors_folders_and_reloads(new_worker, attach, tmp_path):
    (source := tmp_path / "my_project").mkdir()
    (source / "sums.py").write_text("def total(): return 1")
    (source / "old.txt").write_text("soon gone")
    there = tmp_path / "there"
    hosts = attach(new_worker(WORKSPACE_DIR=str(there)).address, new_worker().address)
    hosts.sync_workspace(Workspace(dirs=[source])).get()
    helpers = helpers_on(hosts, 1)

    def total():
        from my_project import sums

        return sums.total()

    assert helpers.run.call(total).get().values() == [1, 1]
    (source / "sums.py").write_text("def total(): return 2")
    (source / "old.txt").unlink()
    (there / "my_project/checkpoint.pt").write_text("made there")
    hosts.sync_workspace(Workspace(dirs=[source]), auto_reload=True).get()
    assert helpers.run.call(total).get().values() == [2, 2]
    assert {path.name for path in there.glob("my_project/[a-z]*")} == {"sums.py", "checkpoint.pt"}
    for unfit in (this_host(), hosts.slice(hosts=0)):
        with pytest.raises(RuntimeError, match="needs a whole HostMesh"):
            unfit.sync_workspace(Workspace(dirs=[source]))
    with pytest.raises(ValueError, match="outside the workspace"):
        Workspace(dirs={source: "../elsewhere"})


def test_a_copy_is_never_open_to_more_users_than_its_original(new_worker, attach, tmp_path):
    (source := tmp_path / "project").mkdir(mode=0o700)
    (source / "inner").mkdir()
    for name, mode in {"token": 0o600, "inner/run.sh": 0o755}.items():
        (source / name).write_text("secret")
        (source / name).chmod(mode)
    there, modes = tmp_path / "there", tmp_path / "modes"
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent(f"""
            import os, sys
            os.umask(0)

            def note_mode(event, arguments):
                if event == "os.rename" and str(arguments[1]).endswith("/token"):
                    with open("{modes}", "a") as file:
                        file.write(oct(os.stat(arguments[0]).st_mode & 0o777))

            sys.addaudithook(note_mode)""")
    )
    hosts = attach(new_worker(WORKSPACE_DIR=str(there), PYTHONPATH=str(tmp_path)).address)
    hosts.sync_workspace(Workspace(dirs=[source])).get()
    assert modes.read_text() == "0o600"
    names = ["project", "project/token", "project/inner/run.sh"]
    assert [(there / name).stat().st_mode & 0o777 for name in names] == [0o700, 0o600, 0o755]
