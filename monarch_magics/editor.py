"""Tab and Shift-Tab. For code that will run on the mesh, a rank answers in place of the kernel."""

import builtins
import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from IPython.core.completer import Completion
from IPython.utils.tokenutil import token_at_cursor

from monarch.logs import catalog
from monarch_kernel import registry, session
from monarch_kernel.errors import MonarchError
from monarch_kernel.mesh import Mesh
from monarch_kernel.protocol import Suggestion
from monarch_kernel.selection import Ranks
from monarch_magics import arguments
from monarch_magics.arguments import Kind
from monarch_magics.auto import AutoMode
from monarch_magics.commands import REMOTE_OPTIONS, SYNTAX

_CELL_MAGIC = re.compile(r"(?:\s*#.*\n)*\s*%%(remote|local)\b(.*)\n")
_OUR_LINE = re.compile(r"\s*(%%remote|%remote|%monarch)\s(.*)")
_MAGIC_NAME = re.compile(r"\s*%%?\w*")
_LEVELS = ["debug", "info", "warning", "error", "critical"]


class _RemoteCode(NamedTuple):
    options: dict[str, Any]
    start: int

    def target(self) -> tuple[Mesh, Ranks]:
        return session.named(self.options.get("mesh")), self.options.get("ranks")


class Editor:
    """It wraps the two methods that every front end's requests reach, in any kernel and in the terminal."""

    def __init__(self, shell: Any, auto: AutoMode) -> None:
        self._namespace, self._hidden, self._auto = shell.user_ns, shell.user_ns_hidden, auto
        self._complete_here, shell.Completer.completions = shell.Completer.completions, self._complete
        if kernel := getattr(shell, "kernel", None):
            self._inspect_here, kernel.do_inspect = kernel.do_inspect, self._inspect

    def _complete(self, text: str, offset: int) -> Iterator[Completion]:
        line = text[:offset].rpartition("\n")[2]
        with contextlib.suppress(MonarchError):  # With no mesh, the kernel's answer is better than none.
            if remote := self._remote_code(text, offset):
                return self._from(remote.start, _suggestions(remote, text[remote.start :], offset - remote.start))
            if ours := _OUR_LINE.fullmatch(line):
                *words, typed = re.split(r"[\s,=]+", ours[2].lstrip())
                fitting = sorted(word for word in self._choices(ours[1], words, typed) if word.startswith(typed))
                return self._from(offset, [Suggestion(-len(typed), 0, word, "keyword") for word in fitting])
        return self._complete_here(text, offset)  # type: ignore[no-any-return]

    async def _inspect(self, code: str, cursor_pos: int, detail_level: int = 0, *more: Any, **options: Any) -> Any:
        with contextlib.suppress(MonarchError):
            if remote := self._remote_code(code, cursor_pos):
                mesh, ranks = remote.target()
                name = token_at_cursor(code[remote.start :], cursor_pos - remote.start)
                data = mesh.describe(name, detail_level, ranks=ranks) or {}
                data.pop("text/html", None)  # As the kernel's own answer has none by default.
                return {"status": "ok", "found": bool(data), "data": data, "metadata": {}}
        reply = self._inspect_here(code, cursor_pos, detail_level, *more, **options)
        return await reply if inspect.isawaitable(reply) else reply

    @staticmethod
    def _from(start: int, suggestions: list[Suggestion]) -> Iterator[Completion]:
        return (Completion(start + each.start, start + each.end, each.text, type=each.kind) for each in suggestions)

    def _remote_code(self, text: str, cursor: int) -> _RemoteCode | None:
        """Where the code at the cursor begins, if it is for the ranks."""
        before = text[:cursor]
        line = before.rpartition("\n")[2]
        cell = _CELL_MAGIC.match(before)
        if cell and cell[1] == "remote":
            return _RemoteCode(arguments.parse("%%remote", cell[2], REMOTE_OPTIONS).options, cell.end())
        if ours := _OUR_LINE.fullmatch(line):
            peek = re.fullmatch(r"(?i)\s*peek\s(.*)", ours[2]) if ours[1] == "%monarch" else None
            if ours[1] == "%remote" or peek:
                # With one more letter, a line on which the code has yet to begin has some.
                with contextlib.suppress(MonarchError):
                    parsed = arguments.parse(ours[1], (peek[1] if peek else ours[2]) + "x", REMOTE_OPTIONS, True)
                    if parsed.code and not parsed.code.startswith("-"):
                        return _RemoteCode(parsed.options, cursor - len(parsed.code) + 1)
            return None
        return _RemoteCode({}, 0) if self._auto.is_on and not cell and not _MAGIC_NAME.fullmatch(line) else None

    def _choices(self, magic: str, words: list[str], typed: str) -> list[str]:
        if magic == "%monarch" and not words:
            return list(SYNTAX)
        command = words[0].lower() if magic == "%monarch" else ""
        if command and command not in SYNTAX:
            return []
        kinds = SYNTAX[command].options if command else REMOTE_OPTIONS
        last = words[-1].lower() if words else ""
        if last.startswith("--") and kinds.get(last[2:], Kind.FLAG) is not Kind.FLAG:
            values = {"--mesh": _attached(), "--backend": list(session.BACKENDS), "--level": _LEVELS}
            return values.get(last, [])
        unused = [f"--{name}" for name, kind in kinds.items() if kind is Kind.WORDS or f"--{name}" not in words]
        return unused if typed.startswith("-") else self._arguments(command, typed) or unused

    def _arguments(self, command: str, typed: str) -> list[str]:
        match command:
            case "auto":
                return ["on", "off"]
            case "push":
                return [name for name in self._namespace if not name.startswith("_") and name not in self._hidden]
            case "pull":
                found = session.current().complete(typed, len(typed))
                names = (typed[: each.start] + each.text for each in found if each.kind in ("variable", "attribute"))
                return [name for name in names if name not in self._hidden and not hasattr(builtins, name)]
            case "attach" | "stop":
                return [record.name for record in registry.live()]
            case "logs":
                return list({log.name for log in catalog.stored()}) if typed else []
        return _attached() if command == "use" or (typed and command and "[NAME]" in SYNTAX[command].usage) else []


def _suggestions(remote: _RemoteCode, code: str, cursor: int) -> list[Suggestion]:
    mesh, ranks = remote.target()
    return mesh.complete(code, cursor, ranks=ranks)


def _attached() -> list[str]:
    return [mesh.name for mesh in session.attached()]
