"""The tables that the magics and the command line both print."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence

from monarch.logs import store
from monarch.logs.catalog import Log
from monarch.runtime import columns
from monarch.runtime.messages import VERSION
from monarch.runtime.shape import Extent, Point
from monarch_kernel.registry import Record
lazy from monarch_kernel.protocol import MeshInfo, RankStatus  # `monarch ps` does without the runtime.


def describe_sizes(extent: Extent | Mapping[str, int]) -> str:
    return " ".join(f"{label}={extent[label]}" for label in extent)


def describe_mesh(info: MeshInfo) -> str:
    extent = info.spec.extent
    ranks = f"{extent.nelements} rank{'s' * (extent.nelements > 1)}"
    backend = "no process group" if info.backend == "none" else info.backend
    place = f" on {info.spec.cluster.target}" if info.spec.cluster else ""
    details = [describe_sizes(extent) + place, backend, f"device {info.device_type}", *["kept"] * info.is_kept]
    return f"{info.spec.name}: {ranks} ({', '.join(details)})"


def status_table(rows: Sequence[RankStatus], extent: Extent) -> str:
    labels = extent.labels if len(extent) > 1 else []
    return _table(
        ["rank", *labels, "host", "pid", "state", "CPU", "memory", "GPU memory"],
        [
            [
                row.rank,
                *(Point(row.rank, extent)[label] for label in labels),
                row.host,
                row.pid,
                row.state,
                "-" if row.cpu_percent is None else f"{row.cpu_percent:.0f}%",
                _megabytes(row.memory_bytes),
                _megabytes(row.gpu_bytes),
            ]
            for row in rows
        ],
    )


def mesh_table(records: Sequence[Record], current: str | None = None) -> str:
    if not records:
        return "You have no meshes on this machine."
    rows = [
        [
            record.name + " *" * (record.name == current),
            describe_sizes(record.sizes) + f" on {record.target}" * bool(record.target),
            "yes" if record.is_kept else "no",
            _describe_client(record),
            record.notebook or "-",
        ]
        for record in sorted(records, key=lambda record: record.name)
    ]
    return _table(["name", "shape", "kept", "attached", "notebook"], rows)


def log_table(logs: Sequence[Log]) -> str:
    rows = []
    for log in logs:
        with contextlib.suppress(FileNotFoundError):  # It has just expired.
            started = time.strftime("%Y-%m-%d %H:%M", time.localtime(log.started))
            state = "running" if store.is_being_written(log.folder) else "ended"
            size = f"{store.measure(log.folder)[1] / 1e6:,.1f} MB"
            rows.append([log.name, describe_sizes(log.sizes), started, state, size, log.folder.name])
    return _table(["name", "shape", "started", "mesh", "size", "id"], rows) if rows else "You have no logs."


def _describe_client(record: Record) -> str:
    if record.client is None or not record.is_attached:
        client = "no"
    else:
        client = "here" if record.client.pid == os.getpid() else f"pid {record.client.pid}"
    return client if record.version == VERSION else f"{client} (version {record.version})"


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:,.0f} MB"


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return columns.align([heading, *rows])
