"""Workers that the system's ssh starts, with the user's own configuration. They are reached through it too."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from monarch.hosts import greeting
from monarch.hosts.attachment import Attachment
from monarch.hosts.greeting import Contact, HostError
from monarch.launchers.launcher import FAILED, Finder, Launcher, Needs, Reports, python_advice, worker_command
from monarch.links import key
from monarch.links.endpoint import Endpoint
from monarch.runtime import addresses

_HOST = re.compile(
    r"(?P<user>\w[\w.@\\-]*@)?(?:\[(?P<ipv6>[\w:.]+)\]|(?P<host>\w[\w.%-]*))(?::(?P<port>[0-9]{1,5}))?/?"
)
_SETTINGS = {
    "BatchMode": "yes",  # There is no terminal on which to ask.
    "ConnectTimeout": "8",
    "ControlMaster": "no",  # One that exists is still used, as after a second factor.
    "ExitOnForwardFailure": "no",
    "RemoteCommand": "none",
    "ServerAliveInterval": "15",
}


class Ssh(Launcher):
    is_divisible = True

    def __init__(self, hosts: Sequence[str], slots: int | None = None) -> None:
        self._hosts = [_parse(host) for host in hosts]
        self.size, self.slots = len(hosts), slots

    def start(self, attachment: Attachment, hosts: Sequence[int], needs: Needs) -> list[Finder]:
        return [_start_one(attachment, *self._hosts[host], needs) for host in hosts]


def _parse(host: str) -> tuple[str, list[str]]:
    """Its name, and ssh's arguments for it."""
    if not (found := _HOST.fullmatch(host)):
        raise ValueError(f"{host!r} is not a host for ssh. Write NAME, USER@NAME or USER@NAME:PORT.")
    name = found["ipv6"] or found["host"]
    return name, [*(["-p", found["port"]] if found["port"] else []), "--", (found["user"] or "") + name]


def _start_one(attachment: Attachment, name: str, destination: list[str], needs: Needs) -> Finder:
    def explain(started_on: str | None, output: str) -> str:
        if started_on is None:
            check = shlex.join(["ssh", *(word for word in destination if word != "--"), "true"])
            return f"ssh could not reach {name}:\n{output}`{check}` must work without asking anything."
        return f"The worker could not start on {name}:\n{output}{python_advice(needs.python)}"

    near = os.path.join(os.path.dirname(attachment.home), f"tunnel-{addresses.token()}")
    far = f"/tmp/monarch-tunnel-{addresses.token()}/worker"
    settings = [f"-o{setting}={value}" for setting, value in [*needs.options.items(), *_SETTINGS.items()]]
    worker = worker_command(needs.python, "--once", "--tunnel", far)
    # The shell there is to expand only a leading ~.
    line = "~/" + shlex.join([worker[0][2:], *worker[1:]]) if worker[0].startswith("~/") else shlex.join(worker)
    line += f" || echo {FAILED}; rm -rf {os.path.dirname(far)}"  # A worker that is killed leaves it.
    command = ["ssh", "-T", *settings, "-L", f"{near}:{far}", *destination, line]
    reports = Reports(1, explain)

    def take(said: str | int) -> None:
        if isinstance(said, int):  # ssh leaves its socket.
            Path(near).unlink(missing_ok=True)
        reports.take(said)

    attachment.run(command, key.as_line(key.load()), take)

    def find() -> Contact:
        public, tunnel = reports.finders[0]().endpoint, Endpoint(near, None)
        try:
            greeting.wait_until_open(name, tunnel, greeting.PATIENCE_SECONDS)
        except HostError:
            raise HostError(
                f"ssh cannot forward a socket to {name}. Have its sshd set AllowStreamLocalForwarding and "
                "AllowTcpForwarding, or start `monarch worker` there yourself and use tcp://."
            ) from None
        return Contact(name, tunnel, public)

    return find
