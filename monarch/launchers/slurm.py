"""Slurm, through its commands. Their JSON differs between versions, and ignores filters in some."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from monarch.hosts.attachment import Attachment
from monarch.hosts.greeting import HostError
from monarch.launchers.launcher import FAILED, Finder, Launcher, Needs, Reports, python_advice, worker_command
from monarch.runtime import addresses

QUEUE_OPTIONS = ("partition", "time", "account", "qos", "gpus-per-node")
"""They ask for an allocation, so inside one they are left out."""

_OWN_OPTIONS = ("nodes", "ntasks", "ntasks-per-node", "input", "output", "pty")
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
_ENDED |= {"PREEMPTED", "REVOKED", "STAGE_OUT", "TIMEOUT"}


class SlurmError(HostError):
    pass


class QueuedJob(NamedTuple):
    job_id: str
    state: str
    nodes: str
    reason: str
    name: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def is_waiting(self) -> bool:
        """Also in a state that a later Slurm adds, as the job may yet run."""
        return not (self.is_running or self.has_ended)

    @property
    def is_running(self) -> bool:
        return self.state == "RUNNING"

    def hostnames(self) -> list[str]:
        return run("scontrol", "show", "hostnames", self.nodes).split() if self.nodes else []

    def details(self) -> str:
        """Empty if Slurm has just forgotten the job."""
        return _ask("scontrol", "show", "job", self.job_id)

    def __str__(self) -> str:
        return f"Slurm job {self.job_id} is {self.state.lower()}" + f" ({self.reason})" * (self.reason != "None")


class Slurm(Launcher):
    """One srun, which makes a step of the allocation that this process is in, or else queues a job of its own.

    The key reaches the nodes through the shared home folder: srun's standard input is not encrypted.
    """

    def __init__(self) -> None:
        self._is_inside = "SLURM_JOB_ID" in os.environ
        self._name = ""
        if self._is_inside:
            self.size = sum(len(job.hostnames()) for job in queued(f"--jobs={os.environ['SLURM_JOB_ID']}")) or None

    def start(self, attachment: Attachment, hosts: Sequence[int], needs: Needs) -> list[Finder]:
        def explain(node: str | None, output: str) -> str:
            if node is None:
                return f"Slurm did not start the workers:\n{output}`sinfo` shows what there is to ask for."
            return f"The worker could not start on {node}:\n{output}{python_advice(needs.python)}"

        if taken := [name for name in needs.options if name in _OWN_OPTIONS]:
            raise ValueError(
                f"Leave out the option {taken[0]}: srun must run one worker on each host, and pass on its output. "
                "Give sizes as in `hosts=2 gpus=8`. The ranks' output is in `%monarch logs`."
            )
        options = {"job-name": f"monarch-{addresses.token()}", **self._resources(needs)}
        self._name = options["job-name"]
        # srun would wait for the other nodes' workers to end before it told of one that had failed.
        report_failure = ["sh", "-c", f'"$@" || echo {FAILED} "$(uname -n)"', "sh"]
        worker = worker_command(os.path.expanduser(needs.python), "--once")
        reports = Reports(len(hosts), explain)
        command = [*srun(len(hosts)), "--label", *flags(options), *report_failure, *worker]
        attachment.run(command, b"", reports.take)
        return reports.finders

    def state(self) -> str:
        try:
            jobs = [] if self._is_inside else queued(f"--name={self._name}", "--me")
        except SlurmError as error:  # The controller is busy. That is no reason to give up the place in the queue.
            return str(error)
        return next((f"{job}. Stop cancels it." for job in jobs if job.is_waiting), "")

    def _resources(self, needs: Needs) -> dict[str, str]:
        if self._is_inside:
            own = {name: value for name, value in needs.options.items() if name not in QUEUE_OPTIONS}
            return {"overlap": "", "whole": "", **own}
        defaults = {"cpus-per-task": str(needs.per_host or 1)}
        asks_for_gpus = any(name.startswith(("gpus", "gres")) for name in needs.options)
        if needs.wants_gpus and not asks_for_gpus and _has_gpus(needs.options.get("partition")):
            defaults["gpus-per-node"] = str(needs.per_host or 1)
        return defaults | dict(needs.options)


def srun(nodes: int) -> list[str]:
    """One task on each node, with all of its CPUs. The others go on if one fails."""
    tasks = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none"]
    return ["srun", *tasks, "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--input=none"]


def flags(options: Mapping[str, object]) -> list[str]:
    return [f"--{name}" + f"={value}" * (value != "") for name, value in options.items() if value is not None]


def queued(*filters: str) -> list[QueuedJob]:
    """Ended jobs too, for as long as Slurm remembers them. The parts of a heterogeneous job come one by one."""
    rows = _ask("squeue", "--noheader", "--states=all", "--sort=i", "--format=%i|%T|%N|%r|%j", *filters)
    return [QueuedJob(*row.split("|", 4)) for row in rows.splitlines()]


def run(*command: str, stdin: str = "") -> str:
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise SlurmError(f"There is no {command[0]} here. Run this on a login node of the cluster.") from None
    if result.returncode:
        raise SlurmError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def _ask(*command: str) -> str:
    """Empty for a job that Slurm does not know. Other errors, as of a busy controller, say nothing about the job."""
    try:
        return run(*command)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return ""
        raise


def _has_gpus(partition: str | None) -> bool:
    rows = [row.split("|") for row in run("sinfo", "--noheader", "--format=%P|%G").splitlines()]
    chosen = (partition or "").split(",")
    return any("gpu" in gres for name, gres in rows if (name.rstrip("*") in chosen if partition else "*" in name))
