"""Time push, pull and scatter, and write the figures to the file named. The second argument is the subject.

ipyparallel's interpreter runs this file too, so it imports only `timing.py` from this repository.
"""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

sys.path.append(str(Path(__file__).parent))
from timing import median_of

RANKS = 2
SAMPLES = 5
SAMPLING_SECONDS = 8  # slow work gets fewer samples, which keeps the whole run short
LARGE_BYTES = 132 << 20
HUGE_BYTES = 16 * LARGE_BYTES
HUGE_COPIES = 5  # the original, shared memory, two on the ranks, and one to spare


def transformer() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(32, 2, 64) for _ in range(200)))


KINDS: dict[str, Callable[[], Any]] = {
    "state": lambda: transformer().state_dict(),
    "model": transformer,
    "array": lambda: np.random.rand(4096, 2048),
    "strided": lambda: np.random.rand(4096, 4096)[:, ::2],
    "bfloat16": lambda: torch.rand(4096, 8192).bfloat16(),
    "transposed": lambda: torch.rand(4096, 4096).t(),
    "column": lambda: torch.rand(4096, 4096)[:, 3],
    "large": lambda: torch.arange(LARGE_BYTES // 4, dtype=torch.int32),
    "huge": lambda: torch.arange(HUGE_BYTES // 4, dtype=torch.int32),
}


def checksum(value: Any) -> Any:
    """It runs on the ranks too, so it names nothing else of this file."""
    import zlib

    import numpy
    import torch

    def of(part: Any) -> tuple[str, list[int], int]:
        data = part.contiguous().view(torch.uint8).numpy() if torch.is_tensor(part) else numpy.ascontiguousarray(part)
        return str(part.dtype), list(part.shape), zlib.crc32(data)

    state = value.state_dict() if isinstance(value, torch.nn.Module) else value
    return [(name, of(part)) for name, part in state.items()] if isinstance(state, dict) else of(state)


class Ours:
    def __init__(self) -> None:
        import monarch_kernel
        from monarch.runtime.node import local_node

        self._mesh, self._segments = monarch_kernel.start(RANKS), local_node().segments
        self._mesh.push(checksum=checksum)
        self._mesh.run("from monarch.runtime.node import local_node")

    def push(self, value: Any) -> None:
        self._mesh.push(value=value)

    def scatter(self, value: Any) -> None:
        self._mesh.push(value=value, scatter=True)

    def pull(self) -> Any:
        return self._mesh.pull("value", ranks=0)

    def checksums(self) -> list[Any]:
        return list(self._mesh.run("checksum(value)", out=True).values())

    def clear(self, keeps_first: bool = False) -> None:
        self._segments.trim(idle_seconds=0)
        self._mesh.run(f"local_node().segments.trim(idle_seconds=0)\nif rank or not {keeps_first}: value = None")

    def stop(self) -> None:
        self._mesh.stop()


class Ipyparallel:
    def __init__(self) -> None:
        import ipyparallel

        self._cluster = ipyparallel.Cluster(n=RANKS)
        self._client = self._cluster.start_and_connect_sync()
        self._view = self._client[:]
        self._view.block = True
        self._view.push({"checksum": checksum})
        self._view.execute("import torch")

    def push(self, value: Any) -> None:
        self._view.push({"value": value})

    def scatter(self, value: Any) -> None:
        self._view.scatter("value", value)

    def pull(self) -> Any:
        return self._view.pull("value", targets=0)

    def checksums(self) -> list[Any]:
        self._view.execute("total = checksum(value)")
        return list(self._view.pull("total"))

    def clear(self, keeps_first: bool = False) -> None:
        self._view.execute("value = None", targets=list(range(keeps_first, RANKS)))
        self._client.purge_everything()  # It keeps every result.

    def stop(self) -> None:
        self._cluster.stop_cluster_sync()


def median_seconds(
    prepare: Callable[[], object], work: Callable[[], Any], check: Callable[[Any], bool], warms_up: bool = False
) -> float:
    """`prepare` removes the last answer, so that it cannot pass for the next."""

    def timed(_: int) -> float:
        prepare()
        began = time.perf_counter()
        answer = work()
        seconds = time.perf_counter() - began
        if not check(answer):
            sys.exit("a value has changed on its way")
        return seconds

    return median_of(timed, warm_ups=int(warms_up), samples=SAMPLES, seconds=SAMPLING_SECONDS)


def own_processes() -> list[Path]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("BENCHMARK_WORKSPACE") == os.environ["BENCHMARK_WORKSPACE"]:
                found.append(Path(f"/proc/{process.pid}"))
    return found


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Yields a list, which afterwards has what the work added at its peak."""

    def peaks() -> int:
        return sum(int(re.findall(r"VmHWM:\s*(\d+)", (each / "status").read_text())[0]) << 10 for each in processes)

    processes, added = own_processes(), list[int]()
    for each in processes:
        (each / "clear_refs").write_text("5")  # Resets the peak.
    before = peaks()
    yield added
    # New shared memory is written without being mapped, so it is in nobody's resident size.
    shared = {
        (status := path.stat()).st_ino: status.st_blocks * 512
        for path in Path("/proc/self/fd").iterdir()
        if "memfd:monarch" in os.path.realpath(path)
    }
    added.append(peaks() - before + sum(shared.values()))


def time_kind(subject: Ours | Ipyparallel, kind: str) -> dict[str, float]:
    value, figures = KINDS[kind](), {}
    whole = checksum(value)
    # A virtual machine is slow to hand out memory that has not been used of late.
    timed = partial(median_seconds, warms_up=kind == "huge")
    with peak_memory() as added:
        figures[f"push {kind}"] = timed(
            subject.clear, lambda: subject.push(value), lambda _: subject.checksums() == [whole] * RANKS
        )
    figures[f"pull {kind}"] = timed(
        lambda: subject.clear(keeps_first=True), subject.pull, lambda pulled: checksum(pulled) == whole
    )
    if hasattr(value, "shape"):
        parts = [checksum(value[: len(value) // 2]), checksum(value[len(value) // 2 :])]
        figures[f"scatter {kind}"] = timed(
            subject.clear, lambda: subject.scatter(value), lambda _: subject.checksums() == parts
        )
    if kind in ("large", "huge"):
        figures[f"memory {kind}"] = added[0] / value.nbytes
    subject.clear()
    return figures


def time_copy(kind: str) -> dict[str, float]:
    def tensors_in(value: Any) -> list[torch.Tensor]:
        state = value.state_dict() if isinstance(value, torch.nn.Module) else value
        return list(state.values()) if isinstance(state, dict) else [torch.as_tensor(state)]

    sources = tensors_in(KINDS[kind]())
    spares, whole = list(map(torch.empty_like, sources)), list(map(checksum, sources))
    seconds = median_seconds(
        lambda: [spare.zero_() for spare in spares],
        lambda: list(map(torch.Tensor.copy_, spares, sources, strict=True)),
        lambda copies: list(map(checksum, copies)) == whole,
    )
    return {f"{work} {kind}": seconds for work in ("push", "pull", "scatter")}


def main(name: str) -> dict[str, float]:
    has_room = psutil.virtual_memory().available > HUGE_COPIES * HUGE_BYTES
    kinds = [kind for kind in KINDS if kind != "huge" or (has_room and name != "ipyparallel")]
    subject = None if name == "copy" else Ours() if name == "ours" else Ipyparallel()
    figures: dict[str, float] = {}
    for kind in kinds:
        figures |= time_kind(subject, kind) if subject else time_copy(kind)
    if subject:
        subject.stop()
    for work in ("push", "pull", "scatter") if "huge" in kinds else ():
        figures[f"{work} growth"] = figures[f"{work} huge"] / figures[f"{work} large"]
    return figures


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(main(sys.argv[2])))
