"""Asking a scheduler about a job whose hosts run `monarch worker`."""

import asyncio
import importlib.util
import re
from datetime import timedelta

lazy from torchx.runner import get_runner

from monarch.launchers import slurm
from monarch.launchers.torchx import INSTALL
from monarch.tools.mesh_spec import AppState, MeshSpec, ServerSpec

_NOT_YET = ("UNSUBMITTED", "SUBMITTED", "PENDING")
_SLURM_ENDINGS = {"COMPLETED": AppState.SUCCEEDED, "COMPLETING": AppState.SUCCEEDED, "CANCELLED": AppState.CANCELLED}


def info(server_handle: str) -> ServerSpec | None:
    """None if the scheduler does not know the job."""
    if not (parts := re.fullmatch(r"(\w+)://([^/]*)/(.+)", server_handle.strip())):
        raise ValueError(
            f"{server_handle!r} is not a job's handle. Write SCHEDULER://NAMESPACE/ID, as in slurm:///123."
        )
    scheduler, namespace, name = parts.groups()
    server = _from_slurm(name) if scheduler == "slurm" else _from_torchx(parts[0], scheduler, name)
    if server:
        server.namespace = namespace
    return server


async def server_ready(server_handle: str, check_interval: timedelta = timedelta(seconds=5)) -> ServerSpec | None:
    """Wait while the job or any of its meshes is pending. It is returned even if it has ended."""
    while server := await asyncio.to_thread(info, server_handle):
        states = [server.state, *(mesh.state for mesh in server.meshes if server.is_running)]
        if not any(state.name in _NOT_YET for state in states):
            break
        await asyncio.sleep(check_interval.total_seconds())
    return server


def _from_slurm(job_id: str) -> ServerSpec | None:
    """TorchX's own answer has no host names. It submits a job in parts, each named ROLE-REPLICA."""
    meshes: dict[str, MeshSpec] = {}
    for part in slurm.queued(f"--jobs={job_id}"):
        name = re.sub(r"-[0-9]+$", "", part.name) if "+" in part.job_id else part.name
        mesh = meshes.setdefault(name, MeshSpec(name, 0))
        mesh.hostnames += part.hostnames()
        mesh.num_hosts = len(mesh.hostnames)
        ending = _SLURM_ENDINGS.get(part.state, AppState.FAILED)
        mesh.state = AppState.PENDING if part.is_waiting else AppState.RUNNING if part.is_running else ending
    found = list(meshes.values())
    return ServerSpec(job_id, found[0].state, found, "slurm") if found else None


def _from_torchx(handle: str, scheduler: str, name: str) -> ServerSpec | None:
    if not importlib.util.find_spec("torchx"):
        raise RuntimeError(INSTALL)
    with get_runner() as runner:
        if (status := runner.status(handle)) is None:
            return None
    meshes = [
        MeshSpec(
            role.role,
            len(role.replicas),
            hostnames=[replica.hostname for replica in role.replicas if replica.hostname],
            state=min((replica.state for replica in role.replicas), default=status.state),
        )
        for role in status.roles
    ]
    return ServerSpec(name, status.state, meshes, scheduler, ui_url=status.ui_url)
