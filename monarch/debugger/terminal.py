"""The console in a terminal: history, highlighting, completion, a toolbar, and notices above the prompt."""

import asyncio
import pdb
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory
from prompt_toolkit.lexers import PygmentsLexer
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.patch_stdout import patch_stdout
from pygments import highlight
from pygments.formatters.terminal import TerminalFormatter
from pygments.lexers.python import PythonLexer

from monarch.debugger import commands
from monarch.debugger.console import MID_STATEMENT, Console, Screen
from monarch.debugger.protocol import CANCEL
from monarch.runtime.errors import SupervisionError, group_ranks
from monarch.runtime.future import call_in_loop
from monarch.runtime.selector import label_of

_PDB_COMMANDS = sorted(name.removeprefix("do_") for name in dir(pdb.Pdb) if re.fullmatch(r"do_[a-z]{2,}", name))
# After any label of ranks: the current line, or one of a listing.
_SOURCE = re.compile(r"^((?:\[[^]\n]*\])? *(?:-> |\d+ +B?(?:->|>>)?\t))(.+)$", re.MULTILINE)
_TOGETHER_SECONDS = 0.1
_CHECK_SECONDS = 1.0


class _Completer(Completer):
    def __init__(self, console: Console) -> None:
        self._console = console

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        word = re.split(r"[^\w.$]", before)[-1]
        for candidate in dict.fromkeys(self._candidates(before.removesuffix(word).lstrip(), word)):
            if candidate.startswith(word):
                yield Completion(candidate, -len(word))

    def _candidates(self, head: str, word: str) -> list[str]:
        console = self._console
        actors = [session.actor_name for session in console.sessions]
        dimensions = [f"{label}=" for session in console.sessions for label in session.coords]
        if not head:
            own = ["detach"] if console.attached else commands.KEYWORDS
            return [*own, *_PDB_COMMANDS, *(console.complete(word) if word else ())]
        if not console.attached:
            if re.fullmatch(r"(a|attach)\s+", head):
                return actors
            if re.fullmatch(r"cast\s+([\w.-]+\s+)?", head):
                return ["ranks(", *(actors if head.strip() == "cast" else ())]
            if head.startswith("ranks") or (head.startswith("cast") and head.count("(") == head.count(")") + 1 == 1):
                return dimensions
            if re.fullmatch(r"cast\s.*ranks\s*\([^()]*(\([^()]*\)[^()]*)*\)\s*", head):
                return _PDB_COMMANDS
        return console.complete(word)


class Terminal(Screen):
    def __init__(self) -> None:
        folder = Path(platformdirs.user_state_dir("monarch"))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "debugger-history").touch(mode=0o600)
        self._session: PromptSession[str | None] = PromptSession(
            history=FileHistory(folder / "debugger-history"),
            lexer=PygmentsLexer(PythonLexer),
            complete_while_typing=False,  # Completing an attribute runs code on the rank.
        )
        self._last_line = ""

    def write(self, text: str) -> None:
        """Source is coloured here and not by pdb, as a rank cannot know who will read it."""
        if self._session.app.color_depth is not ColorDepth.MONOCHROME:
            text = _SOURCE.sub(lambda line: line[1] + _coloured(line[2]), text)
        super().write(text)

    def read(self, prompt: str, console: Console) -> str | None:
        app = self._session.app
        app_started = lambda: app.create_background_task(self._show_news(console))  # noqa: E731
        try:
            with patch_stdout(raw=True):
                line = self._session.prompt(
                    prompt,
                    default=_indent_after(self._last_line) if console.inner_prompt() == MID_STATEMENT else "",
                    completer=ThreadedCompleter(_Completer(console)),
                    bottom_toolbar=lambda: _toolbar(console),
                    pre_run=app_started,  # type: ignore[arg-type]
                    handle_sigint=threading.current_thread() is threading.main_thread(),
                    set_exception_handler=False,
                    in_thread=asyncio._get_running_loop() is not None,
                )
        except KeyboardInterrupt:
            return CANCEL if console.inner_prompt() else None
        self._last_line = line or self._last_line
        return line

    async def _show_news(self, console: Console) -> None:
        loop, arrived, app = asyncio.get_running_loop(), asyncio.Event(), self._session.app
        console.on_news = lambda: call_in_loop(loop, arrived.set)
        prompt = console.prompt()
        while True:
            try:
                await asyncio.wait_for(arrived.wait(), _CHECK_SECONDS)
                await asyncio.sleep(_TOGETHER_SECONDS)
            except TimeoutError:
                pass  # Asking anyway shows if the program has ended, or another console has continued it.
            arrived.clear()
            try:
                await asyncio.to_thread(console.catch_up)
            except SupervisionError as error:
                app.exit(exception=error)
                return
            if (console.prompt() != prompt or console.is_over()) and not app.is_done:
                app.exit(result=None)
            app.invalidate()


def _coloured(code: str) -> str:
    return str(highlight(code, PythonLexer(), TerminalFormatter())).removesuffix("\n")


def _indent_after(line: str) -> str:
    return line.removesuffix(line.lstrip()) + "    " * line.rstrip().endswith(":")


def _toolbar(console: Console) -> str:
    places = group_ranks(
        (each.rank, f"{each.function}:{each.lineno}" if each.is_stopped else "running") for each in console.sessions
    )
    stopped = "  ".join(f"[{label_of(set(ranks))}] {place}" for place, ranks in places.items())
    return f" {stopped or 'no rank has stopped'}  |  focus: {console.describe_focus()}"
