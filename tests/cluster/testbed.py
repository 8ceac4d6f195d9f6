"""A cluster on this machine: a login node and two others, with a real sshd and Slurm.

Each node has its own network, host name, process ids and runtime folder. None of it is visible outside.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from tests.support import Kernel, wait_until

NODES = {"n1": "10.77.0.11", "n2": "10.77.0.12"}
_HEAD = "10.77.0.1"
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_PROGRAMS = ("unshare", "nsenter", "ip", "ssh", "sshd", "munged", "slurmctld", "slurmd", "srun")
_PASSED_ON = ("MONARCH_RUNTIME_DIR", "XDG_STATE_HOME", "IPYTHONDIR")


def missing():
    if absent := [program for program in _PROGRAMS if not shutil.which(program, path=_PATH)]:
        return f"needs {', '.join(absent)} (Debian: slurm-wlm munge openssh-server iproute2)"
    if os.getuid() or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "needs root, with the right to create namespaces"
    return None


@contextlib.contextmanager
def running(folder):
    with contextlib.ExitStack() as cleanup:
        yield Cluster(folder, cleanup)


class Cluster:
    def __init__(self, folder, cleanup):
        self.folder, self._cleanup = folder, cleanup
        self.laptop = folder / "laptop"
        """The nodes have an empty folder of their own at this path."""
        self._pids, self._mends = {}, []
        for each in (self.laptop, folder / "state", folder / "spool"):
            each.mkdir(parents=True)
        self._configure()
        self._start_head()
        for name, address in NODES.items():
            self._start_node(name, address)
        wait_until(lambda: self.run("head", "sinfo -h -N -o %t", check=False).split() == ["idle"] * 2, what="Slurm")

    def prefix(self, node):
        """Goes before a command that is to run there."""
        spaces = ["--net", "--mount", "--uts", *["--pid"] * (node != "head")]
        variables = [f"PATH={_PATH}", f"SLURM_CONF={self.folder}/slurm.conf"]
        directory = self.laptop if node == "head" else self.folder
        return ["nsenter", f"--target={self._pids[node]}", *spaces, "env", f"--chdir={directory}", *variables]

    def run(self, node, script, check=True):
        result = subprocess.run([*self.prefix(node), "sh", "-ec", script], capture_output=True, text=True, timeout=90)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout

    def kernel(self):
        return Kernel(self.laptop, prefix=self.prefix("head"))

    def script(self, source):
        """Run Python on the login node."""
        return self.run("head", shlex.join([sys.executable, "-c", textwrap.dedent(source)]))

    def queue(self):
        return self.run("head", "squeue -h -o %T").split()

    def cut_off(self, node):
        """Its packets vanish, in both directions."""
        self._change("head", f"ip link set to-{node} nomaster", f"ip link set to-{node} master bridge")

    def part_nodes(self):
        """They reach only the login node."""
        for node in NODES:
            isolated = f"ip link set to-{node} type bridge_slave isolated"
            self._change("head", f"{isolated} on", f"{isolated} off")

    def mend(self):
        while self._mends:
            self.run(*self._mends.pop())

    def _change(self, node, change, undo):
        self.run(node, change)
        self._mends.append((node, undo))

    def _start(self, *command):
        with open(self.folder / "daemons.log", "ab") as log:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        self._cleanup.callback(lambda: (process.kill(), process.communicate()))
        return process

    def _start_head(self):
        folder = self.folder
        self._pids["head"] = pid = self._start("unshare", "--net", "--mount", "--uts", "cat").pid
        wait_until(lambda: psutil.Process(pid).name() == "cat")
        self.run(
            "head",
            f"""hostname head; mount -t tmpfs none /run; mkdir /run/sshd
            mount --bind {folder}/hosts /etc/hosts; mount --bind {folder}/ssh_config /etc/ssh/ssh_config
            ip link set lo up; ip link add bridge type bridge; ip addr add {_HEAD}/24 dev bridge; ip link set bridge up
            ssh-keygen -q -t ed25519 -N '' -f {folder}/id; ssh-keygen -q -t ed25519 -N '' -f {folder}/host_key
            echo "testbed $(cat {folder}/host_key.pub)" > {folder}/known_hosts; mungekey -c -k {folder}/munge_key""",
        )
        files = [
            f"--{name}={folder}/munge_{name.split('-')[0]}" for name in ("socket", "key-file", "pid-file", "seed-file")
        ]
        # In a namespace of process ids, so that whatever they start ends with them.
        contained = [*self.prefix("head"), "unshare", "--pid", "--fork", "--kill-child"]
        self._start(*contained, "munged", "--foreground", "--force", *files)
        wait_until((folder / "munge_socket").exists, what="munged")
        self._start(*contained, "slurmctld", "-D", "-c")

    def _start_node(self, name, address):
        spaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        holder = psutil.Process(self._start(*self.prefix("head"), "unshare", *spaces, "bash", "-c", "read").pid)
        (first,) = wait_until(lambda: [each for each in holder.children() if each.name() == "bash"])
        self._pids[name] = first.pid
        self.run(
            "head",
            f"""ip link add to-{name} type veth peer name eth0 netns {first.pid}
            ip link set to-{name} master bridge up""",
        )
        self.run(
            name,
            f"""hostname {name}; ip link set lo up; ip addr add {address}/24 dev eth0; ip link set eth0 up
            mount -t tmpfs none {self.laptop}; mount -t tmpfs -o mode=700 none "$MONARCH_RUNTIME_DIR"
            $(command -v sshd) -f {self.folder}/sshd_config -E {self.folder}/daemons.log
            slurmd -D -N {name} >> {self.folder}/daemons.log 2>&1 &""",
        )

    def _configure(self):
        folder = self.folder
        variables = shlex.join([f"HOME={folder}", *(f"{name}={os.environ[name]}" for name in _PASSED_ON)])
        slurm_settings = f"""
            ClusterName=testbed SlurmctldHost=head({_HEAD}) SlurmUser=root AuthType=auth/munge
            AuthInfo=socket={folder}/munge_socket StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool/%n
            SlurmctldPidFile={folder}/slurmctld.pid SlurmdPidFile={folder}/%n.pid ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none MpiDefault=none MailProg=/bin/true SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU ReturnToService=2 SlurmdParameters=config_overrides
            SchedulerParameters=bf_interval=1,batch_sched_delay=0"""
        files = {
            "hosts": ["127.0.0.1 localhost", f"{_HEAD} head", *(f"{ip} {name}" for name, ip in NODES.items())],
            "sshd_config": [
                *("Port 2222", f"HostKey {folder}/host_key", f"AuthorizedKeysFile {folder}/id.pub", "PidFile none"),
                *("StrictModes no", "UsePAM no", "PasswordAuthentication no", "PermitUserRC no", f"SetEnv {variables}"),
            ],
            "ssh_config": [
                *("Host second", "HostName n2", "Host *", "Port 2222", f"IdentityFile {folder}/id"),
                *("IdentitiesOnly yes", "IdentityAgent none", f"UserKnownHostsFile {folder}/known_hosts"),
                *("HostKeyAlias testbed", "StrictHostKeyChecking yes"),
            ],
            "slurm.conf": [
                *slurm_settings.split(),
                "NodeName=n[1-2] NodeAddr=10.77.0.[11-12] CPUs=2",
                "PartitionName=main Nodes=ALL Default=YES State=UP",
            ],
        }
        for name, lines in files.items():
            Path(folder, name).write_text("\n".join(lines) + "\n")
