"""Every use of the private API of torch's process groups. `tests/collectives/test_hooks.py` pins each."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from monarch.collectives import gloo_loops
from monarch.runtime.future import in_thread

# torch ignores a second backend of the same type, but accepts any byte as a type. 0 to 6 have names.
_SPARE_BACKEND_TYPES = range(7, 256)
MOST_SWAPS = len(_SPARE_BACKEND_TYPES)

# A timeout could end a healthy wait, as for a rank at a breakpoint. Failures are found by other means.
PATIENCE = timedelta(days=20)

_UNUSED_TAG = 0x4D4F4E41

# A mesh makes all three with one class.
_NCCL_NAMES = ("nccl", "nccl2", "nccl-lazy")

# Each open batch, with what is to be done if it cannot be issued.
_started_batches: dict[dist.ProcessGroup, list[Callable[[], None]]] = {}

COUNTING = ("c10d._new_process_group_helper", "c10d.ProcessGroup._get_sequence_number_for_group")
SWAPPING = ("c10d.ProcessGroup._register_backend", "c10d.ProcessGroup._set_group_name")


def has(*paths: str, roots: dict[str, Any] | None = None) -> bool:
    """Whether this version of torch has all of these hooks."""
    for path in paths:
        root, *names = path.split(".")
        found = (roots or {"c10d": c10d})[root]
        for name in names:
            found = getattr(found, name, None)
        if found is None:
            return False
    return True


class GroupSpec(NamedTuple):
    """Enough to create a group again, under the same name."""

    name: str
    members: tuple[int, ...]
    backend: str
    timeout: timedelta
    is_default: bool
    description: str | None = None


def devices_of(backend: str) -> dict[str, str]:
    """The library for each type of device, as in `{"cpu": "gloo", "cuda": "nccl"}`."""
    names = c10d.BackendConfig(c10d.Backend(backend)).get_device_backend_map()
    return {device: "nccl" if name in _NCCL_NAMES else name for device, name in names.items()}


def make_default_timeouts_patient() -> None:
    c10d._get_default_timeout = lambda backend: PATIENCE


def clear_compiler_caches() -> None:
    """`init_process_group` does, and so would write to a megabyte of shared pages in each rank."""
    torch._dynamo.trace_rules.clear_lru_cache()


def groups_named() -> int:
    """Groups are named by counting, so ranks must agree on this."""
    return int(c10d._world.group_count)


def set_groups_named(count: int) -> None:
    c10d._world.group_count = count


def set_default_group(group: dist.ProcessGroup | None) -> None:
    c10d._update_default_pg(group)


def registered_groups() -> Iterator[tuple[dist.ProcessGroup, str, tuple[int, ...]]]:
    """Each group that torch knows, with its backend and members. Those that keep no count are left out."""
    for group, (backend, _) in list(c10d._world.pg_map.items()):
        is_lazy = any(_is_a(each, "ProcessGroupNCCLLazy") for each in backends_of(group).values())
        if not is_lazy and (members := tuple(c10d._world.pg_group_ranks.get(group, ()))):
            yield group, str(backend), members


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return c10d._world.pg_map[group][1]


def replace_group_creation(create: Callable[..., Any]) -> Callable[..., Any]:
    """Route the creation of every group through `create`. Returns what it replaced."""
    original = c10d._new_process_group_helper
    c10d._new_process_group_helper = create
    return original


def keep_new_groups_from_splitting() -> None:
    """`new_group` would split the default group if that is bound to a device, as NCCL's always is."""
    c10d._get_split_source = lambda pg, requested_backend: None


def replace_function(name: str, function: Callable[..., Any]) -> None:
    """Also where it was imported by name. A search of all modules would unshare 7 MB with the fork server."""
    for module in (c10d, dist, device_mesh):
        if hasattr(module, name):
            setattr(module, name, function)


@contextlib.contextmanager
def creating_groups_as(subclass: type[dist.ProcessGroup]) -> Iterator[None]:
    """Also leaves out two wrappers that wait where nothing can release them: that of TORCH_DISTRIBUTED_DEBUG=DETAIL,
    and that of "nccl-lazy", which connects each pair of ranks at its first message.
    """
    classes: dict[str, type] = {"ProcessGroup": subclass}
    if dist.is_nccl_available():
        classes["ProcessGroupNCCLLazy"] = dist.ProcessGroupNCCL
    originals, level = {name: vars(c10d)[name] for name in classes}, dist.get_debug_level()
    vars(c10d).update(classes)
    if level == dist.DebugLevel.DETAIL:
        dist.set_debug_level(dist.DebugLevel.INFO)
    try:
        yield
    finally:
        vars(c10d).update(originals)
        dist.set_debug_level(level)


@contextlib.contextmanager
def creating_gloo_drowsy() -> Iterator[None]:
    """Only for a group that is never destroyed, which would wait for its loop to wake once for each member."""
    plain: Any = dist.ProcessGroupGloo

    class Creating(type):
        def __call__(cls, store: dist.Store, rank: int, size: int, timeout: timedelta, **features: Any) -> Any:
            if any(features.values()):  # Such as enable_reconfigure, which the options below would lose.
                return plain(store, rank, size, timeout=timeout, **features)
            # A group of one lends its devices. The real group's workers must not be drowsy: they wait for the GIL.
            with gloo_loops.starting_drowsy():
                lender = plain(dist.HashStore(), 0, 1)
            return plain(store, rank, size, _gloo_options_like(lender, timeout))

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, plain)

    vars(c10d)["ProcessGroupGloo"] = Creating("ProcessGroupGloo", (), {})
    try:
        yield
    finally:
        vars(c10d)["ProcessGroupGloo"] = plain


def _gloo_options_like(backend: Any, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._threads, options._timeout = backend.options._devices, backend.options._threads, timeout
    return options


def complete_registration(group: dist.ProcessGroup, spec: GroupSpec, store: dist.Store) -> None:
    """What `init_process_group` and `new_group` do after creating a group."""
    c10d._world.pg_map[group] = (c10d._world.pg_map[group][0], store)
    c10d._world.pg_group_ranks[group] = {member: index for index, member in enumerate(spec.members)}


def backends_of(group: dist.ProcessGroup) -> dict[str, Any]:
    return {device.type: group._get_backend(device) for device in group._device_types}


def operations_issued(backend: Any) -> int:
    """gloo counts sends and receives in this too. NCCL does not, but counts a collective that it refuses."""
    return int(backend._get_sequence_number_for_group())


def has_failed(backend: Any) -> bool:
    """After a timeout or a network error, NCCL refuses every operation. gloo tells only those who wait."""
    return _is_nccl(backend) and _unwrapped(backend).get_error() != torch._C._distributed_c10d.ErrorType.SUCCESS


def connect_like(
    old: dict[str, Any], spec: GroupSpec, rank: int, store: dist.Store, limit: timedelta
) -> dict[str, Any]:
    """New backends in place of `old`. They meet under the keys that torch's own creation of the group uses."""
    made: dict[str, Any] = {}
    libraries = devices_of(spec.backend)
    for device, library in libraries.items():
        if library not in made:
            keys = dist.PrefixStore(f"{device}/", dist.PrefixStore(f"{spec.name}/", store))
            before, index, size = _unwrapped(old[device]), spec.members.index(rank), len(spec.members)
            if library == "nccl":
                # No other option is kept: a replaced rank would lack it, and the members must agree on most.
                options = _nccl_options(spec, limit)
                options.is_high_priority_stream = before.options.is_high_priority_stream
                made[library] = _new_nccl(keys, index, size, options, before.bound_device_id)
            else:
                # Old backends are never freed. Sharing their device saves a thread and all descriptors.
                options = _gloo_options_like(before, limit)
                options.global_ranks_in_group, options.group_name = list(spec.members), spec.name
                made[library] = cast(Any, dist.ProcessGroupGloo)(keys, index, size, options)
    return {device: made[library] for device, library in libraries.items()}


def _nccl_options(spec: GroupSpec, timeout: timedelta) -> Any:
    """The name is part of the key under which the members meet."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options.global_ranks_in_group, options.group_name, options._timeout = list(spec.members), spec.name, timeout
    return options


def _new_nccl(store: dist.Store, rank: int, size: int, options: Any, gpu: torch.device | None) -> Any:
    """It blocks until every member has come. Without a `gpu` it would choose one by the rank's number."""
    return cast(Any, dist.ProcessGroupNCCL)(store, rank, size, options, gpu)


def warm_up(backends: dict[str, Any]) -> None:
    """NCCL puts off part of connecting until the first collective, and with `lazy_init` all, past an abort's reach."""
    for backend in filter(_is_nccl, backends.values()):
        backend.allreduce([torch.zeros(1, device=backend.bound_device_id)]).wait()
        torch.cuda.current_stream(backend.bound_device_id).synchronize()


def watch_batches() -> None:
    """torch strikes a batch off its list before it issues the batch's collectives, which may yet raise."""
    kind: Any = dist.ProcessGroup
    start, end = kind._start_coalescing, kind._end_coalescing

    def start_noted(group: dist.ProcessGroup, device_type: torch.device) -> None:
        start(group, device_type)
        _started_batches[group] = []

    def end_noted(group: dist.ProcessGroup, device_type: torch.device) -> Any:
        undoings = _started_batches.pop(group, [])
        try:
            return end(group, device_type)
        except Exception:
            for undo in undoings:
                undo()
            raise

    kind._start_coalescing, kind._end_coalescing = start_noted, end_noted


def is_in_batch(group: dist.ProcessGroup) -> bool:
    """As within `batch_isend_irecv`, whose operations are issued together at its end."""
    return group in c10d._world.pg_coalesce_state or group in _started_batches


def if_batch_fails(group: dist.ProcessGroup, undo: Callable[[], None]) -> None:
    """NCCL checks the sends and receives of a batch only at its end."""
    if group in _started_batches:
        _started_batches[group].append(undo)


def end_batches() -> bool:
    """Returns whether any was open."""
    was_open = bool(c10d._world.pg_coalesce_state or _started_batches)
    c10d._world.pg_coalesce_state.clear()
    for group in list(_started_batches):
        with contextlib.suppress(RuntimeError, ValueError):  # The group may have been aborted, or a tensor unfit.
            group._end_coalescing(torch.device("cuda"))
    return was_open


def _is_nccl(backend: Any) -> bool:
    return _is_a(backend, "ProcessGroupNCCL")


def _is_a(backend: Any, name: str) -> bool:
    """Builds for the CPU lack NCCL's classes, and `creating_groups_as` may have replaced torch.distributed's."""
    return isinstance(_unwrapped(backend), getattr(torch._C._distributed_c10d, name, ()))


def connect_unlisted(
    group: dist.ProcessGroup,
    spec: GroupSpec,
    store: dist.Store,
    interface: str,
    limit: timedelta,
    gpu: torch.device | None,
) -> None:
    """Give a backend to a group that torch does not know of. It needs no default group and no variable."""
    if spec.backend == "nccl":
        device, kind, group.bound_device_id = "cuda", dist.ProcessGroup.BackendType.NCCL, gpu
        backend = _new_nccl(store, group.rank(), group.size(), _nccl_options(spec, limit), gpu)
        warm_up({device: backend})
    else:
        device, kind, make = "cpu", dist.ProcessGroup.BackendType.GLOO, cast(Any, dist.ProcessGroupGloo)
        options = make._Options()
        options._devices, options._timeout = [make.create_device(interface=interface)], limit
        backend = make(store, group.rank(), group.size(), options)
    backend.set_timeout(spec.timeout)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device), kind, backend)
    group._set_group_name(c10d.GroupName(spec.name))
    c10d._world.pg_group_ranks[group] = {member: index for index, member in enumerate(spec.members)}


def forget_unlisted(group: dist.ProcessGroup) -> None:
    c10d._world.pg_group_ranks.pop(group, None)


def _unwrapped(backend: Any) -> Any:
    return getattr(backend, "wrapped_pg", backend)  # A group from before the mesh may have that wrapper.


def set_timeout(backends: dict[str, Any], timeout: timedelta) -> None:
    for backend in backends.values():
        _unwrapped(backend).set_timeout(timeout)


def plain_group(backends: dict[str, Any], like: dist.ProcessGroup) -> dist.ProcessGroup:
    """A gloo group that torch does not know of."""
    group = dist.ProcessGroup(like.rank(), like.size())
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    for device, backend in backends.items():
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.GLOO, backend)
    group._set_group_name(like.group_name)
    group._set_group_desc(like.group_desc)
    return group


def move_hooks(handle: dist.ProcessGroup, inner: dist.ProcessGroup, members: tuple[int, ...]) -> None:
    """torch's flight recorder and NaN check watch a group, so they must watch the one that issues the operations."""
    recorders = c10d._world.pg_flight_recorder_hooks  # Destroying the handle removes its entry.
    if handle in recorders:
        recorders[handle].remove()
        recorders[handle] = c10d.FlightRecorderHook.attach(inner, list(members))
    if os.environ.get("TORCH_DIST_NAN_CHECK") == "1":
        c10d.NanCheckHook.attach(inner)


def swap_backends(group: dist.ProcessGroup, backends: dict[str, Any], swaps: int) -> int:
    """Make an existing group use other backends. Takes and returns how many spare types it has used."""
    distinct = list({id(backend): backend for backend in backends.values()}.values())
    for device, backend in backends.items():
        spare = _SPARE_BACKEND_TYPES[swaps + distinct.index(backend)]
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType(spare), backend)
    group._set_group_name(group.group_name)
    return swaps + len(distinct)


def close_backends(backends: list[Any]) -> None:
    """End the operations that are in flight, as far as the libraries can. Later ones raise."""
    # All at once: one abort may wait for the GPU, on which another's operation is stuck.
    for aborted in [in_thread(each.abort, "monarch-abort") for each in map(_unwrapped, backends) if _is_nccl(each)]:
        aborted.get()
    if gloo := [each for each in map(_unwrapped, backends) if isinstance(each, dist.ProcessGroupGloo)]:
        with gloo_loops.kept_awake():
            for backend in gloo:
                _close_gloo(backend)


def _close_gloo(backend: Any) -> None:
    """Its abort() does nothing, but a timeout closes the group's connections."""
    for peer in set(range(backend.size())) - {backend.rank()}:
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def source_of(work: dist.Work) -> int:
    return int(work._source_rank())
