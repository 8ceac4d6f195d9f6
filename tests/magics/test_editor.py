import os
import signal

import pytest

from monarch.logs.reader import COLOUR
from tests.support import freeze, wait_until


@pytest.fixture
def kernel(kernel):
    kernel.ok("%monarch start 2\nonly_here = 1")
    kernel.ok("%%remote\nonly_there = torch.ones(2)\nif rank: only_one = 1\ndef helper(depth):\n    'Digs.'")
    return kernel


def answered(ask):
    """A rank gets a second, which a busy machine can take."""
    return wait_until(ask, what="an answer")


def test_tab_asks_the_side_that_will_run_the_code(kernel):
    for typed, expected in {
        "%%remote\nx = only_": ["%%remote\nx = only_there"],
        "# Why.\n%%remote\nonly_": ["# Why.\n%%remote\nonly_there"],
        "%%remote --ranks 1\nonly_o^ + 1": ["%%remote --ranks 1\nonly_one + 1"],
        "%%remote\nonly_there.unsqueeze_^()": ["%%remote\nonly_there.unsqueeze_()"],
        "x = 1\n%remote --ranks 0 print(only_": ["x = 1\n%remote --ranks 0 print(only_there"],
        "%%remote\nunrun = 1\nunr": ["%%remote\nunrun = 1\nunrun"],
        "%monarch peek only_": ["%monarch peek only_there"],
        "%monarch pull only_": ["%monarch pull only_there"],
        "%monarch push only_": ["%monarch push only_here"],
        "only_": ["only_here"],
        "%monarch re": ["%monarch reload", "%monarch restart"],
        "%monarch logs --text --t": ["%monarch logs --text --times"],
        "%monarch start 2 --backend g": ["%monarch start 2 --backend gloo"],
        "%%remote --ti^\nx": ["%%remote --timeout\nx"],
        "%remote --me": ["%remote --mesh"],
        "%remote --mesh sh": ["%remote --mesh shared-one"],
    }.items():
        assert answered(lambda typed=typed: kernel.complete(typed)) == expected
    kernel.ok("%monarch auto on")
    assert answered(lambda: kernel.complete("only_")) == ["only_there"]
    assert kernel.complete("%%local\nonly_") == ["%%local\nonly_here"]
    assert "%monarch" in kernel.complete("%mona")


def test_help_comes_from_a_rank_even_during_a_background_cell(kernel):
    kernel.ok("%%remote --bg\nwhile True: __import__('time').sleep(0.01)")
    answered(lambda: "Digs." in kernel.inspect("%%remote\nhelper("))
    assert kernel.inspect("helper(") == ""
    answered(lambda: "def helper(depth)" in COLOUR.sub("", kernel.ok("%remote helper??").help))
    kernel.ok("%monarch auto on")
    answered(lambda: "Digs." in kernel.ok("helper?").help)
    answered(lambda: "not defined on the ranks" in kernel.ok("only_here?").stdout)


def test_a_rank_that_cannot_answer_holds_nothing_up(kernel):
    kernel.ok("%remote --ranks 0 --out pid __import__('os').getpid()")
    freeze(pid := kernel.value("pid"))
    try:
        assert kernel.complete("%%remote\nonly_") == []
        assert "did not answer in time" in kernel.inspect("%%remote\nhelper(")
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_name_error_gives_the_line_to_type(kernel):
    kernel.ok("import json as js")
    assert kernel.fails("%remote only_here").error.endswith(": %monarch push only_here")
    assert kernel.fails("%remote js").error.endswith(": %remote import json as js")
    answered(lambda: kernel.fails("only_there").stderr.endswith(": %monarch pull only_there\n"))
    answered(lambda: kernel.fails("only_one").stderr.endswith(": %monarch pull only_one --ranks 1\n"))
    assert "%monarch" not in kernel.fails("%remote nowhere").error + kernel.fails("nowhere").stderr


def test_reload_brings_edits_to_live_objects_and_stale_code_is_pointed_out(kernel, tmp_path):
    path, source = tmp_path / "mine.py", "class Model:\n    def answer(self):\n        return {}\n"
    path.write_text(source.format(1))
    kernel.ok(f"%%remote\nimport sys; sys.path.append({str(tmp_path)!r})\nfrom mine import Model\nmodel = Model()")
    assert kernel.ok("%monarch reload").stdout.endswith("] No module has been edited.\n")
    path.write_text(source.format(2))
    stale = kernel.ok("%remote model.answer()")
    assert stale.shown == ["[0-1] 1"]
    assert "mine.py changed after being imported, so ranks 0-1 will run the old code" in stale.stderr
    assert kernel.ok("%monarch reload --ranks 0").stdout == "[0] Reloaded mine.\n"
    assert "so rank 1 will" in kernel.ok("%remote pass").stderr
    path.write_text("class Model: pass\n1 / 0")
    assert "ZeroDivisionError" in kernel.fails("%monarch reload").error
    broken = kernel.ok("%remote sys.modules['mine'].Model().answer()")
    assert (broken.shown, "ranks 0-1 will" in broken.stderr) == (["[0] 2", "[1] 1"], True)
    path.write_text(source.format(3))
    kernel.ok("%monarch reload")
    fresh = kernel.ok("%remote model.answer(), Model().answer()")
    assert (fresh.shown, fresh.stderr) == (["[0-1] (3, 3)"], "")
