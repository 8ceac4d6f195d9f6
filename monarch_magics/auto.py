"""Auto mode, in which plain cells go to the mesh, and `%%local`, which keeps one in the kernel."""

import itertools
import re
from typing import Any

from IPython.core.inputtransformer2 import make_tokens_by_line

_LOCAL = re.compile(r"%%local\s*(#.*)?\s*")
_REMOTE = re.compile(r"%%remote\b")
_REMOTE_HELP = re.compile(r"%remote\s+(.*\w\?\??)\s*")
_STAYS = re.compile(
    r"%(monarch|remote)\b|\?+%+(monarch|remote|local)\b|%%local\?|%(re)?load_ext\s+monarch_magics|(exit|quit)(\(\))?\s*$"
)


class AutoMode:
    """An input transformer. It rewrites only what the user enters, not the code that magics go on to run."""

    has_side_effects = True  # Keeps IPython from using it to decide whether a terminal's input is complete.

    def __init__(self, shell: Any) -> None:
        self.is_on = False
        self._shell = shell
        self._depth = 0
        shell.input_transformers_cleanup.append(self)
        shell.events.register("pre_execute", self._enter)
        shell.events.register("post_execute", self._leave)

    def __call__(self, lines: list[str]) -> list[str]:
        code = list(itertools.dropwhile(_is_remark, lines))
        if code and (_REMOTE.match(code[0]) or _LOCAL.fullmatch(code[0])):
            lines = code  # IPython finds a cell magic only on the first line.
        if lines and _LOCAL.fullmatch(lines[0]):
            return lines[1:]
        if query := len(lines) == 1 and _REMOTE_HELP.fullmatch(lines[0]):  # IPython would look the name up here.
            return [f"get_ipython().run_line_magic('remote', {query[1]!r})\n"]
        if not self.is_on or self._depth or not lines or _REMOTE.match(lines[0]) or self._is_front_end_query():
            return lines
        rewritten, staying = [], _rows_that_stay(lines)
        for stays, part in itertools.groupby(enumerate(lines), lambda each: each[0] in staying):
            group = [line for _, line in part]
            if stays or all(map(_is_remark, group)):
                rewritten += group
            else:
                rewritten.append(f"get_ipython().run_cell_magic('remote', '', {''.join(group)!r})\n")
        return rewritten

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self) -> None:
        self._depth = max(0, self._depth - 1)

    def _is_front_end_query(self) -> bool:
        """Variable inspectors and the like run code of their own, which is meant for the kernel."""
        request = self._shell.get_parent().get("content", {}) if hasattr(self._shell, "kernel") else {}
        return bool(request.get("silent"))


def _is_remark(line: str) -> bool:
    return line.lstrip().startswith("#") or not line.strip()


def _rows_that_stay(lines: list[str]) -> set[int]:
    """Not those that are only text: within a string, or in the body of a magic such as %%writefile."""
    rows = {row for row, line in enumerate(lines) if _STAYS.match(line)}
    if not rows or (lines[0].startswith("%%") and 0 not in rows):
        return set()
    tokens = itertools.chain.from_iterable(make_tokens_by_line(lines))
    return rows.difference(row for token in tokens for row in range(token.start[0], token.end[0]))
