"""The command loop. Its input and output are a terminal's or a notebook cell's."""

import contextlib
import queue
import time
from collections.abc import Callable, Sequence

from monarch.debugger import commands, describe
from monarch.debugger.commands import Attach, Cast, Continue, Focus, Help, Ranks
from monarch.debugger.controller import DebugController
from monarch.debugger.protocol import Complete, Order, Reply, Session
from monarch.runtime.port import Port, open_port
from monarch.runtime.selector import SelectorError, label_of, name_ranks
from monarch.runtime.serialize import Payload

PROMPT = "monarch_dbg> "
MID_STATEMENT = "..."
BANNER = "MONARCH DEBUGGER: n, s and p go to every stopped rank, c continues, h helps."

# A step that takes longer may be waiting for a rank that is paused.
_PATIENCE = 1.0
_ATTACHED_PATIENCE = 3.0
_COMPLETION_SECONDS = 0.5
_ARRIVAL_SECONDS = 0.15


class Screen:
    """Plain input and print, which Jupyter passes to any front end."""

    def read(self, prompt: str, console: Console) -> str | None:
        """The next line. None asks to be called again."""
        return input(prompt)

    def write(self, text: str) -> None:
        print(text, flush=True)


class Console:
    def __init__(self, controller: DebugController, screen: Screen) -> None:
        self._controller, self._screen = controller, screen
        self.sessions: Sequence[Session] = ()
        self.attached: Session | None = None
        self.focus: Ranks | None = None
        self.on_news: Callable[[], object] = lambda: None
        """Called on another thread when there is something for `catch_up` to show."""
        self._news: queue.SimpleQueue[Payload] = queue.SimpleQueue()
        self._is_greeted = self._stays = False

    def run(self, stays: bool = True, before_prompt: Callable[[], None] = lambda: None) -> bool:
        """Returns whether the user has quit. Unless it `stays`, it also returns when no rank is stopped."""
        self._stays, self.sessions = stays, ()
        port: Port[Reply] = open_port(self._take_news)
        self._controller.listen.broadcast(port)
        try:
            self._wait_for_arrivals()
            if self.is_over():
                return False
            before_prompt()
            self._say(
                describe.listing(self.sessions) if self._is_greeted else f"{BANNER}\n{describe.listing(self.sessions)}"
            )
            self._is_greeted, self.attached = True, None
            while not self.is_over():
                try:
                    line = self._screen.read(self.prompt(), self)
                except EOFError:
                    return True
                self.catch_up()
                if line is not None and (has_quit := self._handle(line, before_prompt)) is not None:
                    return has_quit
                self.catch_up()
            return False
        finally:
            self._controller.listen.broadcast(port, False)
            port.close()

    def wait_for_first(self) -> None:
        """Ranks that were asked to pause report a moment after they have agreed. One in native code may never."""
        with contextlib.suppress(TimeoutError):
            self._controller.wait_pending_session.call_one().get(_PATIENCE)

    def skip(self, before_saying: Callable[[], None]) -> None:
        """With nobody to ask: say where the ranks would have stopped, and let them go on."""
        self.sessions = ()
        self._wait_for_arrivals()
        if stopped := self._stopped():
            before_saying()
            self._say(f"There is no input to debug with, so these ranks go on:\n{describe.listing(stopped)}")
            self._controller.order.call_one(Order.SKIP, [session.key for session in stopped]).get()

    def catch_up(self) -> None:
        """Show what has happened since the last command."""
        news = self._unread()
        self.sessions = self._controller.sessions.call_one().get()
        self._show(news)

    def complete(self, text: str) -> list[str]:
        """Names and attributes, from the first rank that a command would go to."""
        answers: queue.SimpleQueue[Payload] = queue.SimpleQueue()
        port: Port[list[str]] = open_port(answers.put)
        try:
            for session in [each for each in self._targets() if each.is_stopped][:1]:
                session.inbox.send(Complete(text, port))
                return list(answers.get(timeout=_COMPLETION_SECONDS).load())
        except queue.Empty:
            pass
        finally:
            port.close()
        return []

    def is_over(self) -> bool:
        return not self._stays and not self._stopped()

    def describe_focus(self) -> str:
        if self.focus is None:
            return "all stopped ranks"
        ranks = {session.rank for session in self._select(self.focus)}
        return name_ranks(ranks) if ranks else "ranks that have not stopped"

    def _take_news(self, payload: Payload) -> None:
        self._news.put(payload)
        self.on_news()

    def _unread(self) -> list[Reply]:
        return [self._news.get().load() for _ in range(self._news.qsize())]

    def _wait_for_arrivals(self) -> None:
        """Ranks reach a breakpoint within moments of each other, and are best shown together."""
        began = changed_at = time.monotonic()
        while time.monotonic() < min(changed_at + _ARRIVAL_SECONDS, began + 10 * _ARRIVAL_SECONDS):
            known, self.sessions = self.sessions, self._controller.sessions.call_one().get()
            if not self.sessions or self._have_all_stopped():
                break
            if known != self.sessions:
                changed_at = time.monotonic()
            time.sleep(_ARRIVAL_SECONDS / 10)
        self._unread()
        self.sessions = self._controller.sessions.call_one().get()

    def _have_all_stopped(self) -> bool:
        """Every rank of the actors that have a session."""
        sizes = {session.actor_id: session.mesh_size for session in self.sessions}
        return len({(session.actor_id, session.rank) for session in self._stopped()}) == sum(sizes.values())

    def _handle(self, line: str, before_reply: Callable[[], None]) -> bool | None:
        """Returns None to go on, or else whether the user has quit."""
        if self.inner_prompt():
            self._tell(self._targets(), line, before_reply)
        elif commands.is_quit(line):
            return True
        elif self.attached and line.strip().lower() == "detach":
            self.attached = None
        elif self.attached:
            self._tell(self._targets(), line, before_reply)
        elif line.strip().lower() == "detach":
            self._say("No rank is attached.")
        elif not commands.is_command(line):
            if line.strip():
                self._tell(self._targets(), line, before_reply)
        else:
            try:
                return self._obey(commands.parse(line), before_reply)
            except SelectorError as error:
                self._say(commands.describe_error(error))
        return None

    def _obey(self, command: commands.DebugCommand, before_reply: Callable[[], None]) -> bool | None:
        match command:
            case Continue():
                self._controller.order.call_one(Order.CONTINUE).get()
                return False
            case Help():
                self._say(commands.HELP)
            case Focus(ranks):
                self.focus = self.focus if ranks is None else None if ranks == commands.EVERY_RANK else ranks
                self._say(f"Commands go to {self.describe_focus()}.")
            case Cast(ranks, line, actor) if self._is_clear(actor):
                self._tell(self._select(ranks, actor), line, before_reply)
            case Attach(rank, actor) if self._is_clear(actor):
                if session := next(iter(self._select(rank, actor)), None):
                    self.attached = session
                    self._say(
                        f"Attached to rank {rank}. `detach` leaves it paused.\n{describe.outcome(Reply(session))}"
                    )
                else:
                    self._say(self._describe_absence(f"Rank {rank} has not stopped."))
            case commands.ListCommand():
                self._say(describe.listing(self.sessions))
        return None

    def _tell(self, sessions: Sequence[Session], line: str, before_reply: Callable[[], None]) -> None:
        if not sessions:
            self._say(self._describe_absence("No such rank has stopped."))
            return
        patience = _ATTACHED_PATIENCE if self.attached else _PATIENCE
        replies = self._controller.tell.call_one([session.key for session in sessions], line, patience).get()
        before_reply()
        self._show([*replies, *self._unread()])  # A step often frees ranks that were waiting for these.

    def _show(self, replies: Sequence[Reply]) -> None:
        own = [reply for reply in replies if self.attached and reply.session.key == self.attached.key]
        for reply in own:
            self._say(describe.outcome(reply))
            if reply.ending:
                self.attached = None
        several_actors = len({session.actor_name for session in self.sessions}) > 1
        self._say(describe.replies([reply for reply in replies if reply not in own], several_actors))

    def _is_clear(self, actor: str | None) -> bool:
        names = sorted({session.actor_name for session in self.sessions})
        if actor is None and len(names) > 1:
            self._say(f"Several actors have stopped. Name one before the ranks: {', '.join(names)}.")
        elif actor is not None and actor not in names:
            self._say(f"No actor named {actor} has stopped." + f" These have: {', '.join(names)}." * bool(names))
        else:
            return True
        return False

    def _select(self, ranks: Ranks, actor: str | None = None) -> list[Session]:
        sessions = [session for session in self.sessions if actor in (None, session.actor_name)]
        return [session for session in sessions if commands.selects(ranks, session.rank, session.coords)]

    def _targets(self) -> Sequence[Session]:
        if self.attached:
            return [session for session in self.sessions if session.key == self.attached.key]
        return self._stopped() if self.focus is None else self._select(self.focus)

    def _stopped(self) -> list[Session]:
        return [session for session in self.sessions if session.is_stopped]

    def _describe_absence(self, headline: str) -> str:
        ranks = {session.rank for session in self._stopped()}
        return f"{headline} These have: {label_of(ranks)}." if ranks else "No rank has stopped."

    def prompt(self) -> str:
        if self.attached:
            return f"[{self.attached.rank}] {next((each.prompt for each in self._targets()), None) or '(running) '}"
        return (self.inner_prompt() or PROMPT).ljust(len(PROMPT))

    def inner_prompt(self) -> str | None:
        """pdb's, while it reads a statement of several lines or a list of `commands`. Every line is then pdb's."""
        prompts = {(session.prompt or "").strip() for session in self._targets()}
        return prompts.pop() if prompts in ({MID_STATEMENT}, {"(com)"}) else None

    def _say(self, text: str) -> None:
        if text:
            self._screen.write(text)
