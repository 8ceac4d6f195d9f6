"""Jobs and allocators."""

import asyncio
import os
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from monarch.actor import ProcMesh
from monarch.allocator import (
    ALLOC_LABEL_PROC_MESH_NAME,
    AllocConstraints,
    AllocSpec,
    ChannelAddr,
    ChannelTransport,
    RemoteAllocator,
    StaticRemoteAllocInitializer,
    TorchXRemoteAllocInitializer,
)
from monarch.job import LocalJob, ProcessJob, SlurmJob, job_load, job_loads
from monarch.launchers import slurm
from monarch.tools import MeshSpec, ServerSpec, commands, get_sockaddr, server_ready
from monarch.tools.mesh_spec import AppState
from tests.cluster.helper import Helper, helpers_on
from tests.support import is_alive, run_script, wait_until

VERSION_1 = Path(__file__).with_name("jobs_version_1")


def allocate(initializer, labels=None, **sizes):
    return RemoteAllocator("world", initializer).allocate(AllocSpec(AllocConstraints(labels), **sizes))


def test_a_process_job_outlives_its_program_and_is_never_ended_unasked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first = run_script("from monarch.job import ProcessJob\nProcessJob({'a': 2, 'b': 1}, {'TAG': 'x'}).state().a.get()")
    assert first.returncode == 0, first.stderr
    workers = [pid for pid, _ in job_load(".monarch/job_state.pkl")._workers.values()]
    same, other = ProcessJob({"a": 2, "b": 1}, env={"TAG": "x"}), ProcessJob({"a": 1})
    try:
        state = same.state()
        assert [pid for pid, _ in same._workers.values()] == workers
        assert helpers_on(state.a, 1).run.call(os.getenv, "TAG").get().values() == ["x", "x"]
        with pytest.raises(AttributeError, match=r"no mesh 'c'\. It has: a, b"):
            state.c  # noqa: B018
        for hosts in (state.a, state.b, other.state().a):
            hosts.get().stop().get()
        assert all(map(is_alive, workers))
        job_load(re.search(r"job_load\('(.*)'\)", capsys.readouterr().err)[1]).kill()
        wait_until(lambda: not any(map(is_alive, workers)))
    finally:
        same.kill()
        other.kill()
    assert not other.active


def test_a_local_job_is_this_host_and_runs_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert LocalJob(["a"]).state(cached_path=None).a.sizes == {}
    Path("my script.py").write_text("print(__name__)")
    LocalJob().apply(client_script="my script.py")
    (log,) = Path(".monarch/logs").iterdir()
    wait_until(lambda: log.read_text() == "__main__\n")


def test_job_files_of_the_first_format_open_whole():
    expected = {
        "local": LocalJob(["a", "b"]),
        "process": ProcessJob({"a": 2}, {"K": "V"}),
        "slurm": SlurmJob({"a": 2}, partition="gpu", log_dir="/logs", slurm_args=["-C h100"], job_start_timeout=5),
    }
    vars(expected["process"]).update(_is_applied=True, _machine="login", _workers={"ipc:///w": (12, 3.5)})
    vars(expected["slurm"]).update(_is_applied=True, _job_id="123", _token="0123abcd")
    for name, job in expected.items():
        stored = job_load(VERSION_1 / f"{name}.pkl")
        assert (type(stored), vars(stored)) == (type(job), vars(job))
        assert vars(job_loads(job.dumps())) == vars(job)
    with pytest.raises(ValueError, match="not a job"):
        job_loads(b"something else")


def test_a_slurm_job_is_found_again_and_lasts_until_it_is_killed(cluster):
    job = f"""
        import socket
        from monarch.actor import Actor, endpoint
        from monarch.job import SlurmJob

        class Where(Actor):
            @endpoint
            def host(self):
                return socket.gethostname()

        job = SlurmJob({{"a": 1}}, {sys.executable!r}, job_name="it's $(mine)", log_dir="{cluster.folder}/job logs")
        job.add_mesh("b", 1)
        state = job.state()
        actors = [hosts.spawn_procs().spawn("where", Where) for hosts in (state.a, state.b)]
        print(job._job_id, [actor.host.call_one().get() for actor in actors])
        """
    first = cluster.script(job)
    assert first.endswith("['n1', 'n2']\n")
    assert cluster.run("head", "squeue -h -o %T,%j") == "RUNNING,it's $(mine)\n"
    assert cluster.script(f"{job}job.kill()") == first
    wait_until(lambda: not cluster.queue())


def test_a_controller_that_does_not_answer_is_not_taken_for_a_job_that_has_ended(cluster, tmp_path):
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho 'slurm_load_jobs error: Socket timed out' >&2; exit 1")
    (tmp_path / "scontrol").chmod(0o755)
    printed = cluster.script(f"""
        import os
        from monarch.job import SlurmJob

        def new():
            return SlurmJob({{"a": 1}}, slurm_args=["--begin=now+1hour"], log_dir="{tmp_path}", job_start_timeout=0)

        job, path = new(), os.environ["PATH"]
        job.apply()
        job.dump("{tmp_path}/job.pkl")
        os.environ["PATH"] = "{tmp_path}:" + path
        for action in (lambda: new().state("{tmp_path}/job.pkl"), job.kill):
            try:
                action()
            except RuntimeError as error:
                print(error)
        os.environ["PATH"] = path
        os.system("squeue -h -o %T")
        job.kill()""")
    try:
        assert printed.count("scontrol failed: slurm_load_jobs error: Socket timed out") == 2
        assert printed.count("PENDING") == 1
        assert cluster.queue() == []
    finally:
        cluster.run("head", "scancel --me")


def test_a_slurm_job_in_a_rare_state_has_not_ended():
    for state in ("STOPPED", "RESIZING", "SIGNALING", "SPECIAL_EXIT", "REQUEUE_FED"):
        assert slurm.QueuedJob("1", state, "", "None", "job").is_waiting


def test_a_slurm_job_whose_workers_fail_shows_their_log(cluster):
    failure = cluster.script(f"""
        from monarch.job import SlurmJob
        try:
            SlurmJob({{"a": 1}}, "/no/python", log_dir="{cluster.folder}").state(None)
        except RuntimeError as error:
            print(error)""")
    assert "has ended" in failure and "/no/python" in failure


def test_an_allocator_finds_the_workers_of_a_job_that_torchx_gave_to_slurm(cluster):
    printed = cluster.script(f"""
        import os, socket, subprocess, sys
        from datetime import timedelta
        from torchx import specs
        from torchx.runner import get_runner
        from monarch.actor import ProcMesh
        from monarch.allocator import *

        os.chdir("{cluster.folder}")
        command = os.path.join(os.path.dirname(sys.executable), "process_allocator")
        role = specs.Role("trainers", "/", entrypoint=command, args=["--addr", "tcp://0.0.0.0:26600"], num_replicas=2)
        role.resource = specs.Resource(cpu=2, gpu=0, memMB=-1)
        handle = get_runner().run(specs.AppDef("job", [role]), "slurm")
        try:
            spec = AllocSpec(AllocConstraints({{ALLOC_LABEL_PROC_MESH_NAME: "trainers"}}), hosts=2, gpus=1)
            alloc = RemoteAllocator("world", TorchXRemoteAllocInitializer(handle)).allocate(spec)
            ProcMesh.from_alloc(alloc, lambda: print(socket.gethostname())).get().stop().get()
        finally:
            subprocess.run(["scancel", handle.rpartition("/")[2]], check=True)""")
    assert sorted(line.split()[1] for line in printed.splitlines()) == ["n1", "n2"]
    wait_until(lambda: not cluster.queue())


def test_the_last_dimension_is_within_a_host_and_spare_workers_go_unused(workers):
    initializer = StaticRemoteAllocInitializer(*workers, ChannelAddr.any(ChannelTransport.Unix))
    alloc = allocate(initializer, dp=1, pp=2, tp=2)
    procs = ProcMesh.from_alloc(alloc.get(), setup=lambda: None)
    servers = procs.spawn("helper", Helper).run.call(os.getppid).get().values()
    assert servers[0] == servers[1] != servers[2] == servers[3]
    procs.stop().get()
    assert not any(map(is_alive, servers))


def test_failures_of_an_allocation_surface_where_the_api_says(new_worker, tmp_path):
    with pytest.raises(RuntimeError, match="initializer must return non-empty list of addresses"):
        allocate(StaticRemoteAllocInitializer(), hosts=1, gpus=1).get()
    with pytest.raises(RuntimeError, match="needs 2 hosts"):
        allocate(StaticRemoteAllocInitializer("unix!@one"), hosts=2, gpus=1).get()
    nobody = ChannelAddr.any(ChannelTransport.Unix)
    (tmp_path / "sitecustomize.py").write_text("import sys\nif 'fork_server' in str(sys.orig_argv): sys.exit(1)")
    unreachable, broken = (
        ProcMesh.from_alloc(allocate(StaticRemoteAllocInitializer(address), hosts=1, gpus=1).get())
        for address in (nobody, new_worker(PYTHONPATH=str(tmp_path)).address)
    )
    for procs, error in (
        (unreachable, f"no process has ever been allocated on {nobody}"),
        (broken, "exited with code 1: "),
    ):
        with pytest.raises(RuntimeError, match=error):
            procs.initialized.get()
        procs.stop().get()


@pytest.mark.parametrize(
    ("state", "names", "label", "error"),
    [
        (None, [], None, "slurm:///1 does not exist or is in a terminal state"),
        (AppState.FAILED, ["a"], None, "slurm:///1 does not exist or is in a terminal state"),
        (AppState.RUNNING, ["a", "b"], None, "2 proc meshes in slurm:///1, please specify the mesh name as a match"),
        (AppState.RUNNING, ["a"], "b", "'b' not found in job: 1"),
    ],
)
def test_a_job_that_does_not_fit_fails_the_allocation(monkeypatch, state, names, label, error):
    async def found(handle):
        return state and ServerSpec("1", state, [MeshSpec(name, 1) for name in names], "slurm")

    monkeypatch.setattr(commands, "server_ready", found)  # Programs do, so it has to be looked up when it is used.
    labels = {ALLOC_LABEL_PROC_MESH_NAME: label} if label else {}
    with pytest.raises(RuntimeError, match=error):
        allocate(TorchXRemoteAllocInitializer("slurm:///1"), labels, hosts=1, gpus=1).get()


def test_specs_give_addresses():
    mesh = MeshSpec("a", 2, hostnames=["127.0.0.1", "::1"])
    server = ServerSpec("7", AppState.RUNNING, [mesh], "slurm")
    assert mesh.server_addrs(port=5) == ["tcp!127.0.0.1:5", "tcp![::1]:5"]
    assert (server.server_handle, server.host0("a"), get_sockaddr("localhost", 1)) == (
        "slurm:///7",
        "127.0.0.1",
        "127.0.0.1:1",
    )
    assert server.to_json()["meshes"]["a"]["num_hosts"] == 2
    with pytest.raises(ValueError, match="Unsupported transport"):
        mesh.server_addrs("metatls")
    assert asyncio.run(server_ready("local_cwd://torchx/unknown", timedelta(0))) is None
