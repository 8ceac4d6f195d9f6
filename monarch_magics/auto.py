"""Auto mode, in which plain cells go to the mesh, and `%%local`, which keeps one in the kernel."""

import itertools
import re
from typing import Any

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
        if lines and _LOCAL.fullmatch(lines[0]):
            return lines[1:]
        if query := len(lines) == 1 and _REMOTE_HELP.fullmatch(lines[0]):  # IPython would look the name up here.
            return [f"get_ipython().run_line_magic('remote', {query[1]!r})\n"]
        if not self.is_on or self._depth or not lines or _REMOTE.match(lines[0]) or self._is_front_end_query():
            return lines
        rewritten = []
        for stays, part in itertools.groupby(lines, lambda line: bool(_STAYS.match(line))):
            group = list(part)
            if stays or all(line.lstrip().startswith("#") or not line.strip() for line in group):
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
