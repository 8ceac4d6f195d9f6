"""Any text is either understood, or refused in our own words."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from monarch.debugger import commands
from monarch.runtime import selector
from monarch.runtime.selector import SelectorError
from monarch.runtime.shape import Extent
from monarch_kernel import MonarchError
from monarch_magics import arguments
from monarch_magics.commands import REMOTE_OPTIONS, SYNTAX

EXTENT = Extent(["dp", "Tp"], [2, 3])
PIECES = [
    *("cast ", "attach ", "ranks", "RANKS(", "dp=", "tp = ", "list", "qu\u0131t", "l\u0130st", "ca\u017ft ", "9" * 18),
    *("--ranks ", "--on ", "--env=", "--keep", "\u2013mesh ", "ssh://a", *"0125,-:=()[] \t\n'\"#\\\xa0\u0663\xb2\0ac!"),
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=10).map("".join)


def check_selector(text):
    try:
        parsed = selector.parse(text)
        ranks, values = parsed.resolve(EXTENT), parsed.as_values()
    except SelectorError as error:
        assert 0 <= error.position <= len(text) and str(error)
    else:
        assert ranks and selector.parse(selector.label_of(ranks)).resolve(EXTENT) == ranks
        assert ranks == [rank for rank in range(6) if commands.selects(values, rank, {"dp": rank // 3, "Tp": rank % 3})]


def check_debugger_line(line):
    try:
        assert isinstance(commands.parse(line), commands.DebugCommand)
        assert commands.is_command(line) or commands.is_quit(line)
    except SelectorError as error:
        assert 0 <= error.position <= len(line) and str(error)


def check_magic_line(line):
    for kinds, takes_code in [(SYNTAX["start"].options, False), (REMOTE_OPTIONS, False), (REMOTE_OPTIONS, True)]:
        try:
            parsed = arguments.parse("%magic", line, kinds, takes_code)
        except MonarchError as error:
            assert str(error)
        else:
            assert parsed.options.keys() <= kinds.keys() and line.endswith(parsed.code)


@settings(max_examples=300)
@given(TEXTS)
@example("l\u0130st")
def test_any_text(text):
    check_selector(text)
    check_debugger_line(text)
    check_magic_line(text)


@given(st.lists(st.text().filter(lambda word: '"' not in word and not word.startswith("-")), max_size=4))
def test_quoted_words_arrive_as_they_were_typed(words):
    assert arguments.parse("%magic", " ".join(f'"{word}"' for word in words), {}).words == words


def test_a_line_has_a_limit_but_code_has_none():
    longest = "0," * (selector.LONGEST_LINE // 2 - 10) + "1"
    assert arguments.parse("%magic", f"--ranks {longest}", REMOTE_OPTIONS).options["ranks"].resolve(EXTENT) == [0, 1]
    assert arguments.parse("%magic", f"--bg {longest * 9}", REMOTE_OPTIONS, takes_code=True).code == longest * 9
    with pytest.raises(MonarchError, match="may have 100,000 characters, not 199,962"):
        arguments.parse("%magic", longest * 2, REMOTE_OPTIONS)
    with pytest.raises(SelectorError, match="may have 100,000 characters"):
        commands.parse(f"ranks {longest * 2}")
