"""The README and the manual: their examples run as written, and what they name exists."""

import re
from pathlib import Path

import pytest

from monarch_kernel import cli
from monarch_magics.commands import REMOTE_OPTIONS, SYNTAX

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
PRINTED = re.compile(r"^print\(.*\) +# (?:shown once, as: )?(.+)$", re.MULTILINE)
STOP_PROCS = "from monarch.actor import shutdown_context; shutdown_context().get()"


def blocks(page, language):
    """Each with the error that the page shows right below it, if any."""
    return [(code, error) for kind, code, error in BLOCK.findall(page.read_text()) if kind == language]


def without_cell_names(text):
    return re.sub(r"<remote-[\w-]+>", "<remote>", text)


# Those of clusters.md need other hosts.
EXAMPLES = [page for page in PAGES if blocks(page, "python") and page.name != "clusters.md"]


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.stem)
def test_examples_run_in_order_and_print_what_their_comments_say(kernel, page):
    examples = blocks(page, "python")
    if examples[0][0].startswith(("%%remote", "%monarch logs")):
        kernel.ok("%monarch start 4")
    try:
        for code, error in examples:
            running = kernel.send(code)
            if "breakpoint()" in code:
                kernel.answer("c")
            result = kernel.finish(running)
            assert (result.status, "Warning" in result.stderr) == ("error" if error else "ok", False), result
            assert without_cell_names(error).strip() in without_cell_names(result.error)
            for line in PRINTED.findall(code):
                assert line in result.stdout.splitlines()
    finally:
        kernel.ok(STOP_PROCS)


def test_the_debuggers_session_goes_as_shown(kernel):
    (session, _), *_ = blocks(ROOT / "docs/debugging.md", "text")
    kernel.ok("%monarch start 4 --backend gloo")
    running = kernel.send("\n".join(re.findall(r"^(?:In \[1\]|   \.\.\.): (.*)$", session, re.MULTILINE)))
    for line in re.findall(r"^monarch_dbg> (.*)$", session, re.MULTILINE):
        kernel.answer(line)
    result = kernel.finish(running)
    shown = [line for line in session.splitlines() if not line.startswith(("In [1]", "   ...:", "monarch_dbg>"))]
    assert without_cell_names(result.stdout + result.shown[0]) == without_cell_names("\n".join(shown))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


def test_the_commands_and_options_that_are_named_exist():
    ours = {f"%monarch {name}": set(syntax.options) for name, syntax in SYNTAX.items()}
    ours |= dict.fromkeys(["%remote", "%%remote"], frozenset(REMOTE_OPTIONS))
    for name, command in cli.main.commands.items():
        ours[f"monarch {name}"] = {option.lstrip("-") for each in command.params for option in each.opts}
    ours["monarch --help"] = set()
    named = set()
    for page in PAGES:
        text = page.read_text()
        if page.name == "migrating.md":
            text = re.sub(r"(?m)^\|.*? \| ", "", text)  # The first column is other tools'.
        for command, rest in re.findall(r"(?m)(?:^|`)(%?monarch [a-z-]+|%%?remote)\b([^`#\n]*)", text):
            assert command in ours, f"{page.name}: {command}"
            assert set(re.findall(r"--(\w[\w-]*)", rest.partition("%run")[0])) <= ours[command], command + rest
            named.add(command)
    assert named >= ours.keys() - {"%monarch detach"}  # It is named beside `keep`.
