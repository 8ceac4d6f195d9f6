"""The log widget and the panel. They are in one module so that they share a server."""

import random
import re

import pytest
from playwright.sync_api import expect

from monarch.runtime import selector
from monarch.runtime.shape import Extent
from tests.browser.views import open_panel, widget_in
from tests.support import wait_until

BLOCK = "import time\nwhile True: time.sleep(0.05)"
HTML = "<img src=x onerror=window.injected=1><b>bold</b>"
TRAINING = f"""%%remote
import logging, sys
print("ready")
for step in range(2):
    dist.barrier()
    print(f"step {{step}} loss={{'nan' if (rank, step) == (2, 1) else (rank + 1) / 8}}")
dist.barrier()
if rank == 1:
    print("\\x1b[32mgreen\\x1b[0m {HTML}", file=sys.stderr)
    logging.error("disk is slow")
{BLOCK}"""
LOSSES = [f"[{rank}] step {step} loss={(rank + 1) / 8}" for step in range(2) for rank in range(4)]
LOSSES[6] = "[2] step 1 loss=nan"
COMPLAINTS = [f"[1] green {HTML}", "[1] ERROR:root:disk is slow"]


def test_the_widget_merges_filters_and_folds_while_a_cell_blocks(lab):
    lab.run("%monarch start dp=2 tp=2")
    widget = widget_in(lab.run("%monarch logs"))
    widget.expect_states(*["idle"] * 4)
    lab.begin(TRAINING)
    widget.root.scroll_into_view_if_needed()
    widget.expect_rows("[0-3] ready", *LOSSES, *COMPLAINTS, in_any_order=True)
    widget.expect_states(*["running"] * 4)
    assert widget.root.locator(".monarch-lines img, .monarch-lines b").count() == 0
    assert lab.page.evaluate("window.injected") is None
    expect(widget.root.get_by_text("green", exact=True)).to_have_attribute("style", re.compile("ansi-2"))

    widget.text.press_sequentially("dd")  # Which, to the notebook, would be the command to delete the cell.
    widget.expect_rows()
    widget.text.fill("LOSS=NAN")
    widget.expect_rows("[2] step 1 loss=nan")
    widget.button(".*").click()
    widget.text.fill(r"(?i)^GREEN <|(?P<word>slow)\Z")
    widget.expect_rows(*COMPLAINTS)
    widget.text.fill("loss(")
    expect(widget.root.get_by_role("alert")).to_contain_text("Invalid regular expression")
    widget.text.fill("")
    widget.ranks.fill("dp=1, tp=(1)")
    widget.expect_rows("[0-3] ready", LOSSES[3], LOSSES[7])
    widget.ranks.fill("9")
    expect(widget.root.get_by_role("alert")).to_contain_text("There is no rank 9")
    widget.tiles.nth(0).click()
    widget.expect_rows("[0-3] ready", LOSSES[0], LOSSES[4])
    widget.tiles.nth(0).click()
    widget.level.select_option("Errors and up")
    widget.expect_rows(COMPLAINTS[1])
    widget.level.select_option("All levels")
    widget.stream.select_option("stderr")
    widget.expect_rows(*COMPLAINTS)

    widget.stream.select_option("stdout")
    widget.button("Fold").click()
    expect(widget.root.locator(".monarch-row")).to_have_count(3)
    ready, fold, odd_one = widget.rows()
    assert (ready, odd_one) == ("[0-3] ready", "[2] step 1 loss=nan")
    assert fold.startswith("[0-3] 7 step 1 loss=0.")
    widget.root.locator(".monarch-mod-fold").click()
    widget.expect_rows(ready, fold, *LOSSES, in_any_order=True)
    assert lab.kernel_status == "busy"


def test_a_widget_above_a_loop_starts_with_its_filters_and_outlasts_a_reload_and_the_mesh(lab):
    lab.run("%monarch start 2\n%remote print('kept', rank); print('other')")
    cell = lab.begin(f"%monarch logs --ranks 1 --grep ^kept\n%remote print('kept too')\n{BLOCK}")
    widget = widget_in(cell)
    widget.expect_rows("[1] kept 1", "[0-1] kept too")
    assert lab.kernel_status == "busy"
    lab.interrupt()

    lab.reload()
    widget.expect_rows("[1] kept 1", "[0-1] kept too")
    lab.run("%remote print('kept after')\n%monarch stop")
    widget.expect_rows("[1] kept 1", "[0-1] kept too", "[0-1] kept after")
    expect(widget.root).to_contain_text("ended or detached")

    lab.clear()
    threads = "print(sum(thread.name == 'monarch-widget' for thread in __import__('threading').enumerate()), 'threads')"
    wait_until(lambda: "\n0 threads" in lab.run(threads).inner_text(), what="the widget to stop sending")


def test_a_flood_leaves_the_widget_bounded_and_searchable(lab):
    lab.run("%monarch start 2\n%remote print('needle', rank)")
    widget = widget_in(lab.run("%monarch logs"))
    widget.expect_rows("[0] needle 0", "[1] needle 1", in_any_order=True)
    widget.button("Fold").click()
    flood = """%%remote --bg
    for part in range(150):
        print("\\n".join(f"{'odd' if line % 2 else 'even'} {rank} {part} {line}" for line in range(1000)))
    dist.barrier()
    print("done")"""
    lab.run(flood.replace("\n    ", "\n"))
    widget.expect_last_row("[0-1] done")
    held = int(re.fullmatch(r"the last ([\d,]+) lines", widget.summary.text_content())[1].replace(",", ""))
    assert 150_000 < held <= 200_000

    # The folds were kept up to date as lines came and went. Made afresh, they must be the same.
    folds = widget.rows()
    assert sum(int(row.split()[1].replace(",", "")) for row in folds[:-1]) == held - 1
    widget.button("Fold").click()
    wait_until(lambda: len(widget.rows()) > 3 and widget.rows()[-1] == "[0-1] done")
    assert len(widget.rows()) < 60
    widget.button("Fold").click()
    widget.expect_rows(*folds, in_any_order=True)
    widget.button("Fold").click()
    wait_until(lambda: len(widget.rows()) > 3 and widget.rows()[-1] == "[0-1] done")

    widget.root.get_by_role("log").hover()
    lab.page.mouse.wheel(0, -2000)
    expect(widget.button("Follow")).to_have_attribute("aria-pressed", "false")
    lab.run("%monarch interrupt\n%remote print('later')")
    expect(widget.summary).to_contain_text("paused, 1 new line")
    assert "[0-1] later" not in widget.rows()
    widget.button("Follow").click()
    widget.expect_last_row("[0-1] later")

    widget.text.fill("needle 1")
    widget.expect_rows()
    widget.button("Search the whole log").click()
    widget.expect_rows("[1] needle 1", "... up to here, only the lines that matched the search were loaded")


def test_the_rank_filter_reads_selectors_as_the_magics_do(lab):
    lab.run("%monarch start dp=2 Tp=3 --backend none")
    panel = open_panel(lab)
    panel.expect_states(*["idle"] * 6)
    dice = random.Random(0)
    items = ["0", "1", "2", "5", "6", "0-1", "1 - 4", "2-1", ":", "1:", ":2", "::2", "0:6:4", "0:7:5", "1::0", "3:3"]
    pieces = [*items, *",,,()[] -=", "dp=", "tp =", "TP=", "x=", "ranks(", "RANKS (", "(0,1)", "[1]"]
    texts = {"".join(dice.choices(pieces, k=dice.randint(1, 4))) for _ in range(1500)}
    texts |= {f"{a}dp={b}, tp={c}{z}" for a, z in ["  ", "[]"] for b in items for c in [*items, "(0,2)", "[0:2]"]}
    texts = sorted(text for text in texts if text.strip())

    def in_python(text):
        try:
            return selector.parse(text).resolve(Extent(["dp", "Tp"], [2, 3]))
        except selector.SelectorError:
            return None

    in_browser = panel.ranks.evaluate(
        """(input, texts) => texts.map(text => {
            input.value = text;
            input.dispatchEvent(new Event('input', { bubbles: true }));
            const chosen = [...input.closest('.monarch-root').querySelectorAll('.monarch-tile[aria-pressed=true] b')];
            return input.ariaInvalid ? null : chosen.map(number => Number(number.textContent));
        })""",
        texts,
    )
    expected = {text: in_python(text) for text in texts}
    assert sum(ranks is not None for ranks in expected.values()) > 150
    assert dict(zip(texts, in_browser, strict=True)) == expected


def test_the_panel_starts_a_mesh_and_controls_it_while_a_cell_blocks(lab):
    panel, dialog = open_panel(lab), lab.page.get_by_role("dialog")
    panel.root.locator(".monarch-placeholder").get_by_text("Start a mesh").click()
    dialog.get_by_label("Ranks").fill("3")
    dialog.get_by_role("button", name="Start").click()
    panel.expect_states("idle", "idle", "idle")
    expect(panel.tiles.first).to_contain_text(re.compile(r"CPU\s\d+% · \d+\sMB"))

    lab.begin(f"%%remote\nkept = 7\nprint('waiting')\nif rank: dist.barrier()\n{BLOCK}")
    panel.expect_states("running", "waiting", "waiting")
    panel.expect_rows("[0-2] waiting")
    assert lab.kernel_status == "busy"
    panel.button("Show the stacks").click()
    expect(dialog).to_contain_text("dist.barrier()")
    dialog.get_by_role("button", name="Close").click()
    panel.button("Interrupt").click()
    assert "The cell was stopped." in lab.finish()
    panel.expect_states("idle", "idle", "idle")

    lab.begin("%remote --ranks 1 __import__('os')._exit(3)")
    assert lab.finish()
    panel.expect_states("idle", "dead", "idle")
    lab.begin(BLOCK)
    lab.reload()
    panel.expect_states("idle", "dead", "idle")
    assert panel.rows()[0] == "[0-2] waiting"
    panel.button("Restart").click()
    dialog.get_by_role("button", name="Restart rank 1").click()
    panel.expect_states("idle", "idle", "idle")
    expect(panel.root.get_by_role("status")).to_be_hidden()
    lab.interrupt()
    expect(lab.run("%remote print('kept' in dir())")).to_contain_text("[0,2] True")

    lab.begin(f"%%remote\n{BLOCK}")
    panel.expect_states("running", "running", "running")
    panel.button("Stop the mesh").click()
    dialog.get_by_role("button", name="Stop").click()
    assert "its mesh was restarted or stopped" in lab.finish()
    expect(panel.root).to_contain_text("This notebook has no mesh.")


def test_the_panel_shows_each_mesh_and_opens_the_debugger_on_a_stopped_rank(lab):
    lab.run("%monarch start 2 --name other\n%remote print('from other')\n%monarch start 2")
    panel = open_panel(lab)
    lab.run("%%remote --bg\nif rank == 1:\n    answer = 6\n    breakpoint()\n    print('went on')")
    panel.expect_states("idle", "breakpoint")
    panel.root.get_by_label("Mesh", exact=True).select_option("other")
    panel.expect_rows("[0-1] from other")
    panel.root.get_by_label("Mesh", exact=True).select_option("it-s-a-test (current)")
    expect(panel.button("Debug in a terminal")).to_be_visible()

    panel.tiles.nth(1).click()
    terminal = lab.page.locator(".jp-Terminal")
    try:
        expect(terminal).to_contain_text("Debugging it-s-a-test.")
        terminal.click()
        lab.page.keyboard.type("continue\n")
        panel.expect_rows("[1] went on")
    finally:
        lab.command("terminal:shut-down")

    cell = lab.begin("%remote breakpoint(); pass")
    expect(cell).to_contain_text("monarch_dbg>")
    panel.expect_states("breakpoint", "breakpoint")
    panel.button("Interrupt").click()
    assert "The cell was stopped." in lab.finish()


def test_the_panel_follows_the_notebook_and_loads_the_magics_into_a_plain_kernel(lab):
    panel = open_panel(lab)
    lab.open("plain.ipynb", kernel="python3")
    try:
        panel.button("Load Monarch").click()
        expect(panel.root).to_contain_text("This notebook has no mesh.")
        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(panel.button("Load Monarch")).to_be_visible()
        lab.run("%load_ext monarch_magics")
        expect(panel.root).to_contain_text("This notebook has no mesh.")
    finally:
        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        lab.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    expect(panel.root.locator("h2")).to_have_text("it's a $test.ipynb")


@pytest.mark.parametrize("line", ["%%remote", "%%remote --ranks 0-1 --out loss"])
def test_remote_cells_are_highlighted_as_python(lab, line):
    def colours(code):
        cell = lab.begin(code)
        lab.finish()
        tokens = cell.locator(".cm-line:not(:first-child) span")
        expect(tokens.first).to_have_text("import")
        return tokens.evaluate_all("spans => spans.map(span => [span.textContent, getComputedStyle(span).color])")

    code = "import os\ndef double(x):\n    return 2 * x, 'text'  # remark"
    local = colours(f"pass\n{code}")
    assert len({colour for _, colour in local}) > 3
    assert colours(f"{line}\n{code}") == local


def test_the_log_is_legible_in_both_themes(lab):
    lab.run("%monarch start 2\n%remote print(rank, *(f'\\x1b[{code}m{code}' for code in range(30, 38)))")
    widget = widget_in(lab.run("%monarch logs"))
    expect(widget.root.locator(".monarch-row")).to_have_count(2)
    measure = """root => {
        const canvas = new OffscreenCanvas(1, 1).getContext('2d');
        const luminance = (...colours) => {
            colours.forEach(colour => { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); });
            const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(part => (part / 255) ** 2.2);
            return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
        };
        const { backgroundColor } = getComputedStyle(root.querySelector('.monarch-body'));
        const texts = [...root.querySelectorAll('.monarch-row span')];
        const paper = luminance(backgroundColor);
        const ratios = texts.map(text => luminance(backgroundColor, getComputedStyle(text).color) / paper);
        return [paper > 0.5, Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)))];
    }"""
    for theme in ("JupyterLab Dark", "JupyterLab Light"):
        lab.use_theme(theme)
        is_light, least_contrast = widget.root.evaluate(measure)
        assert is_light == ("Light" in theme)
        assert least_contrast > 3
