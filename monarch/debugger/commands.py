"""The debugger's own commands. Any other line is pdb's."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from monarch.runtime import selector
from monarch.runtime.selector import LONGEST_LINE, Indices, SelectorError

Ranks = Indices | dict[str, Indices]

EVERY_RANK = range(sys.maxsize)

HELP = """\
list (l)                        Show where the ranks have stopped.
cast [ACTOR] ranks(SEL) CMD     Run a pdb command on some ranks, as in: cast ranks(0,2) p loss
ranks [SEL]                     Show or set the focus. `ranks :` is every rank.
CMD                             Run a pdb command on the focus: n, s, p EXPR, w, ll, b 12, u, d, !STATEMENT
attach (a) [ACTOR] RANK         Talk to one rank's pdb alone, until `detach`.
continue (c)                    Resume every rank, keeping the breakpoints that you set.
quit (q, exit)                  In a terminal, leave the ranks paused. In a cell, end the cell.
help (h)                        Show this.

SEL is like 2, 0-3,6, 0:8:2, : or hosts=1, gpus=(0,2). pdb's own a, c, h and l need attach or cast."""

_SHORT = {"a": "attach", "c": "continue", "h": "help", "l": "list", "q": "quit"}
KEYWORDS = ("attach", "cast", "continue", "help", "list", "quit", "ranks")

_KEYWORD = re.compile(rf"\s*((?ai:{'|'.join(KEYWORDS)})|[{''.join(_SHORT)}])(?![\w.])\s*")
_QUIT = re.compile(r"\s*(q|(?ai:quit|exit)(\(\))?)\s*")
_RANKS = re.compile(r"(?ai:ranks)\s*\(")
_ACTOR = re.compile(r"([\w.-]+)\s+(?=\S)")
_RANK = re.compile(r"([0-9]{1,9})\s*")


class DebugCommand:
    @staticmethod
    def parse(line: str) -> DebugCommand | None:
        """Prints what is wrong with a bad line, and returns None."""
        try:
            return parse(line)
        except SelectorError as error:
            print(describe_error(error))
            return None


@dataclass(frozen=True)
class Attach(DebugCommand):
    rank: int
    actor_name: str | None = None


@dataclass(frozen=True)
class Cast(DebugCommand):
    ranks: Ranks
    command: str
    actor_name: str | None = None


@dataclass(frozen=True)
class Focus(DebugCommand):
    ranks: Ranks | None
    """None asks what the focus is."""


@dataclass(frozen=True)
class ListCommand(DebugCommand):
    pass


@dataclass(frozen=True)
class Help(DebugCommand):
    pass


@dataclass(frozen=True)
class Continue(DebugCommand):
    pass


@dataclass(frozen=True)
class Quit(DebugCommand):
    pass


_BARE = {"list": ListCommand(), "help": Help(), "continue": Continue(), "ranks": Focus(None)}


def is_command(line: str) -> bool:
    return _KEYWORD.match(line) is not None


def is_quit(line: str) -> bool:
    """In any spelling that pdb knows, since pdb itself would end the user's call."""
    return _QUIT.fullmatch(line) is not None


def describe_error(error: SelectorError) -> str:
    return f"Error parsing input: {error}"


def parse(line: str) -> DebugCommand:
    if is_quit(line):
        return Quit()
    line = line.rstrip()
    if len(line) > LONGEST_LINE:
        raise SelectorError(f"A command may have {LONGEST_LINE:,} characters, not {len(line):,}.", line[:60], 0)
    keyword = _KEYWORD.match(line)
    if keyword is None:
        raise SelectorError("Expected a command. `help` lists them.", line, len(line) - len(line.lstrip()))
    name, position = _SHORT.get(keyword[1], keyword[1].lower()), keyword.end()
    if name == "attach":
        return _attach(line, position)
    if name == "cast":
        return _cast(line, position)
    if position == len(line):
        return _BARE[name]
    if name == "ranks":
        chosen, end = selector.parse_prefix(line, position)
        if end < len(line):
            raise selector.unexpected(line, end)
        return Focus(chosen.as_values())
    advice = f"For pdb's `{keyword[1]}`, use cast or attach. For a variable, begin with ! or p."
    raise SelectorError(f"`{name}` takes nothing after it. {advice}", line, position)


def selects(ranks: Ranks, rank: int, coordinates: Mapping[str, int]) -> bool:
    """A rank or dimension that does not exist selects nothing."""
    if not isinstance(ranks, dict):
        return rank == ranks if isinstance(ranks, int) else rank in ranks
    known = {label.casefold(): index for label, index in coordinates.items()}
    return all(
        label.casefold() in known and selects(each, known[label.casefold()], {}) for label, each in ranks.items()
    )


def _attach(line: str, position: int) -> Attach:
    actor = _ACTOR.match(line, position)
    position = actor.end() if actor else position
    rank = _RANK.match(line, position)
    if rank is None or rank.end() < len(line):
        raise SelectorError("Expected one rank, as in: attach 2", line, rank.end() if rank else position)
    return Attach(int(rank[1]), actor[1] if actor else None)


def _cast(line: str, position: int) -> Cast:
    actor = None if _RANKS.match(line, position) else _ACTOR.match(line, position)
    if not _RANKS.match(line, actor.end() if actor else position):
        raise SelectorError("Expected ranks(...), as in: cast ranks(0,2) p loss", line, position)
    chosen, end = selector.parse_prefix(line, actor.end() if actor else position)
    if not re.match(r"[\w!$]", line[end:]):
        raise SelectorError("Expected a pdb command, such as n or p loss.", line, end)
    return Cast(chosen.as_values(), line[end:], actor[1] if actor else None)
