"""What follows `--on`."""

import re
from collections import Counter
from pathlib import Path

from monarch.launchers.launcher import Direct, Launcher
from monarch.launchers.slurm import Slurm
from monarch.launchers.ssh import Ssh
from monarch.launchers.torchx import TorchX
from monarch.links.endpoint import Endpoint

_FORMS = "tcp://a:26600,tcp://b:26600, ssh://a,b, a hostfile, slurm or torchx://SCHEDULER"
_HOST_LINE = re.compile(r"(?P<host>\S+?)(?::(?P<count>[0-9]+))?(?P<settings>(?: [\w-]+=\S+)*)")


def parse(target: str) -> Launcher:
    text = target.strip()
    scheme, *rest = re.split(r"://|!", text, maxsplit=1)
    entries = text.replace(",", " ").split()
    match scheme.lower(), rest:
        case "slurm", [] | [""]:
            return Slurm()
        case "torchx", _:
            return TorchX("".join(rest).strip("/").lower())
        case "ssh", [hosts] if hosts.strip(", "):
            return Ssh([host for entry in entries if (host := re.sub(r"(?i)^ssh://", "", entry))])
        case "tcp" | "ipc" | "unix", [_]:
            return Direct(list(map(Endpoint.parse, entries)))
    if not (path := Path(text).expanduser()).is_file():
        raise ValueError(f"{target!r} is no target, and no file of that name exists. Write one of: {_FORMS}.")
    return _from_hostfile(path)


def _from_hostfile(path: Path) -> Launcher:
    """As for Open MPI and DeepSpeed (`a slots=8`), MPICH (`a:8`), or PBS, which repeats a host for each slot."""
    hosts, counted = Counter[str](), False
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if not (line := re.sub(r" ?= ?", "=", " ".join(line.partition("#")[0].split()))):
            continue
        found = _HOST_LINE.fullmatch(line)
        settings = dict(each.lower().split("=", 1) for each in found["settings"].split()) if found else {}
        slots = settings.get("slots") or (found and found["count"])
        if not found or not re.fullmatch("0*[1-9][0-9]*", slots or "1"):
            raise ValueError(f"Line {number} of {path} is not a host: {line!r}. Write NAME, or NAME slots=8.")
        if "://" in line:
            raise ValueError(f"Line {number} of {path} is an address. A hostfile has only names for ssh.")
        hosts[found["host"]] += int(slots or 1)
        counted = counted or bool(slots) or hosts[found["host"]] > 1
    if not hosts:
        raise ValueError(f"{path} names no host. Write one on each line.")
    return Ssh(list(hosts), min(hosts.values()) if counted else None)
