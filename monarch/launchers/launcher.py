"""What all launchers have in common."""

import abc
import functools
import json
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from monarch.hosts import launched
from monarch.hosts.attachment import Attachment
from monarch.hosts.greeting import Contact, HostError, HostInfo
from monarch.links.endpoint import Endpoint
from monarch.runtime import future as futures
from monarch.runtime.future import Future

FAILED = "monarch-failed"
"""Begins a line, with a host's name, which says that its worker could not start."""

STATE = "monarch-state"
"""Begins a line for the user to read while waiting."""

Finder = Callable[[], Contact]

_STATE_SECONDS = 1.0
_CANCEL_SECONDS = 15.0
_LAST_LINES = 8


class Needs(NamedTuple):
    per_host: int | None = None
    """How many procs each host is to run, if that is known."""
    wants_gpus: bool = False
    python: str = sys.executable
    options: Mapping[str, str] = {}


class Launched(NamedTuple):
    attachment: Attachment
    infos: list[HostInfo]


class Launcher(abc.ABC):
    size: int | None = None
    """How many hosts there are. None if any number can be asked for."""
    slots: int | None = None
    """How many procs each is meant to run."""
    is_divisible = False
    """Whether one host can be launched again while the others stay."""

    @abc.abstractmethod
    def start(self, attachment: Attachment, hosts: Sequence[int], needs: Needs) -> list[Finder]:
        """Begin to start the workers of these hosts. Each finder waits for one, and raises `HostError` if it fails."""

    def state(self) -> str:
        """What the workers are waiting for, if that is worth saying."""
        return ""

    def launch(self, hosts: Sequence[int], needs: Needs, tell: Callable[[str], object] = print) -> Launched:
        """Wait until the hosts are attached. After an error or an interrupt, nothing is left running or queued."""
        attachment = Attachment(len(hosts))
        try:
            infos, said = futures.all_of(attachment.connect(self.start(attachment, hosts, needs))), ""
            while not futures.is_done_within(infos, _STATE_SECONDS):
                if (state := self.state()) and state != said:
                    tell(said := state)
            return Launched(attachment, infos.get())
        except BaseException:
            futures.is_done_within(attachment.let_go("its hosts could not all be started"), _CANCEL_SECONDS)
            raise


class Direct(Launcher):
    """Workers that are running already."""

    is_divisible = True

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._endpoints, self.size = endpoints, len(endpoints)

    def start(self, attachment: Attachment, hosts: Sequence[int], needs: Needs) -> list[Finder]:
        if needs.options or needs.python != sys.executable:
            raise ValueError("These workers are running already, so they take no options. Give only their addresses.")
        return [functools.partial(Contact.at, self._endpoints[host]) for host in hosts]


class Reports:
    """The output of a command that starts workers. With several, each line begins with its worker's number."""

    def __init__(self, count: int, explain: Callable[[str | None, str], str]) -> None:
        """`explain` makes an error's text from the host's name, if it is known, and the last output."""
        self.state = ""
        self._explain = explain
        self._contacts: list[Future[Contact]] = [futures.pending() for _ in range(count)]
        self._said: deque[tuple[int | None, str]] = deque(maxlen=_LAST_LINES * (count + 1))

    @property
    def finders(self) -> list[Finder]:
        return [contact.get for contact in self._contacts]

    def take(self, said: str | int) -> None:
        if isinstance(said, int):
            for each in range(len(self._contacts)):
                self._fail(each, None)
            return
        label = re.match(r"\s*([0-9]+): ", said)
        is_labelled = label and int(label[1]) < len(self._contacts)
        at, text = (int(label[1]), said[label.end() :]) if label and is_labelled else (None, said)
        # A login script may have left its last line unfinished.
        if ready := re.search(rf"{launched.READY} (\[.*\])$", text):
            name, address = json.loads(ready[1])
            futures.settle(self._contacts[at or 0], lambda: Contact(name, Endpoint.parse(address)))
        elif text.startswith(FAILED):
            self._fail(at or 0, text.removeprefix(FAILED).strip())
        elif text.startswith(STATE):
            self.state = text.removeprefix(STATE).strip()
        else:
            self._said.append((at, text))

    def _fail(self, at: int, name: str | None) -> None:
        lines = [f"  {text}\n" for author, text in self._said if author in (None, at)][-_LAST_LINES:]
        futures.fail(self._contacts[at], HostError(self._explain(name, "".join(lines))))


def worker_command(python: str, *options: str) -> list[str]:
    # -P keeps the user's own files in the working directory from standing in for modules.
    return [python, "-P", "-m", launched.__name__, *options]


def python_advice(python: str) -> str:
    return f"Each host needs monarch-notebook installed for {python}; --python names another Python."
