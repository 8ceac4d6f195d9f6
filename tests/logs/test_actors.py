import asyncio
import logging
import os
import re

import pytest

from monarch.actor import Actor, endpoint
from monarch.logs import catalog
from monarch.logs.format import STDERR, STDOUT, TRACE
from monarch.logs.reader import LogReader
from monarch.telemetry import TracingForwarder
from tests.support import lines_of, monarch, run_script


class Talker(Actor):
    @endpoint
    def say(self, text):
        print(text)

    @endpoint
    def log(self, level, *message):
        logging.getLogger("talker").log(level, *message)

    @endpoint
    def forward(self):
        logging.getLogger("talker").addHandler(TracingForwarder())


def logged():
    return LogReader(catalog.stored()[0].folder).read()


def test_each_way_of_printing_applies_from_the_moment_it_is_chosen(spawn_procs, capsys):
    procs = spawn_procs(gpus=3)
    talkers = procs.spawn("talker", Talker)
    talkers.say.call("plain").get()
    asyncio.run(procs.logging_option(aggregate_window_sec=600))
    for step in range(4):
        talkers.slice(gpus=slice(1, 3)).say.call(f"the loss at this step is 0.5{step}").get()
    procs.logging_option(stream_to_client=False).get()
    talkers.say.call("hidden").get()

    async def stream_one_rank():
        await procs.slice(gpus=1).logging_option()

    asyncio.run(stream_one_rank())
    talkers.say.call("again").get()
    procs.stop().get()
    assert re.sub(r"\x1b\[\d+m|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "", capsys.readouterr().out).splitlines() == [
        "[0-2] plain",
        ">>> Aggregated Logs () >>>",
        "[8 similar log lines] [1-2] the loss at this step is 0.50",
        "<<< Aggregated Logs () <<<",
        "",
        "[1] again",
    ]
    assert sorted((each.rank, each.origin) for each in logged() if "hidden" in each.text) == [
        (rank, "talker") for rank in range(3)
    ]


def test_bad_options_are_refused(spawn_procs):
    procs = spawn_procs(gpus=1)
    with pytest.raises(RuntimeError, match="without streaming"):
        procs.logging_option(False, 3)
    with pytest.raises(ValueError, match="0 to 255"):
        procs.logging_option(level=256)
    with pytest.raises(ValueError, match="number of seconds"):
        procs.logging_option(aggregate_window_sec=-1)


def test_records_carry_their_level_and_actor_and_forwarded_ones_are_only_stored(spawn_procs, capsys):
    procs = spawn_procs(gpus=1)
    talker = procs.spawn("talker", Talker)
    talker.log.call_one(logging.INFO, "below the level").get()
    procs.logging_option(level=logging.DEBUG).get()
    talker.log.call_one(logging.DEBUG, "%d%%", 5).get()
    procs.logging_option(level=logging.ERROR).get()
    talker.log.call_one(logging.WARNING, "below the level").get()
    talker.say.call_one("printed").get()
    talker.forward.call_one().get()
    talker.log.call_one(logging.ERROR, "traced").get()
    procs.stop().get()
    out, err = capsys.readouterr()
    assert out == "[0] printed\n"
    assert re.fullmatch(r"\[0\] \[actor=talker\S*\] 5%\n", err)
    chunks = logged()
    assert [(each.stream, each.level) for each in chunks] == [(STDERR, 10), (STDOUT, 20), (TRACE, 40)]
    assert re.fullmatch(r"test_actors.py:\d+: \[actor=talker\S*\] traced\n", chunks[-1].text)


def test_a_scripts_log_is_found_by_its_name_after_it_has_ended(tmp_path):
    ran = run_script(
        """
        import sys
        from monarch.actor import Actor, endpoint, this_host
        class Hello(Actor):
            @endpoint
            def hello(self):
                print("hello")
        sys.argv[0] = "greeter.py"
        this_host().spawn_procs({"gpus": 2}).spawn("hello", Hello).hello.call().get()
        """
    )
    assert {line[line.index("]") :] for line in ran.stdout.splitlines()} == {"] hello"}
    assert monarch("logs", "Greeter.py", "--ranks", "1").stdout == "[1] hello\n"
    assert re.search(r"greeter-\d+ +gpus=2", monarch("logs").stdout)


PRINTING = """
from monarch.actor import Actor, this_host

class Printer(Actor):
    def __init__(self):
        print("before\\n1 \\N{ALMOST EQUAL TO} 2\\nafter")

procs = this_host().spawn_procs()
procs.spawn("printer", Printer).initialized.get()
procs.stop().get()
"""


def test_a_character_that_the_terminal_lacks_costs_no_line():
    printed = run_script(PRINTING, env={**os.environ, "PYTHONIOENCODING": "latin-1"}).stdout
    assert lines_of(printed, 0) == ["before", r"1 \u2248 2", "after"]


def test_a_script_needs_no_stdout():
    result = run_script(PRINTING, preexec_fn=lambda: os.close(1))
    assert (result.returncode, result.stderr) == (0, "")
