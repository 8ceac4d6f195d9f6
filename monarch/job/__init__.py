"""Jobs: reservations of hosts that outlive the program, so that its next run finds them again.

hosts = SlurmJob({"trainers": 2}, gpus_per_node=8).state().trainers
procs = hosts.spawn_procs({"gpus": 8})
"""

from monarch.job.base import JobState, JobTrait, job_load, job_loads
from monarch.job.local import LocalJob, ProcessJob
from monarch.job.slurm import SlurmJob

__all__ = ["JobState", "JobTrait", "LocalJob", "ProcessJob", "SlurmJob", "job_load", "job_loads"]
