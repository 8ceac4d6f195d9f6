"""One notebook through every launcher, and then what is particular to each."""

import json
import os
import re
import signal
from pathlib import Path

import nbformat
import pytest

from monarch.launchers import target
from monarch.launchers.launcher import Needs
from monarch.links import key
from tests.support import MONARCH, our_processes, wait_until

TRAINING = Path(__file__).parents[2] / "notebooks/01_train_across_cells.ipynb"


@pytest.fixture(params=["tcp", "ssh", "slurm", "torchx"])
def on(request, cluster, new_worker):
    """A target with two hosts, and their names."""
    if request.param == "tcp":
        for node in ("n1", "n2"):
            new_worker("tcp://0.0.0.0:26600", prefix=cluster.prefix(node))
    return {
        "tcp": ("tcp://n1:26600, tcp://n2", ["n1", "n2"]),
        "ssh": ("ssh://root@n1:2222,second", ["n1", "n2"]),
        "slurm": ("slurm --partition main --time 5", ["n1", "n2"]),
        "torchx": ("torchx://local_cwd", ["head", "head"]),
    }[request.param]


def test_the_training_notebook_runs_with_one_line_changed(cluster, login_kernel, on):
    cells = [cell.source for cell in nbformat.read(TRAINING, 4).cells if cell.cell_type == "code"]
    start = next(at for at, source in enumerate(cells) if "%monarch start 4" in source)
    training = next(at for at, source in enumerate(cells) if re.search(r"^train\(", source, re.MULTILINE))
    line = f"%monarch start hosts=2 gpus=2 --on {on[0]}"
    assert "4 ranks (hosts=2 gpus=2 on " in login_kernel.ok(cells[start].replace("%monarch start 4", line)).stdout
    shortened = [re.sub(r"(?m)^train\((steps=)?\d+", "train(8", source) for source in cells[start + 1 : training + 1]]
    for source in shortened:
        login_kernel.ok(source)
    login_kernel.ok("""
        %%remote --out found
        import os, socket
        weights = float(sum(each.double().sum() for each in model.parameters()))
        socket.gethostname(), local_rank, os.environ["GROUP_RANK"], weights""")
    found = login_kernel.value("found.values()")
    assert [each[:3] for each in found] == [(on[1][host], local, str(host)) for host in (0, 1) for local in (0, 1)]
    assert len({each[3] for each in found}) == 1

    failed = login_kernel.fails("%%remote\nassert rank != 3, 'bad batch'\ndist.barrier()")
    assert "bad batch" in failed.error and "[0-2] waited in barrier" in failed.error
    assert login_kernel.ok("%remote x = torch.ones(1); dist.all_reduce(x); print(x.item())").stdout == "[0-3] 4.0\n"
    assert "[0-3] 4.0" in login_kernel.ok("%monarch logs --text").stdout
    assert "Already running" in login_kernel.ok(line).stdout
    for process in our_processes():
        assert key.load().decode() not in " ".join([*process.cmdline(), *process.environ().values()])
    login_kernel.ok("%monarch stop")
    wait_until(lambda: not cluster.queue(), what="the job to end")


def test_hosts_without_the_disk_get_modules_and_their_edits(cluster, login_kernel):
    (cluster.laptop / "hosts.txt").write_bytes(b"# ours\r\n\r\nn1 slots=1\r\n  n2\tSlots = 1  # slow\r\n")
    module = cluster.laptop / "layers/sizes.py"
    module.parent.mkdir()
    module.write_text("def width(): return 1")
    assert "hosts=2 gpus=1 on hosts.txt" in login_kernel.ok("%monarch start --on hosts.txt").stdout
    assert login_kernel.ok("%remote from layers.sizes import width; print(width())").stdout == "[0-1] 1\n"
    assert login_kernel.ok("%remote pass").stderr == ""
    module.write_text("def width(): return 2")
    assert "sizes.py changed after being imported" in login_kernel.ok("%remote pass").stderr
    login_kernel.ok("%monarch reload")
    again = login_kernel.ok("%remote print(width())")
    assert (again.stdout, again.stderr) == ("[0-1] 2\n", "")
    assert not (cluster.folder / ".config").exists(), "ssh passes the key on, and leaves no copy"


def test_a_launch_that_fails_names_the_host_and_leaves_nothing(cluster, login_kernel):
    for line, expected in {
        "ssh://n1,n2:9": "ssh could not reach n2:(?s:.*)Connection refused(?s:.*)`ssh -p 9 n2 true` must work",
        "ssh://n2 --python '/no such; python'": "could not start on n2:(?s:.*)/no such; python(?s:.*)--python",
        "slurm --python /no/python": r"could not start on n\d:(?s:.*)/no/python",
        "slurm --partition nowhere": "Slurm did not start(?s:.*)nowhere",
        "slurm --option output=log.txt": "Leave out the option output",
        "torchx://local_cwd --option colour=red": "local_cwd has no option colour",
        "torchx://local_cwd --python /bin/false": "TorchX did not start the workers",
        "ssh://n1 hosts=2 gpus=1": "needs 2 hosts, but ssh://n1 has 1",
        "ssh://n1 100000": "n1 can hold",
        "ssh://-oProxyCommand=x": "is not a host for ssh",
        "ssh://,": "is no target",
        "slrum": "no file of that name exists",
    }.items():
        failed = login_kernel.fails(f"%monarch start --on {line}")
        assert failed.error_name == "MonarchError" and re.search(expected, failed.error), failed.error
    assert "You have no meshes" in login_kernel.ok("%monarch list").stdout
    wait_until(lambda: not cluster.queue(), what="the jobs to end")


def test_stop_cancels_a_job_that_is_waiting_in_the_queue(cluster, login_kernel):
    cell = login_kernel.send("%monarch start hosts=2 gpus=1 --on slurm --option begin=now+1hour")
    login_kernel.read_until(cell, lambda cell: re.search(r"Slurm job \d+ is pending \(BeginTime\)", cell.stderr))
    assert cluster.queue() == ["PENDING"]
    login_kernel.interrupt()
    assert login_kernel.finish(cell).error_name == "KeyboardInterrupt"
    assert cluster.queue() == []


def test_a_killed_agent_ends_the_wait_and_releases_the_job(cluster):
    doomed = cluster.kernel()
    try:
        cell = doomed.send("%monarch start 1 --on slurm --option begin=now+1hour")
        doomed.read_until(cell, lambda cell: "is pending" in cell.stderr)
        (srun,) = (process for process in our_processes() if process.name() == "srun")
        srun.parent().kill()
        assert "ended with its host agent" in doomed.finish(cell).error
        wait_until(lambda: not cluster.queue(), what="the job to end")
    finally:
        doomed.shut_down()


def test_inside_an_allocation_its_nodes_are_used_and_it_lives_on(cluster, login_kernel):
    job = cluster.run("head", "sbatch --parsable -N2 -o /dev/null --wrap 'exec sleep 600'").strip()
    try:
        wait_until(lambda: cluster.queue() == ["RUNNING"])
        login_kernel.ok(f"%env SLURM_JOB_ID={job}")
        assert "hosts=2 gpus=1" in login_kernel.ok("%monarch start 1 --on slurm --partition other").stdout
        assert login_kernel.ok("%remote import os; print(os.environ['SLURM_JOB_ID'])").stdout == f"[0-1] {job}\n"
        login_kernel.ok("%monarch stop")
        assert cluster.queue() == ["RUNNING"]
    finally:
        login_kernel.ok("import os; del os.environ['SLURM_JOB_ID']")
        cluster.run("head", f"scancel {job}")
    wait_until(lambda: not cluster.queue())


def test_a_killed_kernel_releases_its_job_unless_the_mesh_is_kept(cluster, login_kernel):
    doomed = cluster.kernel()
    try:
        doomed.ok("%monarch start 1 --on slurm --name lasting --keep\n%remote x = 7")
        doomed.ok("%monarch start 1 --on slurm --name passing")
        assert cluster.queue() == ["RUNNING"] * 2
        os.kill(doomed.pid, signal.SIGKILL)
        wait_until(lambda: cluster.queue() == ["RUNNING"], what="one job to end")
    finally:
        doomed.shut_down()
    login_kernel.ok("%monarch attach lasting\nbig = bytes(3_000_000)\n%monarch push big\n%monarch pull x big --ranks 0")
    assert login_kernel.value("(x, len(big))") == (7, 3_000_000)
    assert "on slurm" in cluster.run("head", f"{MONARCH} ps")
    login_kernel.ok("%monarch stop")
    wait_until(lambda: not cluster.queue(), what="the kept job to end")


@pytest.mark.parametrize("line", ["%monarch stop", f"!{MONARCH} stop brief"], ids=["magic", "command"])
def test_the_job_has_gone_when_stop_returns(cluster, login_kernel, line):
    login_kernel.ok("%monarch start 1 --on slurm --name brief\n%remote --bg import time; time.sleep(600)")
    assert "Stopped brief" in login_kernel.ok(line).stdout
    assert cluster.queue() == []


def test_the_dry_run_for_kubernetes_takes_the_key_from_a_secret():
    from kubernetes.client import ApiClient
    from torchx.runner import get_runner

    from monarch.launchers import torchx_job

    needs = Needs(8, True, options={"image": "trainer:1", "queue": "default", "key_secret": "mine"})
    with get_runner() as runner, ApiClient() as client:
        job = client.sanitize_for_serialization(torchx_job.plan(runner, "kubernetes", 2, needs).request.resource)
    assert len(job["spec"]["tasks"]) == 2
    for pod in (task["template"]["spec"] for task in job["spec"]["tasks"]):
        (container,) = pod["containers"]
        assert container["command"] == ["python", "-P", "-m", "monarch.hosts.launched", "--once"]
        assert (container["image"], container["resources"]["limits"]["nvidia.com/gpu"]) == ("trainer:1", "8")
        assert {"name": "MONARCH_KEY_FILE", "value": "/etc/monarch/key"} in container["env"]
        assert {"name": "monarch-key", "mountPath": "/etc/monarch", "readOnly": True} in container["volumeMounts"]
        assert {"name": "monarch-key", "secret": {"secretName": "mine"}} in pod["volumes"]
    assert key.load().decode() not in json.dumps(job)


@pytest.mark.parametrize(
    ("text", "size", "slots"),
    [
        ("a\nb\n", 2, None),
        ("\ufeffa slots=8 max_slots=9\r\n\r\n# c\r\nme@b slots = 4\r\n", 2, 4),
        ("a:8\nb:8", 2, 8),
        ("a\na\nb\nb\n", 2, 2),
    ],
)
def test_hostfiles_as_people_write_them(tmp_path, text, size, slots):
    (tmp_path / "hosts").write_text(text)
    launcher = target.parse(str(tmp_path / "hosts"))
    assert (launcher.size, launcher.slots) == (size, slots)


@pytest.mark.parametrize(
    ("text", "error"), [("a\nb slots=many", "Line 2"), ("a b", "Line 1"), ("# a", "names no host")]
)
def test_a_bad_hostfile_is_refused_with_its_line(tmp_path, text, error):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(ValueError, match=error):
        target.parse(str(tmp_path / "hosts"))
