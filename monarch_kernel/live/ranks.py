"""The ranks of a mesh, as the grid shows them."""

from typing import Any

from monarch_kernel.mesh import Mesh

# By the first word of what `%monarch status` says.
_STATES = {"at": "breakpoint", "did": "stuck"}


def describe_ranks(mesh: Mesh) -> list[dict[str, Any]]:
    return [
        {
            "rank": row.rank,
            "state": _STATES.get(word := row.state.split()[0], word),
            "detail": row.state,
            "host": row.host,
            "pid": row.pid,
            "cpuPercent": row.cpu_percent,
            "memoryBytes": row.memory_bytes,
            "gpuBytes": row.gpu_bytes,
        }
        for row in mesh.status(may_be_recent=True)
    ]
