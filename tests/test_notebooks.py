"""The example notebooks, each run once through a real kernel by the runner behind `make demo`."""

import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import nbformat
import pytest

from tests.support import lines_of

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
TRAINING = NOTEBOOKS / "01_train_across_cells.ipynb"
FAILURES = NOTEBOOKS / "02_when_ranks_fail.ipynb"
DEBUGGING = NOTEBOOKS / "03_find_a_nan.ipynb"
ACTORS = NOTEBOOKS / "04_actors_and_supervision.ipynb"
GRPO = NOTEBOOKS / "05_grpo.ipynb"
TENSORS = NOTEBOOKS / "06_distributed_tensors.ipynb"
FINE_TUNING = NOTEBOOKS / "07_fine_tune_and_resume.ipynb"

pytestmark = pytest.mark.timeout(300)


def run_notebook(path, *options):
    command = [sys.executable, NOTEBOOKS / "run.py", path, *options]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=280)


def executed_cells(path, folder):
    """The code cells with their outputs, by id."""
    stored, copy = path.read_bytes(), folder / path.name
    result = run_notebook(path, "--save", copy)
    print(result.stdout, result.stderr)  # pytest shows it if the test fails.
    assert result.returncode == 0
    assert path.read_bytes() == stored
    return code_cells(copy)


def code_cells(path):
    return {cell.id: cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"}


def text_of(cell):
    """A failure that is shown early comes as a stream, so both kinds of output count."""
    return "".join(output.get("text") or "\n".join(output.get("traceback", [])) for output in cell.outputs)


def has_failed(cell):
    return any(output.output_type == "error" for output in cell.outputs)


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_stored_for_the_monarch_kernel_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "monarch"
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_training_lowers_the_loss_and_the_kernel_samples_words(tmp_path):
    cells = executed_cells(TRAINING, tmp_path)
    assert "[0-3] The ranks add up to 6" in text_of(cells["hello"])

    log = "".join(text_of(cells[name]) for name in ("train", "train-more", "train-slower"))
    reports = re.findall(r"^\[0-3\] step +(\d+) +lr (\S+) +loss (\S+)$", log, re.MULTILINE)
    steps, rates, losses = ([float(each) for each in column] for column in zip(*reports, strict=True))
    assert steps == sorted(set(steps)), "each cell goes on from the last"
    assert rates[-1] < rates[0]
    assert losses[-1] == min(losses) < 0.5 * losses[0]

    samples = text_of(cells["sample"]).splitlines()
    assert len(samples) == 3
    real_words = set(re.findall("[a-z]+", " ".join(topics.values()).lower()))
    words = [word for sample in samples for word in re.findall("[a-z]{3,}", sample[20:])]
    assert len(words) > 15
    assert sum(word in real_words for word in words) > 0.6 * len(words), samples


def test_each_failure_is_explained_and_the_mesh_goes_on(tmp_path):
    cells = executed_cells(FAILURES, tmp_path)
    explanations = {
        "raise": ["[2] Traceback", "ZeroDivisionError", "[0-1,3] waited in all_reduce on line 2"],
        "missed-step": ["a bug in the logging code", "Rank 1 did not finish optimizer.step()", "copied from rank"],
        "deadlock": ["waiting for each other", "[0-3] waited in recv"],
        "timeout": ["timed out after 2 s", "[3] KeyboardInterrupt on line 2"],
        "kill": ["Rank 2", "killed by SIGKILL", "loading a huge batch", "%monarch restart --ranks 2"],
        "out-of-step": ["OutOfStep", "rank 2 was replaced", "copy_replica"],
    }
    results = {
        "sum-after-raise": ["[0-3] total: 10.0"],
        "train-after-missed-step": ["[0-3] replicas agree: True"],
        "survivors": ["dead", "favourites: [0, 10, 30]"],
        "restart": ["Restarted rank 2"],
        "copy-replica": ["[0-3] replicas agree: True"],
        "peek": ["[0-3] 20"],
        "stacks": ["[0-2] in barrier on line 4", "[3] running on line 3"],
        "interrupt": ["The cell was stopped"],
        "train-after-interrupt": ["[0-3] replicas agree: True"],
    }
    tagged = {name for name, cell in cells.items() if "raises-exception" in cell.metadata.get("tags", [])}
    assert tagged == {name for name, cell in cells.items() if has_failed(cell)} == explanations.keys()
    for name, phrases in (explanations | results).items():
        for phrase in phrases:
            assert phrase in text_of(cells[name]), name
    for rank in range(4):
        assert lines_of(text_of(cells["ring"]), rank) == [f"received from rank {(rank - 1) % 4}"]


def test_with_no_input_the_debugging_notebook_runs_through_and_mends_the_nan(tmp_path):
    cells = executed_cells(DEBUGGING, tmp_path)
    assert [name for name, cell in cells.items() if has_failed(cell)] == ["assert"]
    assert "[0-3] stopped in stop_at_nan" in text_of(cells["breakpoint"])
    assert "[2] post-mortem of AssertionError" in text_of(cells["post-mortem"])
    before, after = (re.findall(r"loss (\S+)", text_of(cells[name])) for name in ("symptom", "fix"))
    assert before[-1] == "nan"
    assert float(after[-1]) < 0.2 * float(after[0])


def test_typing_what_the_debugging_notebook_says_finds_the_nan(kernel):
    printed, to_type = {}, []
    for cell in nbformat.read(DEBUGGING, as_version=4).cells:
        if cell.cell_type == "markdown":
            to_type = re.findall(r"^\| `(.+?)` \|", cell.source, re.MULTILINE)
            continue
        running = kernel.send(cell.source)
        while to_type:
            assert kernel.answer(to_type.pop(0)) == "monarch_dbg> "
        result = kernel.finish(running)
        assert result.status == ("error" if cell.id == "assert" else "ok"), result.error
        printed[cell.id] = result.stdout

    stuck_sensor = r"\[2\] tensor\(\[[\d.]+, 0\.0000, [\d.]+\]"
    findings = [
        r"\[0-3\] 12\n",
        r"\[1\] 0\.\d+\n\[2\] nan\n\[3\] 0\.\d+\n",
        r"\[0-1,3\] \[False, False, False\]\n\[2\] \[False, True, False\]\n",
        rf"Commands go to rank 2\.\n{stuck_sensor}",
        r"\[2\] tensor\(\[0\.5000, 0\.5000, 0\.5000, 0\.5000\]",
    ]
    assert re.search(".*".join(findings), printed["breakpoint"], re.DOTALL), printed["breakpoint"]
    assert re.search(rf"-> train\(check\).*{stuck_sensor}", printed["post-mortem"], re.DOTALL), printed["post-mortem"]


def test_the_tour_of_actors_recovers_from_each_failure(tmp_path):
    cells = executed_cells(ACTORS, tmp_path)
    for name, phrases in {
        "adverbs": ["one: 112", "sum: 246"],
        "error": ["On ranks 0-3", "return self.count / by", "still here: [10, 11, 112, 113]"],
        "pool": ["squares: [0, 1, 4, 9]", "exited with code 1"],
        "stop": ["The pool has cleaned up."],
        "hook": ["ZeroDivisionError", "the others: [112, 113]"],
    }.items():
        for phrase in phrases:
            assert phrase in text_of(cells[name]), name
    assert cells["channel"].outputs[0].data["text/plain"] == "[(0, 112), (1, 113), (2, 10), (3, 11)]"
    assert not any("Unhandled" in text_of(cell) for cell in cells.values())


def test_grpo_raises_the_reward_from_chance(tmp_path):
    rewards = list(map(float, re.findall(r"reward (\S+)", text_of(executed_cells(GRPO, tmp_path)["train"]))))
    assert rewards[0] < 0.3
    assert rewards[-1] > 0.8


def test_distributed_tensors_train_as_one_process_does(tmp_path):
    cells = executed_cells(TENSORS, tmp_path)
    first, last = map(float, re.findall(r"loss (\S+)", text_of(cells["single"])))
    assert last < 0.5 * first
    differences = re.findall(r"by (\S+)", text_of(cells["parallel"]) + text_of(cells["pipeline"]))
    assert len(differences) == 3
    assert max(map(float, differences)) < 1e-9
    assert "image/png" in cells["show"].outputs[0].data
    assert [name for name, cell in cells.items() if has_failed(cell)] == ["error"]
    for phrase in ("first stage: tensor([2.])", "on rank 3", "# Rank 3 is out of bounds.", "IndexError"):
        assert phrase in text_of(cells["error"])
    assert len({lines_of(text_of(cells["remote"]), rank)[0] for rank in range(4)}) == 4


@pytest.mark.timeout(900)
def test_fine_tuning_resumes_on_another_number_of_ranks(tmp_path):
    # In a process of its own, as the hub's client keeps its connections open.
    download = [Path(sys.executable).with_name("hf"), "download", "distilbert/distilgpt2", "model.safetensors"]
    if subprocess.run(download).returncode:
        pytest.skip("needs a network: `hf download distilbert/distilgpt2 model.safetensors` failed")
    copy, shortened = tmp_path / FINE_TUNING.name, ["-y", "{STEPS: 1, BLOCKS: 1, TOKENS: 8}"]
    subprocess.run([sys.executable, "-m", "papermill", FINE_TUNING, copy, *shortened], check=True)

    printed = {name: text_of(cell) for name, cell in code_cells(copy).items()}
    assert "Of a weight of (768, 3072), this rank holds (384, 3072)" in lines_of(printed["build"], 1)
    stays, joins = (
        re.findall(r"step +(\d+) +held-out loss (\S+)", "\n".join(lines_of("".join(printed.values()), rank)))
        for rank in (1, 2)
    )
    assert [step for step, _ in stays] == ["0", "1", "2", "2"]
    assert joins == stays[-1:]
    first, second, uninterrupted, resumed = (float(loss) for _, loss in stays)
    assert first > second > uninterrupted + 0.01
    assert resumed == pytest.approx(uninterrupted, abs=1e-3)
    assert "Equal: 17 weights, Adam's state for 15 of them, and {'step': 1}" in printed["check"]


def test_the_runner_prints_output_and_stops_at_an_unexpected_error(tmp_path):
    sources = ["print(6 * 7)", "raise ValueError('sur' + 'prise')", "print('never reached')"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    notebook.metadata.kernelspec = {"name": "monarch", "display_name": "Monarch"}
    nbformat.write(notebook, tmp_path / "broken.ipynb")

    result = run_notebook(tmp_path / "broken.ipynb")
    assert result.returncode == 1
    assert ">>> print(6 * 7)\n42\n" in result.stdout
    assert "ValueError: surprise" in result.stdout
    assert "never reached" not in result.stdout
    assert "raised ValueError" in result.stderr
