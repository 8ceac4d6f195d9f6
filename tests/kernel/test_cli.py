import json
import os
import sys

import pexpect

from tests.support import MONARCH, monarch


def open_repl(*arguments, cwd=None):
    environment = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    return pexpect.spawn(MONARCH, ["repl", *arguments], env=environment, cwd=cwd, encoding="utf-8", timeout=60)


def enter(repl, number, line, expected):
    repl.expect(rf"In \[\S*{number}\S*\]")
    repl.send(f"{line}\r")
    repl.expect_exact(expected)


def test_the_repl_runs_lines_on_the_ranks_and_takes_ctrl_c(tmp_path):
    (tmp_path / "nearby.py").write_text("ONE = 1")
    with open_repl("-n", "2", cwd=tmp_path) as repl:
        repl.expect_exact("2 ranks")
        line = "%remote import nearby; x = torch.tensor(rank + nearby.ONE); dist.all_reduce(x); x"
        enter(repl, 1, line, "[0-1] tensor(3)")
        enter(repl, 2, "%monarch auto on", "Auto is on")
        enter(repl, 3, "print(6 * 7); __import__('time').sleep(999)", "] 42")
        repl.sendintr()
        repl.expect_exact("The cell was stopped.")
        enter(repl, 4, "x + rank", "[1] tensor(4)")
        enter(repl, 5, "exit", "")
        repl.expect(pexpect.EOF)


def test_the_repl_attaches(start):
    start(2, name="there").run("x = 6 * 7")
    with open_repl("--attach", "there") as repl:
        enter(repl, 1, "%remote x", "[0-1] 42")
    result = monarch("repl", "--attach", "elsewhere")
    assert (result.returncode, result.stderr) == (1, "Error: There is no mesh named 'elsewhere'. Yours are: there.\n")


def test_doctor_passes():
    result = monarch("doctor")
    assert result.returncode == 0, result.stdout
    assert [line.split()[1] for line in result.stdout.splitlines()][-3:] == ["mesh", "GPUs", "all-reduce"]


def test_doctor_says_what_is_broken(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is missing')")
    result = monarch("doctor", env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert result.returncode == 1
    assert "FAIL  mesh" in result.stdout
    assert "libtorch is missing" in result.stdout
    assert '-c "import torch.distributed"' in result.stdout


def test_install_kernel_writes_this_interpreter(tmp_path):
    assert monarch("install-kernel", "--prefix", str(tmp_path)).returncode == 0
    spec = json.loads((tmp_path / "share/jupyter/kernels/monarch/kernel.json").read_text())
    assert spec["argv"][:3] == [sys.executable, "-m", "monarch_kernel"]
