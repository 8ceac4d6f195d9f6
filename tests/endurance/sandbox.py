"""A machine with a /tmp, a 64 MB /dev/shm and process ids of its own, on which any user can run this Python."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import wait_until

ROOT = Path(__file__).resolve().parents[2]
_SPACES = ["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def missing():
    if absent := [
        program for program in ("unshare", "nsenter", "setpriv", "prlimit", "ip") if not shutil.which(program)
    ]:
        return f"needs {', '.join(absent)} (Debian: util-linux and iproute2)"
    if os.getuid() or subprocess.run(["unshare", *_SPACES, "true"], capture_output=True).returncode:
        return "needs root, with the right to create namespaces"
    return None


@contextlib.contextmanager
def running():
    with subprocess.Popen(["unshare", *_SPACES, "bash", "-c", "read"], stdin=subprocess.PIPE) as holder:
        (first,) = wait_until(lambda: [each for each in psutil.Process(holder.pid).children() if each.name() == "bash"])
        yield Sandbox(first)


class Sandbox:
    def __init__(self, first):
        self._first = first
        # These may lie in /tmp, or below a folder that only root can enter. Such a folder is covered with an open one.
        named = [ROOT, Path(sys.prefix), Path(sys.base_prefix)]
        needed = sorted({*named, *map(Path.resolve, named)})
        closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 0o001}
        lines = ["mount -t tmpfs -o size=64m none /dev/shm", "mount -t tmpfs none /mnt"]
        paths = [shlex.quote(str(path)) for path in needed]
        lines += [f"mkdir /mnt/{at}; mount --rbind {path} /mnt/{at}" for at, path in enumerate(paths)]
        for folder in sorted({*closed, Path("/tmp")}):
            lines.append("mkdir -p {0}; mount -t tmpfs -o mode=1777 none {0}".format(shlex.quote(str(folder))))
        lines += [f"mkdir -p {path}; mount --rbind /mnt/{at} {path}" for at, path in enumerate(paths)]
        self.as_root("\n".join(lines))

    def as_root(self, script):
        subprocess.run([*self._enter(), "sh", "-ec", script], check=True)

    def as_user(self, uid, directory="/tmp", descriptors="1024:1024", **variables):
        """Goes before a command. The user has no name, and none of our variables. `descriptors` is soft:hard."""
        variables = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "PYTHONPATH": str(ROOT), **variables}
        return [
            *(*self._enter(), "prlimit", f"--nofile={descriptors}"),
            *("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"),
            *("env", "-i", f"--chdir={directory}", *(f"{name}={value}" for name, value in variables.items())),
        ]

    def processes(self):
        return [each for each in self._first.children(recursive=True) if each.is_running()]

    def path(self, inside):
        return Path(f"/proc/{self._first.pid}/root{inside}")

    def _enter(self):
        return ["nsenter", f"--target={self._first.pid}", "--mount", "--pid"]
