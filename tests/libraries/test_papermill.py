"""A notebook that papermill runs. The fixtures see that no process is left."""

import subprocess
import sys

import nbformat
from nbformat.v4 import new_code_cell, new_notebook

from tests.support import lines_of

CELLS = [
    "%monarch start 2\n%monarch push scale",
    "%%remote\ntotal = torch.tensor(scale * (rank + 1))\ndist.all_reduce(total)\nprint('total', total.item())",
    "%%remote\n1 / (1 - rank)\ndist.barrier()",
    "print('the end')",
]


def test_parameters_reach_the_ranks_and_a_failure_on_one_fails_the_run(tmp_path):
    cells = [new_code_cell("scale = 1", metadata={"tags": ["parameters"]}), *map(new_code_cell, CELLS)]
    kernel = {"name": "monarch", "display_name": "Monarch", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), tmp_path / "in.ipynb")
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", "-p", "scale", "7"]
    assert subprocess.run(command, cwd=tmp_path, timeout=100).returncode == 1

    saved = nbformat.read(tmp_path / "out.ipynb", as_version=4)
    outputs = [output for cell in saved.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text") or "\n".join(output.get("traceback", [])) for output in outputs)
    assert lines_of(printed, 0)[0] == lines_of(printed, 1)[0] == "total 21"
    for phrase in ("[1] Traceback", "ZeroDivisionError", "[0] waited in barrier"):
        assert phrase in printed
    assert "the end" not in printed
