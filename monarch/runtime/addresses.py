"""Where sockets live, and how they are named.

    ROOT/client-PID-TOKEN       a script or kernel
    ROOT/host-TOKEN/agent       an agent
    ROOT/host-TOKEN/MESH.R.G    its procs: rank R of a mesh, in generation G

ROOT is private to the user, and that is what keeps others from sending us anything to unpickle.
"""

import os
import secrets
import stat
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
    return secrets.token_hex(4)


def new_client() -> str:
    return str(runtime_root() / f"client-{os.getpid()}-{token()}")


def new_agent() -> str:
    folder = runtime_root() / f"host-{token()}"
    folder.mkdir(mode=0o700)
    return str(folder / "agent")


def new_procs(agent: str, count: int) -> tuple[str, ...]:
    mesh = os.path.join(os.path.dirname(agent), token())
    return tuple(f"{mesh}.{rank}.0" for rank in range(count))


def rank_of(proc: str) -> int:
    return int(proc.split(".")[-2])


def successor(proc: str) -> str:
    """The address for a process that replaces this one."""
    place, generation = proc.rsplit(".", 1)
    return f"{place}.{int(generation) + 1}"


def agent_of(address: str) -> str | None:
    """The agent that owns a proc. None for a client, or for an agent itself."""
    folder, name = os.path.split(address)
    return os.path.join(folder, "agent") if "." in name else None


def may_be_alive(address: str) -> bool:
    """False for a client that has gone. Agents report on procs, but nobody reports on a client."""
    pid = client_pid(address)
    return pid is None or psutil.pid_exists(pid)


def client_pid(address: str) -> int | None:
    name = os.path.basename(address)
    return int(name.split("-")[1]) if name.startswith("client-") else None
