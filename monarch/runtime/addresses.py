"""Where sockets live, and how they are named.

    ROOT/client-PID-TOKEN       a script or kernel
    ROOT/host-TOKEN/agent       an agent
    ROOT/host-TOKEN/MESH.R.G    its procs: rank R of a mesh, in generation G
    @HOME/HOST/NAME             a process on another host, which has it at ROOT/host-HOST/NAME

ROOT is private to the user, and that is what keeps others from sending us anything to unpickle.

HOME is the token of the agent that attached the host, on the user's own machine, and HOST is new for each attachment.
So a plain path always means the user's machine, and an address means the same wherever it is sent.
"""

import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

# A socket's path is limited to about 100 bytes, of which the names above take up to 40.
_LONGEST_ROOT = 60


def runtime_root() -> Path:
    """The user's folder for sockets. It ignores TMPDIR, so that every shell finds the same meshes."""
    root = Path(os.environ.get("MONARCH_RUNTIME_DIR") or f"/tmp/monarch-{os.getuid()}").absolute()
    advice = "Set MONARCH_RUNTIME_DIR to a short path on a local disk, which only you can open."
    if len(os.fsencode(root)) > _LONGEST_ROOT:
        raise OSError(f"{root} is too long to hold sockets (at most {_LONGEST_ROOT} bytes). {advice}")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{root} must be a folder of yours with mode 0700, and no link. {advice}")
    return root


def token() -> str:
    """A unique name. It does not use `random`, which user code may have seeded."""
    return os.urandom(4).hex()


def new_client() -> str:
    return str(runtime_root() / f"client-{os.getpid()}-{token()}")


def new_agent() -> str:
    folder = runtime_root() / f"host-{token()}"
    folder.mkdir(mode=0o700)
    return str(folder / "agent")


def new_host(home: str) -> str:
    """The agent of a host that the agent `home` is going to attach."""
    return on_host(host_of(home), token(), "agent")


def on_host(home: str, host: str, name: str) -> str:
    return f"@{home}/{host}/{name}"


def new_procs(agents: Sequence[str], per_host: int) -> tuple[str, ...]:
    mesh, folders = token(), [os.path.dirname(agent) for agent in agents]
    return tuple(f"{folders[rank // per_host]}/{mesh}.{rank}.0" for rank in range(len(agents) * per_host))


def rank_of(proc: str) -> int:
    return int(proc.split(".")[-2])


def successor(proc: str, agent: str) -> str:
    """The address for a process that replaces this one, under the same agent or another."""
    place, generation = os.path.basename(proc).rsplit(".", 1)
    return f"{os.path.dirname(agent)}/{place}.{int(generation) + 1}"


def agent_of(address: str) -> str | None:
    """The agent that owns a proc. None for a client, or for an agent itself."""
    folder, name = os.path.split(address)
    return os.path.join(folder, "agent") if "." in name else None


def by_agent(procs: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for proc in procs:
        found.setdefault(f"{proc.rpartition('/')[0]}/agent", []).append(proc)
    return found


def is_remote(address: str) -> bool:
    """Whether it is on an attached host."""
    return site_of(address) != ""


def is_attached_host(address: str) -> bool:
    """Whether it is the agent of one, whose end is that of the whole host."""
    return is_remote(address) and not agent_of(address)


def site_of(address: str) -> str:
    """Processes with the same site talk directly. That of the user's own machine is empty."""
    if address[0] != "@":
        return ""
    home, host, _ = address[1:].split("/")
    return "" if home == host else f"@{home}/{host}"


def host_of(address: str) -> str:
    """The token of an agent, from its address or that of one of its procs."""
    return address.rsplit("/", 2)[1].removeprefix("host-")


def home_of(address: str, seen_from: str) -> str:
    """The agent that has attached the host of a remote address."""
    home = address[1:].partition("/")[0]
    agent = on_host(home, home, "agent")
    return agent if is_remote(seen_from) else path_of(agent)


def gateway_for(address: str, seen_from: str) -> str:
    """The process that takes messages for another site."""
    return f"{site}/gateway" if (site := site_of(seen_from)) else home_of(address, seen_from)


def reporter_of(address: str, seen_from: str) -> str | None:
    """The agent that tells watchers of the end of a proc, of an attached host, or of a client on another machine."""
    if is_remote(seen_from) and client_pid(address):
        return home_of(seen_from, seen_from)
    return agent_of(address) or (home_of(address, seen_from) if is_remote(address) else None)


def path_of(address: str) -> str:
    """The socket of a process of this site."""
    return str(runtime_root() / f"host-{address.partition('/')[2]}") if address[0] == "@" else address


def may_be_alive(address: str, seen_from: str) -> bool:
    """False for a client that has gone. Agents report on procs, but on its own machine nobody does on a client."""
    pid = client_pid(address)
    return pid is None or is_remote(seen_from) or psutil.pid_exists(pid)


def client_pid(address: str) -> int | None:
    name = os.path.basename(address)
    return int(name.split("-")[1]) if name.startswith("client-") else None
