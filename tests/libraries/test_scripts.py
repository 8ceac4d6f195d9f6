"""What training scripts and frameworks expect of the process that they run in."""

import sys

from tests.support import is_alive, lines_of, wait_until

SCRIPT = """
import argparse, sys, time
parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float)
try:
    seconds = parser.parse_args().seconds
    print(__name__, seconds, "at a prompt" if hasattr(sys, "ps1") else "launched")
    sys.is_asleep = seconds > 0
    time.sleep(seconds)
except KeyboardInterrupt:
    sys.exit(1)
"""


def test_a_script_gets_its_arguments_sees_no_prompt_and_may_exit_on_stop(start, tmp_path, capsys):
    """Lightning refuses DDP if it finds `sys.ps1`, and exits like this."""
    (script := tmp_path / "train.py").write_text(SCRIPT)
    mesh = start(2)
    mesh.run(f"import sys\n%run {script} --seconds 0")
    assert lines_of(capsys.readouterr().out, 1) == ["__main__ 0.0 launched"]
    mesh.run(f"%run {script} --seconds 1000", background=True)
    wait_until(lambda: set(mesh.peek("sys.is_asleep").values()) == {"True"})
    report = mesh.interrupt()
    assert report.startswith("The cell was stopped."), report
    assert "Traceback" not in report


CHILD = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(int(sys.argv[1])))
print("total", total.item(), flush=True)
if total == 0:
    open(f"{__file__}.{dist.get_rank()}", "w").close()
    time.sleep(1000)
dist.barrier()
os._exit(0)
"""


def test_the_children_of_ranks_form_a_group_any_number_of_times(start, tmp_path, capsys):
    (script := tmp_path / "train.py").write_text(CHILD)
    mesh, command = start(2), f"{sys.executable} {script}"
    mesh.run(f"!{command} 0", background=True)
    wait_until(lambda: len(list(tmp_path.glob("train.py.*"))) == 2, seconds=90)
    mesh.interrupt()
    mesh.run(f"if rank == 1:\n    !true\n!{command} 1\nimport os\nos.system('{command} 2');", timeout=90)
    mesh.run(f"%%bash\n{command} 3", timeout=90)
    assert lines_of(capsys.readouterr().out, 1)[-3:] == ["total 2", "total 4", "total 6"]


def test_a_store_that_one_child_has_used_is_left_by_all_ranks(start):
    """As with NCCL, where only rank 0 writes a key. Commands that use no store leave it as it is."""
    mesh = start(2)

    def ports():
        mesh.run("import os")
        return set(mesh.peek("os.environ['MASTER_PORT']").values())

    before = ports()
    mesh.run("!true\nimport multiprocessing\nwith multiprocessing.Pool(1) as pool: pool.map(os.system, ['true'])")
    assert ports() == before
    mesh.run(
        "!true\ndist.TCPStore('127.0.0.1', int(os.environ['MASTER_PORT'])).set('default_pg/0//cuda//0', 'id')", ranks=0
    )
    assert len(ports()) == 1
    assert ports() != before


def test_stop_ends_all_that_a_command_started_and_nothing_else(start, tmp_path):
    """Also in another session, where torchrun puts its workers."""
    mesh, note, script = start(1), tmp_path / "pid", tmp_path / "sleep.sh"
    script.write_text(f"echo $$ > {note}; exec sleep 1000")
    mesh.run("import subprocess; earlier = subprocess.Popen(['sleep', '1000'])")
    for code in (f"!setsid sh {script} & wait", f"%%bash\nsh {script}; true", f"%%sh\nsetsid sh {script} & wait"):
        note.write_text("")
        mesh.run(code, background=True)
        pid = int(wait_until(note.read_text))
        assert mesh.interrupt().startswith("The cell was stopped."), code
        wait_until(lambda pid=pid: not is_alive(pid), what=code)
    assert mesh.run("earlier.poll()", out=True).values() == [None]
