"""The debugger as a script, REPL or notebook meets it: who can be asked, and what happens when a rank stops."""

import sys
import threading
from collections.abc import Callable

from monarch.debugger import describe
from monarch.debugger.client import debug_client
from monarch.debugger.console import Console, Screen
from monarch.debugger.protocol import Order, Reply
from monarch.hosts.client import host_client, program_name
from monarch.logs.terminal import write
from monarch.runtime import future as futures
from monarch.runtime.ipython import interactive_shell
from monarch.runtime.port import Port, open_port
from monarch.runtime.serialize import Payload
lazy from monarch.debugger.terminal import Terminal


def screen_here() -> Screen:
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        return Terminal()
    return Screen()


def prompt_in_cell(console: Console, before_prompt: Callable[[], None] = lambda: None, stays: bool = False) -> bool:
    """Debug from within a cell that is waiting for the ranks. Returns whether the user wants the cell ended."""
    if stays:
        console.wait_for_first()
    kernel = getattr(interactive_shell(), "kernel", None)
    if kernel and not kernel.get_parent("shell").get("content", {}).get("allow_stdin"):
        console.skip(before_prompt)
        return False
    try:
        return console.run(stays, before_prompt)
    except KeyboardInterrupt:
        return True


def invitation(reply: Reply, command: str) -> str:
    return f"{describe.listing([reply.session])}\nTo debug it, run: {command}\n"


class _Attendant:
    """In a script, says once how to reach the debugger. Under IPython, makes a waiting cell show the prompt."""

    def __init__(self) -> None:
        self.entering: futures.Future[None] | None = None
        self._has_invited = self._has_news = self._is_prompting = False
        self._console: Console | None = None

    def take(self, payload: Payload) -> None:
        reply: Reply = payload.load()
        if not reply.session.is_stopped:
            return
        self._has_news = True
        if not interactive_shell() and not self._has_invited and self.entering is None:
            self._has_invited = True
            text = invitation(reply, f"monarch debug {program_name()}")
            host_client().printer.soon(lambda: write(2, text))

    def while_waiting(self) -> None:
        if self._is_prompting:
            return
        if entering := self.entering:
            self._prompt(stays=True)
            self.entering = None
            futures.settle(entering, lambda: None)
        elif self._has_news and self.prompt_until_done(stays=False):
            raise KeyboardInterrupt

    def prompt_until_done(self, stays: bool) -> bool:
        """Returns whether the user has quit, which ends the calls that had stopped."""
        if has_quit := self._prompt(stays):
            debug_client().order.call_one(Order.ABORT).get()
        return has_quit

    def _prompt(self, stays: bool) -> bool:
        self._console = self._console or Console(debug_client(), screen_here())
        self._is_prompting, self._has_news = True, False
        try:
            return prompt_in_cell(self._console, stays=stays)
        finally:
            self._is_prompting = False


attendant = _Attendant()


def attend() -> Port[Reply]:
    if interactive_shell():
        futures.set_while_waiting(attendant.while_waiting)
    return open_port(attendant.take)


async def enter() -> None:
    """Jupyter takes input only on the cell's own thread, so there the prompt runs while that waits for this."""
    done = attendant.entering = futures.pending()

    def run() -> None:
        try:
            Console(debug_client(), screen_here()).run()
        finally:
            attendant.entering = None
            futures.settle(done, lambda: None)

    if not interactive_shell():
        threading.Thread(target=run, name="monarch-debugger", daemon=True).start()
    await done
