"""Reading a magic's line.

argparse will not do: a selector has spaces and brackets, and the code that follows the options must stay
exactly as it was typed.
"""

import difflib
import enum
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from monarch.runtime import selector
from monarch.runtime.selector import LONGEST_LINE, skip_spaces
from monarch_kernel.errors import MonarchError

_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_WORD = re.compile(rf"""(?:[^\s'"]|{_QUOTED.pattern})+""")
_MORE_HOSTS = re.compile(r"(?:,|.\s+,)\s*(?=[\w\[])")  # As in `--on ssh://a, b`.
# Word processors and phones turn two hyphens into a dash.
_OPTION = re.compile(r"(?:--|[\u2013\u2014])([A-Za-z][\w-]*)(\s*=)?")

_SIZE = "Give the size by itself, as in `%monarch start 4`."
_HABITS = {
    "%monarch": {
        "scatter": "`%monarch push NAME --scatter` splits a variable among the ranks.",
        "gather": "`%monarch pull NAME` copies a variable from every rank.",
    },
    "%monarch start": {
        **dict.fromkeys(["n", "np", "nproc-per-node", "nproc_per_node", "gpus", "ranks"], _SIZE),
        **dict.fromkeys(["nnodes", "nodes", "hosts"], "Hosts are a dimension, as in `hosts=2 gpus=8 --on slurm`."),
    },
    "%%remote": {
        **dict.fromkeys(["t", "targets"], "Ranks are chosen with --ranks."),
        **dict.fromkeys(["a", "noblock"], "--bg returns at once."),
    },
}
"""Words from torchrun and ipyparallel, for which the nearest spelling here would mislead."""


class Kind(enum.Enum):
    FLAG = enum.auto()
    WORD = enum.auto()
    WORDS = enum.auto()
    """A word each time that the option is given."""
    SELECTOR = enum.auto()


@dataclass
class Arguments:
    words: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    code: str = ""


def parse(command: str, line: str, kinds: Mapping[str, Kind], takes_code: bool = False) -> Arguments:
    """With `takes_code`, all that follows the options is code. Otherwise `#` begins a comment."""
    if len(line) > LONGEST_LINE and not takes_code:
        raise MonarchError(
            f"A line of {command} may have {LONGEST_LINE:,} characters, not {len(line):,}. "
            "The Python API, in monarch_kernel, takes any amount."
        )
    parsed, position = Arguments(), 0
    while (position := skip_spaces(line, position)) < len(line):
        if option := _OPTION.match(line, position):
            name = option[1].lower()
            if name not in kinds:
                raise MonarchError(f"{command} has no option --{name}. {suggest(command, name, kinds, '--')}")
            position = _read_value(parsed, name, kinds[name], line, option)
        elif takes_code:
            parsed.code = line[position:]
            break
        elif line[position] == "#":
            break
        else:
            word, position = _read_word(line, position)
            if word.startswith("-") and not word[1:].isdigit():
                advice = suggest(command, word.lstrip("-"), kinds, "--")
                raise MonarchError(f"{command} has no option {word}. {advice}")
            parsed.words.append(word)
    return parsed


def suggest(command: str, typed: str, known: Collection[str], prefix: str = "") -> str:
    if advice := _HABITS.get(command, {}).get(typed):
        return advice
    close = difflib.get_close_matches(typed, known, n=1) or [each for each in known if each.startswith(typed)]
    if close:
        return f"Did you mean {prefix}{close[0]}?"
    return f"It has: {', '.join(prefix + each for each in known)}." if known else "It has none."


def _read_value(parsed: Arguments, name: str, kind: Kind, line: str, option: re.Match[str]) -> int:
    if name in parsed.options and kind in (Kind.WORD, Kind.SELECTOR):
        raise MonarchError(f"--{name} is given twice.")
    if kind is Kind.FLAG:
        if option[2]:
            raise MonarchError(f"--{name} takes no value.")
        parsed.options[name] = True
        return option.end()
    position = skip_spaces(line, option.end())
    if position == len(line) or _OPTION.match(line, position):
        raise MonarchError(f"--{name} needs a value.")
    if kind is Kind.SELECTOR:
        parsed.options[name], position = _read_selector(line, position)
        return position
    word, position = _read_word(line, position)
    while name == "on" and (more := _MORE_HOSTS.match(line, position - 1)):
        rest, position = _read_word(line, more.end())
        word = f"{word.rstrip(',')},{rest}"
    parsed.options[name] = [*parsed.options.get(name, []), word] if kind is Kind.WORDS else word
    return position


def _read_selector(line: str, position: int) -> tuple[selector.Selector, int]:
    try:
        if line[position] in "'\"":
            word, end = _read_word(line, position)
            return selector.parse(word), end
        chosen, end = selector.parse_prefix(line, position)
        if end < len(line) and not line[end - 1].isspace():
            raise selector.unexpected(line, end)
        return chosen, end
    except selector.SelectorError as error:
        raise MonarchError(str(error)) from None


def _read_word(line: str, position: int) -> tuple[str, int]:
    word = _WORD.match(line, position)
    if word is None or line[word.end() : word.end() + 1].strip():
        raise MonarchError(f"A quote is not closed in: {line[position:]}")
    return _QUOTED.sub(lambda quoted: quoted[0][1:-1], word[0]), word.end()
