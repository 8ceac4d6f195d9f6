"""`monarch debug`: finding the script or notebook that the user means, and opening the prompt on it."""

import contextlib
from typing import NamedTuple

from monarch.debugger.client import controller_at
from monarch.debugger.console import Console
from monarch.debugger.controller import DebugController
from monarch.debugger.program import screen_here
from monarch.hosts.client import running_programs
from monarch.runtime.errors import SupervisionError
from monarch.runtime.liveness import ProcessId
from monarch.runtime.node import local_node
from monarch_kernel import registry
from monarch_kernel.errors import MonarchError

_ANSWER_SECONDS = 2.0


class _Candidate(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    address: str
    process: ProcessId
    version: str

    def controller(self) -> DebugController:
        registry.require_same_version(self.name, self.version)
        local_node().watch_process(self.address, self.process)
        return controller_at(self.address)


def run(name: str | None) -> None:
    chosen = _choose(name)
    console = Console(chosen.controller(), screen_here())
    print(f"Debugging {chosen.name}.")
    try:
        if console.run() and console.sessions:
            print(f"The ranks stay paused. To come back: monarch debug {chosen.name}")
    except SupervisionError:
        print(f"{chosen.name} has ended.")


def _choose(name: str | None) -> _Candidate:
    everyone = [
        _Candidate(record.name, (), record.address, record.coordinator, record.version)
        for record in registry.live()
        if record.address and record.coordinator
    ]
    for program in running_programs():
        stem, _, pid = program.name.rpartition("-")
        everyone.append(_Candidate(program.name, (stem, f"{stem}.py", pid), *program[1:]))
    matches = everyone
    if name is not None:
        matches = [each for each in everyone if name.casefold() in map(str.casefold, (each.name, *each.aliases))]
    if len(matches) == 1:
        return matches[0]
    stopped = {each: _count_stopped(each) for each in matches or everyone}
    if name is None and len(paused := [each for each, count in stopped.items() if count]) == 1:
        return paused[0]
    if not everyone:
        raise MonarchError("None of your scripts or notebooks on this machine has a mesh running.")
    lines = [f"  monarch debug {each.name}" + f"    ({count} stopped)" * bool(count) for each, count in stopped.items()]
    raise MonarchError("\n".join(["Choose one:" if matches else f"Nothing is named {name!r}. Choose one:", *lines]))


def _count_stopped(candidate: _Candidate) -> int:
    with contextlib.suppress(TimeoutError, SupervisionError, MonarchError):
        return len(candidate.controller().list.call_one().get(_ANSWER_SECONDS))
    return 0
