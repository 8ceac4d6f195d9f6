"""What training scripts and frameworks expect of the process that they run in."""

from tests.support import lines_of, wait_until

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
