"""The scaling section: everyday commands, through each interface, on small and large meshes."""

import subprocess
import time
from collections.abc import Callable
from functools import partial
from itertools import compress
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.conversation import conversation
from benchmarks.kernel import Execution, Kernel, running_kernel
from benchmarks.model import LINEAR_ALLOWANCE, BenchmarkError, Figures, Role, Row, Section, Subject
from benchmarks.outputs import COLOUR
from benchmarks.workspace import OUR_INTERPRETER, Interpreter, Workspace, fresh_workspace

BACKENDS = {2: "gloo", 16: "gloo", 256: "none"}
SAMPLES = 5
SAMPLING_SECONDS = 0.5  # slow work gets fewer samples, which keeps the whole run short
STEPS = 5
LINES = 100
SETTLING_SECONDS, IDLE_SECONDS = 2.5, 3.0
NAME = "scaling"

ROWS = [
    Row("start", "`%monarch start`", curve="start"),
    Row("cell", "An empty `%%remote` cell", curve="empty cell"),
    Row("status", "`%monarch status`", curve="status"),
    Row("pull", "`%monarch pull`", curve="pull"),
    Row("scatter", "`%monarch push --scatter`", curve="scatter"),
    Row("complete", "Tab in a `%%remote` cell", curve="Tab"),
    Row("logs", "`%monarch logs --text --grep`", curve="logs"),
    Row("debug", "`%monarch debug`, until its prompt"),
    Row("step", "`n` at that prompt", curve="debugger step"),
    Row("attach", "`%monarch attach`", curve="attach"),
    Row("stop", "`%monarch stop`", curve="stop"),
    Row("api start", "`monarch_kernel.start`"),
    Row("api cell", "`mesh.run`, empty"),
    Row("api status", "`mesh.status`"),
    Row("api pull", "`mesh.pull`"),
    Row("api scatter", "`mesh.push(scatter=True)`"),
    Row("api complete", "`mesh.complete`"),
    Row("api logs", "`mesh.logs(grep=...)`"),
    Row("api attach", "`monarch_kernel.attach`"),
    Row("api stop", "`mesh.stop`"),
    Row("cli help", "`monarch --help`"),
    Row("cli start", "`monarch repl`, and a start from cold"),
    Row("cli attach", "`monarch repl --attach`, until its prompt"),
    Row("cli ps", "`monarch ps`"),
    Row("cli stacks", "`monarch stacks`"),
    Row("cli logs", "`monarch logs --grep`"),
    Row("cli debug", "`monarch debug`, until its prompt"),
    Row("cli step", "`n` at that prompt"),
    Row("cli stop", "`monarch stop`"),
    Row("memory", "Memory of kernel, daemons and ranks (PSS)", unit="bytes"),
    Row("idle", "CPU of all those while idle, as a share of one core", unit="fraction", goal=0.01),
    Row("idle without gloo", "The same, without gloo's own threads", unit="fraction", goal=0.01),
    Row("kept", "CPU of a kept mesh with no kernel, gloo included", unit="fraction", goal=0.01),
]

NOTES = [
    (
        "The 256 ranks have `--backend none`, and the others gloo. There is one round. A figure is the median of up "
        f"to {SAMPLES} samples, but a start, a stop and the way to a prompt are timed once."
    ),
    (
        f"16 times the ranks may cost {16 * LINEAR_ALLOWANCE:g} times as much, which allows "
        f"{LINEAR_ALLOWANCE - 1:.0%} over linear growth for caches and noise. A goal for CPU holds at every size."
    ),
    (
        "Magics are timed through a real kernel, the Python API within that kernel, and commands from their launch. "
        "Only the start from cold includes importing torch. The memory includes the kernel's own import of it."
    ),
    (
        "A pull brings 4 KB from each rank. A scatter splits a transposed 4 MB matrix, whatever the number of ranks. "
        f"The log has {LINES} lines from each rank, of which one matches."
    ),
    "`status` includes 100 ms in which it samples the ranks' use of CPU.",
    (
        f"Idle CPU is the time of all threads of all processes over {IDLE_SECONDS:g} s, from {SETTLING_SECONDS:g} s "
        "after the last command, with no log widget or side panel open. A gloo group of your own adds a thread to "
        "each rank that wakes 100 times a second, as under torchrun."
    ),
]

_FILL_RANKS = f"""
my_share = torch.full((1024,), float(rank))
for line in range({LINES}): print(f"rank {{rank}} line {{line}}")
"""
_PAUSE = "steps = 0\nbreakpoint()\n" + "steps += 1\n" * (STEPS + 2)
_GREP = "rank 1 line 77"
_PROMPT, _REPL_PROMPT = b"monarch_dbg> ", b"]: "

_PREPARE_KERNEL = """
import time, torch, monarch_kernel
matrix = torch.arange(2.0**20).view(1024, 1024).t()
%monarch start 1
%monarch stop

def timed(code):
    began = time.perf_counter()
    exec(code, globals())
    return time.perf_counter() - began

def wait_for_breakpoints():
    while any(row.state != "at a breakpoint" for row in monarch_kernel.current().status()):
        pass
"""
_PULLED = "[each.tolist() for each in my_share.values()] == [[rank] * 1024 for rank in range({ranks})]"
_SCATTERED = "torch.equal(torch.cat(monarch_kernel.current().pull('matrix').values()), matrix)"


def section(_: Interpreter | None) -> Section:
    subjects = [Subject(f"{ranks} ranks", Role.OURS, partial(measure, ranks), ranks) for ranks in BACKENDS]
    return Section("Commands, by the number of ranks", ROWS, subjects, NOTES, most_rounds=1)


def measure(ranks: int) -> Figures:
    # With a fixed number of threads, one warm fork server serves any size.
    with fresh_workspace(OUR_INTERPRETER, {"OMP_NUM_THREADS": "1"}) as workspace:
        # `monarch ps` and the name must not meet the user's own meshes.
        workspace.env["MONARCH_RUNTIME_DIR"] = str(workspace.folder / "run")
        with running_kernel(OUR_INTERPRETER, "monarch_kernel", workspace) as kernel:
            kernel.execute(_PREPARE_KERNEL)
            figures = _through_magics(kernel, ranks) | _through_api(kernel, ranks)
        workspace.end_processes()
        return figures | _through_commands(workspace, ranks)


def _require(is_right: object, work: str, answer: object = "") -> None:
    if not is_right:
        raise BenchmarkError(f"{work} gave a wrong answer: {answer}")


def _median_seconds(timed: Callable[[], float]) -> float:
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < SAMPLES and sum(seconds) < SAMPLING_SECONDS):
        seconds.append(timed())
    return median(seconds)


def _timed(work: Callable[[], Any], is_right: Callable[[Any], object], name: str) -> float:
    began = time.perf_counter()
    answer = work()
    seconds = time.perf_counter() - began
    _require(is_right(answer), name, answer)
    return seconds


def _start_line(ranks: int) -> str:
    return f"%monarch start {ranks} --backend {BACKENDS[ranks]} --name {NAME}"


def _shared_work(kernel: Kernel, ranks: int, timed: Callable[[str], float], lines: dict[str, str]) -> Figures:
    """What the magics and the API are checked for alike. Each check takes away what the next sample must bring."""
    cells_run = []

    def cell() -> float:
        cells_run.append(True)
        return timed(lines["cell"])

    def pull() -> float:
        seconds = timed(lines["pull"])
        _require(kernel.value(_PULLED.format(ranks=ranks)), "pull")
        kernel.execute("del my_share")
        return seconds

    def scatter() -> float:
        kernel.execute("matrix += 1")
        seconds = timed(lines["scatter"])
        _require(kernel.value(_SCATTERED), "scatter")
        return seconds

    def attach() -> float:
        kernel.execute("%monarch detach")
        seconds = timed(lines["attach"])
        _require(kernel.value("monarch_kernel.current().pull('rank', ranks=1)") == 1, "attach")
        return seconds

    kernel.execute(f"%%remote\ntotal = 0{_FILL_RANKS}")
    figures = {work.__name__: _median_seconds(work) for work in (cell, pull, scatter, attach)}
    _require(kernel.value("monarch_kernel.current().pull('total').values()") == [len(cells_run)] * ranks, "a cell")
    return figures


def _through_magics(kernel: Kernel, ranks: int) -> Figures:
    def printing(code: str, is_right: Callable[[str], object]) -> float:
        execution = kernel.execute(code)
        _require(is_right(printed := execution.stream("stdout")), code, printed)
        return execution.seconds

    lines = {
        "cell": "%%remote\ntotal += 1",
        "pull": "%monarch pull my_share",
        "scatter": "%monarch push matrix --scatter",
        "attach": f"%monarch attach {NAME}",
    }
    workspace = kernel.workspace
    figures = {"start": printing(_start_line(ranks), lambda text: f"Started {NAME}: {ranks} ranks" in text)}
    figures |= _shared_work(kernel, ranks, lambda code: kernel.execute(code).seconds, lines)
    repeated = {
        "status": partial(printing, "%monarch status", lambda text: text.count(" idle ") == ranks),
        "logs": partial(printing, f"%monarch logs --text --grep '{_GREP}'", f"[1] {_GREP}\n".__eq__),
        "complete": partial(_timed, partial(kernel.complete, "%%remote\nmy_sh"), ["my_share"].__eq__, "Tab"),
    }
    figures |= {key: _median_seconds(timed) for key, timed in repeated.items()}
    figures["idle"], figures["idle without gloo"] = _idle_shares(workspace, ranks)
    figures["memory"] = sum(workspace.pss_by_pid().values())
    kernel.execute(f"%%remote --bg\n{_PAUSE}")
    kernel.execute("wait_for_breakpoints()")
    execution, waits = kernel.converse("%monarch debug", ["n"] * STEPS + ["c"])
    _require_steps(execution, ranks)
    kernel.execute("%monarch wait")
    figures |= {"debug": waits[0], "step": median(waits[1:])}
    return figures | {"stop": _stopping(workspace, ranks, lambda: kernel.execute("%monarch stop").seconds)}


def _require_steps(execution: Execution, ranks: int) -> None:
    printed = COLOUR.sub("", execution.stream("stdout"))
    _require(printed.count(f"[0-{ranks - 1}] > ") == STEPS, "the debugger", printed)


def _through_api(kernel: Kernel, ranks: int) -> Figures:
    def timed(code: str) -> float:
        seconds: float = kernel.value(f"timed({code!r})")
        return seconds

    def answering(expression: str, is_right: str) -> float:
        seconds = timed(f"answer = {expression}")
        _require(kernel.value(is_right), expression)
        return seconds

    lines = {
        "cell": "mesh.run('total += 1')",
        "pull": "my_share = mesh.pull('my_share')",
        "scatter": "mesh.push(matrix=matrix, scatter=True)",
        "attach": f"mesh = monarch_kernel.attach({NAME!r})",
    }
    questions = {
        "status": ("mesh.status()", f"[row.state for row in answer] == ['idle'] * {ranks}"),
        "logs": (f"mesh.logs(grep={_GREP!r})", f"answer == '[1] {_GREP}\\n'"),
        "complete": ("mesh.complete('my_sh', 5)", "[each.text for each in answer] == ['my_share']"),
    }
    figures = {"start": timed(f"mesh = monarch_kernel.start({ranks}, backend={BACKENDS[ranks]!r}, name={NAME!r})")}
    figures |= _shared_work(kernel, ranks, timed, lines)
    figures |= {key: _median_seconds(partial(answering, *question)) for key, question in questions.items()}
    figures["stop"] = _stopping(kernel.workspace, ranks, partial(timed, "mesh.stop()"))
    return {f"api {key}": seconds for key, seconds in figures.items()}


def _through_commands(workspace: Workspace, ranks: int) -> Figures:
    def command(wanted: str, *arguments: str) -> float:
        run = partial(subprocess.check_output, ["monarch", *arguments], env=workspace.env, text=True)
        return _timed(run, lambda text: wanted in text, f"monarch {arguments[0]}")

    def prompt(ask: Callable[[str | None, bytes], str], line: str | None, ending: bytes, wanted: str) -> float:
        return _timed(partial(ask, line, ending), lambda text: wanted in text, line or "the prompt")

    everyone, figures = f"[0-{ranks - 1}]", {}
    with conversation(workspace, "monarch", "repl") as ask:
        figures["start"] = prompt(ask, None, _REPL_PROMPT, "no mesh yet")
        figures["start"] += prompt(ask, f"{_start_line(ranks)} --keep", _REPL_PROMPT, f"{ranks} ranks")
        ask(f"%remote exec({_FILL_RANKS!r})", _REPL_PROMPT)
    kept, _ = _idle_shares(workspace, ranks)
    with conversation(workspace, "monarch", "repl", "--attach", NAME) as ask:
        figures["attach"] = prompt(ask, None, _REPL_PROMPT, f"Attached to {NAME}: {ranks} ranks")
        ask(f"get_ipython().run_cell_magic('remote', '--bg', {_PAUSE!r})", _REPL_PROMPT)
        while ask("%monarch status", _REPL_PROMPT).count("at a breakpoint") < ranks:
            pass
    with conversation(workspace, "monarch", "debug", NAME) as ask:
        figures["debug"] = prompt(ask, None, _PROMPT, f"{everyone} stopped")
        figures["step"] = median(prompt(ask, "n", _PROMPT, f"{everyone} > ") for _ in range(STEPS))
        ask("c", b"")
    repeated = {
        "help": ("Usage: monarch", "--help"),
        "ps": (f"gpus={ranks}", "ps"),
        "logs": (f"[1] {_GREP}\n", "logs", NAME, "--grep", _GREP),
        "stacks": (everyone, "stacks", NAME),
    }
    figures |= {key: _median_seconds(partial(command, *arguments)) for key, arguments in repeated.items()}
    figures["stop"] = _stopping(workspace, ranks, partial(command, f"Stopped {NAME}", "stop", NAME))
    return {f"cli {key}": seconds for key, seconds in figures.items()} | {"kept": kept}


def _stopping(workspace: Workspace, ranks: int, stop: Callable[[], float]) -> float:
    before = len(workspace.processes())
    seconds = stop()
    _require(len(workspace.processes()) < before - ranks, "stop", "some ranks are still there")
    return seconds


def _idle_shares(workspace: Workspace, ranks: int) -> tuple[float, float]:
    """Of all threads, and of those that are not gloo's. CPU ticks are too coarse for this, so it reads nanoseconds."""

    def seconds_used() -> list[float]:
        return [int((thread / "schedstat").read_text().split()[0]) / 1e9 for thread in threads]

    time.sleep(SETTLING_SECONDS)
    processes = workspace.processes()
    _require(len(processes) > ranks, "counting the processes", len(processes))
    threads = [thread for process in processes for thread in Path(f"/proc/{process.pid}/task").iterdir()]
    is_ours = ["gloo" not in (thread / "comm").read_text() for thread in threads]
    began, before = time.perf_counter(), seconds_used()
    time.sleep(IDLE_SECONDS)
    seconds = time.perf_counter() - began
    shares = [(now - then) / seconds for now, then in zip(seconds_used(), before, strict=True)]
    _require(sum(shares) > 0, "reading CPU time", "this system keeps no scheduler statistics")
    return sum(shares), sum(compress(shares, is_ours))
