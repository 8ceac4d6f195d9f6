"""The meshes that this process is attached to, and which of them is the current one."""

import contextlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from monarch.hosts.client import host_client
from monarch.hosts.proc_mesh import ProcMesh, checked_extent
from monarch.logs import catalog
from monarch.logs.terminal import kernel_shell
from monarch.runtime import actor_mesh, addresses
from monarch.runtime.liveness import ProcessId
from monarch.runtime.messages import VERSION
from monarch.runtime.shape import ONE_PLACE
from monarch_kernel import defaults, head_start, placement, registry
from monarch_kernel.coordinator import Coordinator
from monarch_kernel.errors import MonarchError
from monarch_kernel.link import Link
from monarch_kernel.mesh import Mesh
from monarch_kernel.protocol import MeshSpec, Origin
from monarch_kernel.registry import Record
from monarch_kernel.tables import describe_sizes

BACKENDS = ("auto", "gloo", "nccl", "none")

_RELEASE_SECONDS = 20.0

_meshes: dict[str, Mesh] = {}
_current: Mesh | None = None
_unnamed: Mesh | None = None


def attached() -> list[Mesh]:
    for key in [key for key, mesh in _meshes.copy().items() if mesh.has_ended]:  # The panel's threads call this too.
        _meshes.pop(key, None)
    return list(_meshes.values())


def current() -> Mesh:
    """The mesh that was last started, used or attached to."""
    if _current is not None and not _current.is_closed:
        return _current  # If it has ended by itself, using it says how.
    # After a stop, another mesh is never picked silently.
    if names := [mesh.name for mesh in attached()]:
        raise MonarchError(f"No mesh is current. Choose one with `%monarch use NAME`: {', '.join(names)}.")
    kept = [record.name for record in registry.live() if record.is_kept]
    hint = f", or join a kept one with `%monarch attach NAME`: {', '.join(kept)}" if kept else ""
    raise MonarchError(f"There is no mesh. Start one with `%monarch start 4`{hint}.")


def current_or_none() -> Mesh | None:
    return None if _current is None or _current.has_ended else _current


def latest() -> Mesh | None:
    """The current mesh, even if it has ended."""
    return _current


def named(name: str | None) -> Mesh:
    if name is None:
        return current()
    if mesh := find(name):
        return mesh
    record = registry.find(name)
    raise MonarchError(f"The mesh {record.name} is not this kernel's. `%monarch attach {record.name}` takes it over.")


def find(name: str) -> Mesh | None:
    attached()
    return _meshes.get(name.casefold())


def start(
    size: int | Mapping[str, int] | None = None,
    *,
    name: str | None = None,
    backend: str = "auto",
    env: Mapping[str, str] | None = None,
    keep: bool = False,
    on: str | None = None,
    options: Mapping[str, object] | None = None,
    python: str | None = None,
) -> Mesh:
    """Start a mesh and make it the current one. If an equal one is live under that name, it is returned.

    `size` is a number of ranks or the sizes of named dimensions. By default there is a rank for each GPU, or 2.
    `on` names other hosts, on each of which the last dimension lies. `options` are for the program that starts them,
    and `python` is the interpreter there.
    """
    global _unnamed
    spec = _specify(size, registry.checked_name(name) if name is not None else "", backend, dict(env or {}), on is None)
    if on is not None:
        spec = spec._replace(cluster=placement.plan(on, size, spec.backend, options or {}, python))
    elif options or python:
        raise MonarchError("Options for a cluster need a cluster. Name it with --on, as in `--on slurm`.")
    mesh = existing(name)
    if mesh is not None and mesh.close_if_lost():
        mesh = None
    if mesh is None and (record := _left_behind(name)):
        mesh = Mesh(Link(record))
        _require_same(mesh, spec)
        mesh.take_over()
    elif mesh is not None:
        _require_same(mesh, spec)
    else:
        if name is not None and spec.cluster:  # Before any wait in a queue.
            _require_free(name)
        with placement.place(spec) as (spec, origin):
            mesh = _create(spec, origin)
        if not spec.cluster:
            head_start.expect_again(spec.extent.nelements)
    if keep:
        mesh.keep()
    if name is None:
        _unnamed = mesh
    return _make_current(mesh)


def existing(name: str | None) -> Mesh | None:
    """The attached mesh that `start` with this name would keep."""
    if name is not None:
        return find(name)
    if _unnamed is not None and not _unnamed.has_ended:
        return _unnamed
    return find(default_name())


def use(target: str | ProcMesh, *, name: str | None = None) -> Mesh:
    """Make a mesh the current one: an attached one by its name, or one whose ranks are put on your own procs."""
    if isinstance(target, str):
        return _make_current(named(target))
    for mesh in attached():
        theirs = mesh.procs.addresses
        if theirs == target.addresses:
            return _make_current(mesh)
        if not set(theirs).isdisjoint(target.addresses):
            raise MonarchError(f"Some of these procs run the cells of the mesh {mesh.name}. Choose them with --ranks.")
    spec = _specify(target.sizes or 1, "", "auto", {}, is_here=not addresses.is_remote(target.addresses[0]))
    with placement.origin_for(spec) as origin:
        return _make_current(_create(spec, origin, target, name and registry.name_from(name)))


def attach(name: str) -> Mesh:
    """Join a mesh that another kernel or terminal started. Whoever is attached to it is told, and loses it."""
    mesh = find(name) or Mesh(Link(registry.find(name)))
    mesh.take_over()
    return _make_current(mesh)


def stop(name: str | None = None) -> str:
    """Stop the current mesh, or any of the user's by name. Returns its name."""
    mesh = current() if name is None else find(name)
    if mesh is not None:
        mesh.stop()
        return mesh.name
    assert name is not None
    record = registry.find(name)
    if record.target and record.address and record.version == VERSION:
        # The agent would release the hosts too, but only after this had returned.
        with contextlib.suppress(TimeoutError):
            Link(record).coordinator.end.call_one().exception(_RELEASE_SECONDS)
    registry.terminate(record)
    return record.name


def notebook_path() -> str | None:
    if (shell := kernel_shell()) is None:
        return None  # A terminal inside JupyterLab, or a script that a cell runs, inherits the variable.
    path: str | None = shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    return path


def default_name() -> str:
    return registry.name_from(Path(notebook_path() or "main").stem)


def _make_current(mesh: Mesh) -> Mesh:
    global _current
    _current = _meshes[mesh.name.casefold()] = mesh
    return mesh


def _specify(
    size: int | Mapping[str, int] | None, name: str, backend: str, variables: dict[str, str], is_here: bool
) -> MeshSpec:
    if (backend := backend.lower()) not in BACKENDS:
        raise MonarchError(f"There is no backend {backend!r}. Choose one of: {', '.join(BACKENDS)}.")
    environment = {**os.environ, **variables}
    if size is None:
        size = defaults.size(environment)
    try:
        extent = checked_extent(size if isinstance(size, Mapping) else {"gpus": size}, is_here)
    except ValueError as error:
        raise MonarchError(str(error)) from None
    return MeshSpec(name, extent, backend, variables, defaults.threads(extent.nelements, environment))


def _left_behind(name: str | None) -> Record | None:
    """A kept mesh that nobody is attached to, and that this `start` line can only mean."""
    notebook = notebook_path()
    for record in registry.live():
        if record.is_kept and not record.is_attached:
            if name is not None and record.name.casefold() == name.casefold():
                return record
            if name is None and notebook and (record.notebook, record.is_named) == (notebook, False):
                return record
    return None


def _require_same(mesh: Mesh, wanted: MeshSpec) -> None:
    info = mesh.info()
    there, here = (placement.describe_request(spec.cluster) for spec in (info.spec, wanted))
    if there != here:
        difference = f"{there}, not {here}"
    elif not wanted.cluster and info.spec.extent != wanted.extent:
        difference = f"{describe_sizes(info.spec.extent)}, not {describe_sizes(wanted.extent)}"
    elif wanted.backend not in ("auto", info.backend):
        difference = f"the backend {info.backend}, not {wanted.backend}"
    elif info.spec.variables != wanted.variables:
        difference = "other --env settings"
    else:
        return
    raise MonarchError(
        f"The mesh {mesh.name} is already running, with {difference}. End it with `%monarch stop {mesh.name}`, "
        "which loses its variables, or start another beside it with --name."
    )


def _create(spec: MeshSpec, origin: Origin, adopted: ProcMesh | None = None, suggested_name: str | None = None) -> Mesh:
    host = host_client()
    host.agent()
    record = _claim(spec, suggested_name or default_name())
    spec = spec._replace(name=record.name, log=catalog.new_log(record.name, record.sizes))
    procs = host.start_service(placement.local_environment(spec), spec.log)
    try:
        record.address, record.actor_id = procs[0], actor_mesh.new_actor_id("coordinator")
        record.agent = host.agent_process
        actor_mesh.spawn(record.actor_id, Coordinator, ((spec, record.token), {}), ONE_PLACE, procs)
        link = Link(record)
        link.answer(link.coordinator.start.call_one(origin, () if adopted is None else adopted.addresses))
        registry.update(record.name, record.token, address=record.address, actor_id=record.actor_id, agent=record.agent)
        mesh = Mesh(link, adopted)
        mesh.take_over()
        mesh.flush()  # What the ranks said while they started belongs to this cell.
        return mesh
    except BaseException:
        host.stop(procs, "the mesh could not start", grace=1.0)
        registry.remove(record.name, record.token)
        raise


def _claim(spec: MeshSpec, stem: str) -> Record:
    owner = ProcessId.of(os.getpid())
    record = Record("", addresses.token(), dict(spec.extent.dims), notebook_path(), bool(spec.name), owner)
    record.target = spec.cluster.target if spec.cluster else ""
    numbered = (f"{stem}-{number}" for number in itertools.count(2))
    for name in [spec.name] if spec.name else itertools.chain([stem], numbered):
        record.name = name
        if registry.claim(record):
            return record
    raise _name_is_taken(spec.name)


def _require_free(name: str) -> None:
    if any(record.name.casefold() == name.casefold() for record in registry.live()):
        raise _name_is_taken(name)


def _name_is_taken(name: str) -> MonarchError:
    return MonarchError(
        f"Another kernel or terminal has a mesh named {name}. Choose another --name, take that one over with "
        f"`%monarch attach {name}`, or end it with `%monarch stop {name}`."
    )
