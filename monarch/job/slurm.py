"""A batch job whose nodes run workers."""

import os
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from monarch.hosts import greeting
from monarch.hosts.greeting import HostError
from monarch.job.base import JobState, JobTrait, checked_meshes, deal_out
from monarch.launchers import slurm
from monarch.launchers.launcher import worker_command
from monarch.links import key
from monarch.links.endpoint import Endpoint
from monarch.runtime import addresses

_POLL_SECONDS = 1.0
_WORKER_SECONDS = 120
_LAST_WORDS = 2000


class SlurmJob(JobTrait):
    """The nodes find your key in the shared home folder. `slurm_args` are more arguments for sbatch."""

    def __init__(
        self,
        meshes: Mapping[str, int] | None = None,
        python_exe: str = "python",
        slurm_args: Sequence[str] = (),
        monarch_port: int = 22222,
        job_name: str = "monarch_job",
        ntasks_per_node: int = 1,
        time_limit: str | None = None,
        partition: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        exclusive: bool = True,
        gpus_per_node: int | None = None,
        cpus_per_task: int | None = None,
        mem: str | None = None,
        job_start_timeout: float | None = None,
        account: str | None = None,
        qos: str | None = None,
        out_of_cluster: bool = False,
        attach_to: str | None = None,
        bind_to: str | None = None,
    ) -> None:
        if out_of_cluster or attach_to or bind_to:
            raise NotImplementedError(
                "out_of_cluster, attach_to and bind_to are not supported. Run the program on a login node."
            )
        if isinstance(slurm_args, str):
            raise TypeError(f"slurm_args must be a list of arguments, not the string {slurm_args!r}.")
        options = {
            "job-name": job_name,
            "ntasks-per-node": ntasks_per_node,
            "time": time_limit,
            "partition": partition,
            "exclusive": "" if exclusive else None,
            "gpus-per-node": gpus_per_node,
            "cpus-per-task": cpus_per_task,
            "mem": mem,
            "account": account,
            "qos": qos,
        }
        self._meshes, self._python, self._port = checked_meshes(meshes or {}), python_exe, monarch_port
        # Each is what would follow #SBATCH, so it may be an option and its value.
        self._arguments = [*slurm.flags(options), *(word for each in slurm_args for word in shlex.split(each))]
        self._log_dir, self._timeout = os.path.abspath(log_dir or "."), job_start_timeout
        self._job_id = self._token = ""

    def add_mesh(self, name: str, num_nodes: int) -> None:
        if self.active:
            raise RuntimeError("This job has been submitted. Add meshes before apply() or state().")
        self._meshes |= checked_meshes({name: num_nodes})

    def can_run(self, spec: JobTrait) -> bool:
        return isinstance(spec, SlurmJob) and spec._request() == self._request() and self._is_reserved()

    def _take_over(self, path: Path) -> bool:
        """How long to wait is this run's choice, not that of the one that submitted the job."""
        timeout = self._timeout
        is_taken = super()._take_over(path)
        self._timeout = timeout
        return is_taken

    def _request(self) -> tuple[object, ...]:
        return self._meshes, self._python, self._port, self._arguments

    def _is_reserved(self) -> bool:
        return self._queued() is not None

    def _queued(self) -> slurm.QueuedJob | None:
        """Slurm uses its numbers again, and a file may be opened on another cluster, so the token must fit too."""
        jobs = slurm.queued(f"--jobs={self._job_id}") if self._job_id else []
        return next((job for job in jobs if not job.has_ended and self._token in job.details()), None)

    @property
    def _log(self) -> Path:
        return Path(self._log_dir, f"slurm-{self._job_id or '%j'}-{self._token}.out")

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("A SlurmJob cannot run a client_script. Run the script, and have it call state().")
        if not self._meshes:
            raise ValueError('The job has no meshes. Give some, as in SlurmJob({"trainers": 2}).')
        key.load()
        os.makedirs(self._log_dir, exist_ok=True)
        nodes, self._job_id, self._token = sum(self._meshes.values()), "", addresses.token()
        worker = worker_command(self._python, "--addr", f"tcp://0.0.0.0:{self._port}")
        script = f"#!/bin/sh\nexec {shlex.join([*slurm.srun(nodes), '--whole', *worker])}\n"
        own = {"parsable": "", "nodes": nodes, "no-kill": "", "output": self._log}
        self._job_id = slurm.run("sbatch", *self._arguments, *slurm.flags(own), stdin=script).split(";")[0].strip()

    def _state(self) -> JobState:
        began, said = time.monotonic(), ""
        while (job := self._require_queued()).is_waiting:
            waited = time.monotonic() - began
            if self._timeout is not None and waited > self._timeout:
                raise RuntimeError(f"{job} after {self._timeout} s. state() waits again, and kill() cancels it.")
            if waited > _POLL_SECONDS and str(job) != said:
                print(f"{(said := str(job))}.", file=sys.stderr)
            time.sleep(min(_POLL_SECONDS, 0.1 + waited / 4))
        workers = [Endpoint(node, self._port) for node in job.hostnames()]
        for worker in workers:
            self._wait_for(worker)
        return deal_out(self._meshes, list(map(str, workers)))

    def _wait_for(self, worker: Endpoint) -> None:
        deadline = time.monotonic() + _WORKER_SECONDS
        while True:
            try:
                greeting.wait_until_open(worker.host, worker, _POLL_SECONDS)
                return
            except HostError as error:
                self._require_queued()
                if time.monotonic() > deadline:
                    raise HostError(f"{error}\nSlurm job {self._job_id} is still running; see {self._log}.") from None
                time.sleep(_POLL_SECONDS / 4)

    def _require_queued(self) -> slurm.QueuedJob:
        if job := self._queued():
            return job
        said = self._log.read_text(errors="replace")[-_LAST_WORDS:] if self._log.exists() else ""
        raise HostError(f"Slurm job {self._job_id} has ended. Call kill(), then state() for a new one.\n{said}".strip())

    def _kill(self) -> None:
        if self._is_reserved():
            slurm.run("scancel", self._job_id)
