"""Meshes that outlive their kernel."""

import json
import os
import signal

import pytest

from monarch.runtime.addresses import runtime_root
from monarch_kernel import registry
from tests.support import is_alive, lines_of, monarch, wait_until


@pytest.fixture(autouse=True)
def stop_kept_meshes():
    yield
    for record in registry.live():
        if record.is_kept:
            registry.terminate(record)


def test_everything_survives_a_killed_kernel(new_kernel, tmp_path):
    kernel = new_kernel(notebook="long run.ipynb")
    kernel.ok("""
        %monarch start 2 --keep
        import monarch_kernel
        from monarch.actor import Actor, endpoint
        class Memory(Actor):
            def __init__(self, text): self.text = text
            @endpoint
            def recall(self): return self.text
        monarch_kernel.current().procs.spawn("memory", Memory, "still here");
    """)
    kernel.ok(f"""
        %%remote --bg
        import os, time
        print("before")
        while not os.path.exists("{tmp_path}/go"): time.sleep(0.01)
        x = torch.ones(1); dist.all_reduce(x); print("after")
        open("{tmp_path}/done", "w").close()
        x.item()
    """)
    kernel.restart(now=True)
    (tmp_path / "go").touch()
    wait_until((tmp_path / "done").exists)
    assert "long-run  gpus=2  yes   no " in monarch("ps").stdout
    assert "attach NAME`: long-run" in kernel.fails("%remote x").error
    assert "Already running" in kernel.ok("%monarch start 2 --keep").stdout
    result = kernel.ok("%monarch wait")
    assert (lines_of(result.stdout, 1), result.shown) == (["before", "after"], ["[0-1] 2.0"])
    assert kernel.ok("%remote dist.all_reduce(x); x.item()").shown == ["[0-1] 4.0"]
    kernel.ok("import monarch_kernel; memory = monarch_kernel.current().actors['memory']")
    assert kernel.value("memory.recall.call().get().values()") == ["still here"] * 2
    kernel.ok("%monarch restart --ranks 1\n%remote --out pids __import__('os').getpid()")
    assert monarch("stop", "long-run").stdout == "Stopped long-run.\n"
    assert not any(map(is_alive, kernel.value("pids.values()")))
    assert "has ended" in kernel.fails("%remote 1").error


def test_names_are_never_shared_and_a_second_attach_takes_over(kernel, start):
    mine = start(2, name="shared-one")
    mine.run("x = 'first'")
    assert "Started shared-one-2" in kernel.ok("%monarch start 2").stdout
    assert "Another kernel or terminal has a mesh named" in kernel.fails("%monarch start 2 --name SHARED-one").error
    assert "is not this kernel's" in kernel.fails("%remote --mesh shared-one x").error
    kernel.ok("%monarch attach shared-one")
    assert kernel.ok("%remote x").shown == ["[0-1] 'first'"]
    mine.take_over()
    assert f"taken over by process {os.getpid()}" in wait_until(lambda: kernel.ok("pass").stderr)
    assert "%monarch attach shared-one" in kernel.fails("%remote x = 'second'").error
    assert mine.pull("x", ranks=0) == "first"
    kernel.ok("%monarch attach shared-one\n%monarch detach")
    assert "shared-one    gpus=2  yes   no" in kernel.ok("%monarch list").stdout


def test_another_versions_mesh_is_refused_but_can_be_stopped(kernel):
    kernel.ok("%monarch start 2 --name old\n%monarch detach")
    (path,) = (runtime_root() / "meshes").glob("*.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps({**record, "version": "9.9 on Python 4.0", "field of the future": 1}))
    assert "started by version 9.9 on Python 4.0" in kernel.fails("%monarch attach old").error
    assert "version 9.9" in monarch("ps").stdout
    kernel.ok("%monarch stop old")
    assert not any(is_alive(pid) for pid, _ in record["ranks"])


def test_a_killed_coordinator_takes_its_ranks_and_says_so(kernel):
    kernel.ok("%monarch start 2 --keep")
    (record,) = registry.live()
    running = kernel.read_until(kernel.send("%%remote\nprint('in')\nwhile True: pass"), lambda result: result.stdout)
    os.kill(record.coordinator.pid, signal.SIGKILL)
    assert "has ended: its coordinator was killed by SIGKILL" in kernel.finish(running).error
    assert "Started shared-one:" in kernel.ok("%monarch start 2").stdout
