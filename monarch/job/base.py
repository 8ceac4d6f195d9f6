"""What all jobs have in common, and their files.

A file is the line below and a pickle of the job. Every later version must still read it, so the modules, names and
attributes of the job classes stay as they are.
"""

import abc
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import cloudpickle

from monarch.hosts.host_mesh import HostMesh, attach_to_workers
from monarch.runtime import addresses

_HEADER = b"monarch-job-1\n"

_attached: dict[int, tuple[JobTrait, list[HostMesh]]] = {}
"""By the identity of a job, which is held too. They are not attributes, as those are stored."""


class JobState:
    """Has a `HostMesh` as an attribute for each of the job's meshes."""

    def __init__(self, hosts: Mapping[str, HostMesh]) -> None:
        self._hosts = dict(hosts)

    def __getattr__(self, name: str) -> HostMesh:
        hosts: dict[str, HostMesh] = vars(self).get("_hosts", {})
        if name not in hosts:
            raise AttributeError(f"The job has no mesh {name!r}. It has: {', '.join(hosts)}.")
        return hosts[name]

    def __repr__(self) -> str:
        return f"JobState({self._hosts})"


class JobTrait(abc.ABC):
    """A specification and, once applied, a reservation that lasts until `kill`."""

    _is_applied = False

    @abc.abstractmethod
    def _create(self, client_script: str | None) -> None: ...

    @abc.abstractmethod
    def _state(self) -> JobState: ...

    @abc.abstractmethod
    def can_run(self, spec: JobTrait) -> bool:
        """Whether this job is still there, and can stand in for another."""

    @abc.abstractmethod
    def _kill(self) -> None: ...

    def _is_reserved(self) -> bool:
        """Whether `kill` still has anything to end."""
        return self.can_run(self)

    @property
    def active(self) -> bool:
        return self._is_applied

    def apply(self, client_script: str | None = None) -> None:
        if not self._is_applied:
            self._create(client_script)
            self._is_applied = True

    def kill(self) -> None:
        if self._is_applied:
            # First, so that the end of this program's procs there is no failure.
            for stopping in [hosts.stop() for hosts in _attached.pop(id(self), (self, []))[1]]:
                stopping.get()
            self._kill()
            self._is_applied = False

    def state(self, cached_path: str | os.PathLike[str] | None = ".monarch/job_state.pkl") -> JobState:
        """Connect to this job, to one from an earlier run that fits it, or else to a new one."""
        if not self._is_applied and not (cached_path and self._take_over(Path(cached_path))):
            if cached_path:  # Before a job is submitted that could not be found again.
                Path(cached_path).parent.mkdir(parents=True, exist_ok=True)
            self.apply()
            if cached_path:
                self.dump(cached_path)
        state = self._state()
        _attached.setdefault(id(self), (self, []))[1].extend(each for each in state._hosts.values() if each.is_owner)
        return state

    def dumps(self) -> bytes:
        return _HEADER + bytes(cloudpickle.dumps(self))

    def dump(self, filename: str | os.PathLike[str]) -> None:
        data = self.dumps()
        with tempfile.NamedTemporaryFile(dir=Path(filename).parent, delete=False) as draft:
            draft.write(data)
        os.replace(draft.name, filename)

    def _take_over(self, path: Path) -> bool:
        if not path.exists() or not (cached := job_load(path)).active:
            return False
        if type(cached).__qualname__ == type(self).__qualname__ and cached.can_run(self):
            vars(self).update(vars(cached))
            return True
        if cached._is_reserved():
            aside = path.rename(path.with_stem(f"{path.stem}-{addresses.token()}"))
            print(
                f"The job in {path} does not fit this one, and has been left running. "
                f"To end it: monarch.job.job_load({str(aside)!r}).kill()",
                file=sys.stderr,
            )
        return False


def job_loads(data: bytes) -> JobTrait:
    """Loading runs code, as with any pickle."""
    if not data.startswith(_HEADER):
        raise ValueError("This is not a job from this or an earlier version of monarch-notebook.")
    job: JobTrait = pickle.loads(data.removeprefix(_HEADER))
    return job


def job_load(filename: str | os.PathLike[str]) -> JobTrait:
    try:
        return job_loads(Path(filename).read_bytes())
    except (ValueError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{filename} cannot be read: {error} Move it away, once any job in it has ended.") from None


def checked_meshes(meshes: Mapping[str, int]) -> dict[str, int]:
    for name, count in meshes.items():
        if not (isinstance(name, str) and isinstance(count, int) and count > 0):
            raise ValueError(
                f'Meshes are names with numbers of hosts, as in {{"trainers": 2}}, not {name!r}: {count!r}.'
            )
    return dict(meshes)


def deal_out(meshes: Mapping[str, int], workers: Sequence[str]) -> JobState:
    left = iter(workers)
    return JobState({name: attach_to_workers(workers=[next(left) for _ in range(n)]) for name, n in meshes.items()})
