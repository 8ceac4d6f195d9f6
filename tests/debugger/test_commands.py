import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch.debugger import Attach, Cast, Continue, DebugCommand, Focus, Help, ListCommand, Quit
from monarch.debugger.commands import parse, selects
from monarch.runtime.selector import SelectorError


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("attach 1", Attach(1)),
        (" a  my-actor_2 10 ", Attach(10, "my-actor_2")),
        ("l", ListCommand()),
        ("HELP", Help()),
        ("c", Continue()),
        ("quit\r", Quit()),
        (" Exit() ", Quit()),
        ("ranks", Focus(None)),
        ("ranks 0-1,3", Focus([0, 1, 3])),
        ("cast ranks(1,2) n", Cast(ranks=[1, 2], command="n")),
        ("cast ranks ( 3 ) p f(x), y[0]", Cast(3, "p f(x), y[0]")),
        ("cast trainer ranks(:) b 12", Cast(range(sys.maxsize), "b 12", "trainer")),
        ("cast ranks(2:10:2) !x = 1", Cast(range(2, 10, 2), "!x = 1")),
        ("cast ranks(a=1, b=::2, c=(3,4)) w", Cast({"a": 1, "b": range(0, sys.maxsize, 2), "c": [3, 4]}, "w")),
    ],
)
def test_parses(line, command):
    assert DebugCommand.parse(line) == command


@pytest.mark.parametrize(
    ("line", "position"),
    [
        ("", 0),
        ("attach", 6),
        ("attach a b", 9),
        ("list 3", 5),
        ("cast n", 5),
        ("cast ranks() n", 11),
        ("cast ranks(1,) n", 13),
        ("cast ranks(:::) n", 13),
        ("cast ranks(1:2:3,4) n", 11),
        ("cast ranks(d=) n", 13),
        ("cast ranks(0)", 13),
        ("cast ranks(0,1-999999999999) n", 11),
    ],
)
def test_a_malformed_command_is_pointed_at(line, position, capsys):
    assert DebugCommand.parse(line) is None
    printed = capsys.readouterr().out
    assert printed.startswith("Error parsing input: ")
    assert printed.endswith(f"\n    {line}\n    {' ' * position}^\n")


def test_dimensions_must_all_match_and_exist():
    coordinates = {"hosts": 1, "gpus": 2}
    assert selects({"hosts": 1, "gpus": range(3)}, 6, coordinates)
    assert not selects({"hosts": 0, "gpus": 2}, 6, coordinates)
    assert not selects({"other": 0}, 6, coordinates)


@given(st.lists(st.sampled_from(["cast ", "attach ", "ranks", *"a c1(),:=-n"]), max_size=10).map("".join))
def test_any_line_is_a_command_or_an_error_within_it(line):
    try:
        assert isinstance(parse(line), DebugCommand)
    except SelectorError as error:
        assert 0 <= error.position <= len(line)
