"""The widget section: the live log in a real JupyterLab, under headless Chromium."""

from statistics import median, quantiles

from benchmarks.model import OURS_NAME, BenchmarkError, Figures, Role, Row, Section, Subject
from benchmarks.workspace import OUR_INTERPRETER, Interpreter, fresh_workspace
from tests.browser.lab import NO_BROWSER, Lab, find_browser, running_lab
from tests.browser.views import View, widget_in

RANKS = 4
PRINTS = 60
FLOOD_LINES_PER_SECOND = 100_000
FLOOD_SECONDS = 10

ROWS = [
    Row("delay", "From `print` on a rank to the widget, median", goal=0.2),
    Row("slow delay", "The same, 95th percentile", goal=0.2),
    Row("flood delay", f"The same at {FLOOD_LINES_PER_SECOND:,} lines a second, median"),
    Row("worst flood delay", "The same, longest"),
    Row("freeze", "Longest wait for the page's next frame, in that flood", goal=0.25),
    Row("filter", "From typing a filter to its result, in that flood", goal=0.25),
    Row("heap", "Growth of the page's JavaScript heap over that flood", unit="bytes"),
]

NOTES = [
    "A delay ends when the line's row enters the page. A cell keeps the kernel busy throughout.",
    (
        f"The flood lasts {FLOOD_SECONDS} s. Each of {RANKS} ranks prints its own lines of about 60 characters, one "
        "`print` each, in a background cell. Its delays count from when a line was due, so they include any lag of "
        "the ranks."
    ),
    "The ranks, the kernel, the Jupyter server and the browser share the machine's cores.",
]

_TRICKLE = f"""%%remote --bg
import random, time
for _ in range({PRINTS}):
    time.sleep(random.uniform(0.05, 0.15))
    if rank == 0:
        print(f"at={{time.time():.4f}}")
dist.barrier()
print("trickle is over")"""

_FLOOD = f"""%%remote --bg
dist.barrier()
began = time.time()
for tick in range({FLOOD_SECONDS * 100}):
    due = began + tick / 100
    time.sleep(max(0, due - time.time()))
    for line in range({FLOOD_LINES_PER_SECOND // 100 // RANKS}):
        print(f"at={{due:.4f}} rank {{rank}} step {{tick}} micro-batch {{line}} loss=1.25")
dist.barrier()
print("flood is over")"""

# Of the rows that come together, the oldest counts. A row may be made again, as when other ranks join it.
_WATCH = """root => {
    const seen = new Set();
    window.measured = { delays: [], freeze: 0 };
    new MutationObserver(changes => {
        const texts = changes.flatMap(change => [...change.addedNodes].map(node => node.textContent));
        const times = texts.flatMap(text => /at=([\\d.]+)/.exec(text)?.[1] ?? []).filter(time => !seen.has(time));
        times.forEach(time => seen.add(time));
        if (times.length && !measured.isFiltered) {
            measured.delays.push(Date.now() / 1000 - Math.min(...times));
        }
    }).observe(root.querySelector('.monarch-window'), { childList: true });
    const onFrame = last => requestAnimationFrame(() => {
        measured.freeze = Math.max(measured.freeze, (performance.now() - last) / 1000);
        onFrame(performance.now());
    });
    onFrame(performance.now());
}"""

_TIME_FILTER = """async (input, text) => {
    const root = input.closest('.monarch-widget');
    const type = async (value, isDone) => {
        input.value = value;
        input.dispatchEvent(new Event('input', { bubbles: true }));
        do { await new Promise(requestAnimationFrame); } while (!isDone(root.querySelector('.monarch-summary')));
    };
    const began = performance.now();
    measured.isFiltered = true;
    await type(text, summary => /^[1-9][\\d,]* of /.test(summary.textContent));
    const seconds = (performance.now() - began) / 1000;
    await type('', summary => !summary.textContent.includes(' of '));
    setTimeout(() => (measured.isFiltered = false), 500);
    return seconds;
}"""


def section(_: Interpreter | None) -> Section:
    notes = NOTES if find_browser() else [f"Not measured: {NO_BROWSER}."]
    return Section("The log widget", ROWS, [Subject(OURS_NAME, Role.OURS, measure)], notes)


def measure() -> Figures:
    if not find_browser():
        return {}
    with fresh_workspace(OUR_INTERPRETER, {}) as workspace, running_lab(workspace.folder, workspace.env) as lab:
        lab.open("bench.ipynb")
        lab.run(f"%monarch start {RANKS}")
        widget = widget_in(lab.run("%monarch logs"))
        widget.expect_states(*["idle"] * RANKS)
        widget.root.evaluate(_WATCH)
        return _trickle(lab, widget) | _flood(lab, widget)


def _trickle(lab: Lab, widget: View) -> Figures:
    _begin(lab, _TRICKLE)
    delays = _finish(lab, "trickle is over")["delays"]
    if len(delays) < PRINTS / 2:
        raise BenchmarkError(f"the widget was updated only {len(delays)} times for {PRINTS} lines")
    return {"delay": median(delays), "slow delay": quantiles(delays, n=20)[-1]}


def _flood(lab: Lab, widget: View) -> Figures:
    heap = _heap_bytes(lab)
    _begin(lab, _FLOOD)
    lab.page.wait_for_timeout(FLOOD_SECONDS * 1000 / 2)  # By then the widget holds all that it will.
    filter_seconds = widget.text.evaluate(_TIME_FILTER, "rank 2")
    measured = _finish(lab, "flood is over")
    return {
        "flood delay": median(measured["delays"]),
        "worst flood delay": max(measured["delays"]),
        "freeze": measured["freeze"],
        "filter": filter_seconds,
        "heap": _heap_bytes(lab) - heap,
    }


def _begin(lab: Lab, code: str) -> None:
    lab.begin(f"get_ipython().run_cell({code!r})\nimport time; time.sleep(600)")
    lab.page.evaluate("Object.assign(measured, { delays: [], freeze: 0 })")


def _finish(lab: Lab, last_line: str) -> dict:
    has_come = "text => document.querySelector('.monarch-window').textContent.includes(text)"
    lab.page.wait_for_function(has_come, arg=last_line, polling=200, timeout=120_000)
    measured = lab.page.evaluate("measured")
    lab.interrupt()
    return measured


def _heap_bytes(lab: Lab) -> int:
    devtools = lab.page.context.new_cdp_session(lab.page)
    devtools.send("HeapProfiler.collectGarbage")
    return devtools.send("Runtime.getHeapUsage")["usedSize"]
