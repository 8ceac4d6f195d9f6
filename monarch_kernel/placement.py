"""A front end's part in giving ranks a place: their environment and, on a cluster, their hosts.

Hosts are launched from here, so that the wait in a queue can be shown and stopped. The coordinator then takes them.
"""

import contextlib
import copy
import math
import sys
from collections.abc import Iterator, Mapping, Sequence

from monarch.collectives.environment import default_variables, local_variables
from monarch.hosts import environment, limits
from monarch.hosts.greeting import HostError
from monarch.launchers import target
from monarch.launchers.launcher import Launched, Needs
from monarch.logs.terminal import write
from monarch.runtime.messages import Environment
from monarch.runtime.shape import Extent
from monarch_kernel.defaults import PRELOAD
from monarch_kernel.errors import MonarchError
from monarch_kernel.protocol import Cluster, MeshSpec, Origin
from monarch_kernel.tables import describe_sizes

_LETTING_GO_SECONDS = 15.0


def plan(
    on: str, size: int | Mapping[str, int] | None, backend: str, options: Mapping[str, object], python: str | None
) -> Cluster:
    """The last dimension is within a host, unless it is called `hosts`. With no others, all the target's are used."""
    with _refusals():
        launcher = target.parse(on)
    sizes = dict(size) if isinstance(size, Mapping) else {} if size is None else {"gpus": size}
    across, within = _divide(sizes)
    hosts = math.prod(across.values()) if across else launcher.size or 1
    if launcher.size is not None and hosts > launcher.size:
        raise MonarchError(
            f"{describe_sizes(sizes)} needs {hosts} hosts, but {on} has {launcher.size}. "
            "The last dimension is the one within a host, as in `hosts=2 gpus=8`."
        )
    if hosts > limits.MOST_HOSTS:
        raise MonarchError(f"A mesh can have {limits.MOST_HOSTS:,} hosts, not {hosts:,}. Ask for fewer.")
    per_host = next(iter(within.values()), launcher.slots)
    settings = {name: str(value) for name, value in options.items()}
    needs = Needs(per_host, backend in ("auto", "nccl"), python or sys.executable, settings)
    return Cluster(on.strip(), sizes, launcher, needs, hosts)


@contextlib.contextmanager
def place(spec: MeshSpec) -> Iterator[tuple[MeshSpec, Origin]]:
    """For a new mesh. On a cluster, its shape and threads are only known once the hosts are."""
    if (cluster := spec.cluster) is None:
        yield spec, Origin(local_environment(spec))
        return
    hosts = tuple(range(cluster.hosts))
    with _launching(cluster, hosts) as launched:
        assert launched
        across, within = _divide(cluster.sizes)
        per_host = cluster.needs.per_host or min(host.gpus for host in launched.infos) or 2
        with _refusals():
            for host in launched.infos:
                limits.require_room(per_host, host.name, host.most_procs, host.why)
        extent = Extent.of(((across or {"hosts": cluster.hosts}) | (within or {"gpus": per_host})).items())
        spec = spec._replace(extent=extent, threads=max(1, min(host.cpus for host in launched.infos) // per_host))
        yield spec, _origin(spec, hosts, launched)


@contextlib.contextmanager
def origin_for(spec: MeshSpec, hosts: Sequence[int] = ()) -> Iterator[Origin]:
    """For more ranks of a mesh, with some of its hosts launched again."""
    if spec.cluster is None:
        yield Origin(local_environment(spec))
        return
    with _launching(spec.cluster, hosts) as launched:
        yield _origin(spec, tuple(hosts), launched)


def local_environment(spec: MeshSpec) -> Environment:
    """The kernel's environment as it is now, with the mesh's own variables if its ranks are here."""
    return environment.current(PRELOAD, local_variables(spec.threads) | ({} if spec.cluster else spec.variables))


def describe_request(cluster: Cluster | None) -> str:
    if cluster is None:
        return "its ranks on this machine"
    options = [f"{name}={value}" for name, value in sorted(cluster.needs.options.items())]
    return "`" + " ".join(filter(None, [describe_sizes(cluster.sizes), "--on", cluster.target, *options])) + "`"


def _divide(sizes: dict[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """The dimensions across hosts, and the one within a host if it is given."""
    dims = list(sizes.items())
    cut = len(dims) - bool(dims and dims[-1][0].lower() != "hosts")
    if "gpus" in dict(dims[:cut]) and cut == len(dims):
        raise MonarchError("The last dimension is the one within a host. Put `hosts` first, as in `hosts=2 gpus=8`.")
    return dict(dims[:cut]), dict(dims[cut:])


def _origin(spec: MeshSpec, hosts: tuple[int, ...], launched: Launched | None) -> Origin:
    return Origin(environment.additions(PRELOAD, spec.variables, default_variables(spec.threads or 1)), hosts, launched)


@contextlib.contextmanager
def _launching(cluster: Cluster, hosts: Sequence[int]) -> Iterator[Launched | None]:
    if not hosts:
        yield None
        return
    with _refusals():
        # A copy, as it keeps the state of one launch, and the plan is sent to other processes.
        launched = copy.copy(cluster.launcher).launch(hosts, cluster.needs, lambda state: write(2, f"{state}\n"))
    try:
        yield launched
    except BaseException:
        with contextlib.suppress(TimeoutError):
            launched.attachment.let_go("its ranks could not start").get(_LETTING_GO_SECONDS)
        raise


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (HostError, NotImplementedError, OSError, ValueError) as error:
        raise MonarchError(str(error)) from None
