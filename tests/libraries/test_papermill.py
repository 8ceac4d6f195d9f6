"""Notebooks that are run with no browser, by papermill and nbconvert. The fixtures see that no process is left."""

import subprocess
import sys

import nbformat
from nbformat.v4 import new_code_cell, new_notebook

MEET = """
import pathlib, time
pathlib.Path(f"came-{scale}").touch()
while len(list(pathlib.Path().glob("came-*"))) < 2:
    time.sleep(0.05)
"""
CELLS = [
    "%monarch start 2\n%monarch push scale",
    MEET,
    "%%remote\ntotal = torch.tensor(scale * (rank + 1))\ndist.all_reduce(total)\nprint('total', total.item())",
    "%%remote\nif rank == 1: 1 / scale\ndist.barrier()",
    "print('the end')",
]


def printed_by(path):
    outputs = [output for cell in nbformat.read(path, as_version=4).cells for output in cell.get("outputs", [])]
    return "".join(output.get("text") or "\n".join(output.get("traceback", [])) for output in outputs)


def test_two_runs_of_one_notebook_at_once_of_which_one_fails_on_a_rank(tmp_path):
    cells = [new_code_cell("scale = 7", metadata={"tags": ["parameters"]}), *map(new_code_cell, CELLS)]
    kernel = {"name": "monarch", "display_name": "Monarch", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), tmp_path / "sweep.ipynb")
    commands = [
        ["papermill", "sweep.ipynb", "failed.ipynb", "-p", "scale", "0"],
        ["nbconvert", "--execute", "--to", "notebook", "sweep.ipynb", "--output", "passed.ipynb"],
    ]
    runs = [
        subprocess.Popen([sys.executable, "-m", *each], cwd=tmp_path, stdin=subprocess.DEVNULL) for each in commands
    ]
    assert [run.wait(100) for run in runs] == [1, 0]

    failed, passed = printed_by(tmp_path / "failed.ipynb"), printed_by(tmp_path / "passed.ipynb")
    assert "[0-1] total 21\nthe end" in passed
    for phrase in ("[0-1] total 0", "[1] Traceback", "ZeroDivisionError", "[0] waited in barrier"):
        assert phrase in failed
    assert "the end" not in failed
