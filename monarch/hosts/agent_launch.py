"""Launching this process's host agent: when it is needed, or early, so that its fork server is warm by then."""

import contextlib
import os
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from monarch.hosts import interpreter
from monarch.runtime import addresses
from monarch.runtime.liveness import ProcessId
from monarch.runtime.messages import Environment
from monarch.runtime.room import allow_many_descriptors

_INHERITED_STATUS = ("Umask:", "Uid:", "Gid:", "Groups:", "Cpus_allowed:")


class AgentProcess(NamedTuple):
    address: str
    process: ProcessId


_early: dict[int, AgentProcess] = {}
"""By the pid of the client, so that a forked child does not take it."""


def launch_early(variables: Mapping[str, str], expected: Environment, seconds: float) -> None:
    """On Linux. Its server, for the `expected` procs, ends if it has forked none within the time.

    `variables` are those that this process will have when it needs the agent. A wrong guess costs only the gain.
    """
    allow_many_descriptors()
    # Other users can read a command line, so it gets none of the variables that the agent inherits.
    added = tuple(sorted(set(expected.variables) - set(variables.items())))
    _early[os.getpid()] = _launch("", expected._replace(variables=added), seconds, variables=variables)


def launch(client: str) -> AgentProcess:
    """The agent must then be sent `Claim`."""
    if early := _early.pop(os.getpid(), None):
        with contextlib.suppress(psutil.Error, OSError):
            if not early.process.is_alive():
                clear_up_after(early.address)
            elif _has_inherited_all(psutil.Process(early.process.pid)):
                return early
            else:
                os.kill(early.process.pid, signal.SIGTERM)
    return _launch(client)


def clear_up_after(agent: str) -> None:
    """It may have been killed with no fork server to do that. A traceback is left to read."""
    with contextlib.suppress(OSError):
        if not os.path.getsize(f"{agent}-log"):
            shutil.rmtree(os.path.dirname(agent))


def _launch(client: str, *warm: object, variables: Mapping[str, str] | None = None) -> AgentProcess:
    address = addresses.new_agent()
    arguments = (address, client, ProcessId.of(os.getpid()), *warm)
    try:
        process = interpreter.start_detached(
            "monarch.hosts.agent", *arguments, log=f"{address}-log", directory="/", variables=variables
        )
    except OSError:
        clear_up_after(address)
        raise
    return AgentProcess(address, process)


def _has_inherited_all(agent: psutil.Process) -> bool:
    """Whether it is as one launched now would be. Its procs inherit from it in turn."""
    return agent.environ() == dict(os.environ) and _settings_of(agent) == _settings_of(psutil.Process())


def _settings_of(process: psutil.Process) -> object:
    status, limits = (Path(f"/proc/{process.pid}", name).read_text() for name in ("status", "limits"))
    return [line for line in status.splitlines() if line.startswith(_INHERITED_STATUS)], limits, process.nice()
