"""Time `monarch.actor` across workers on this machine, whichever distribution provides it. See `actor_script.py`."""

import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

import monarch.actor
from monarch.actor import Actor, attach_to_workers, current_rank, endpoint

sys.path.append(str(Path(__file__).parent))
from timing import median_seconds, time_call

HOSTS = (2, 8, 32)
PER_HOST = 8
BULK_BYTES = 64 << 20
TRUST = "trust_all_connections"
WORKER = f"import sys, monarch.actor as a; a.run_worker_loop_forever(ca={TRUST!r}, address=sys.argv[1])"


class Echo(Actor):
    def __init__(self) -> None:
        self.rank = current_rank().rank
        self.held = b""

    @endpoint
    def add_rank(self, number: int) -> int:
        return number + self.rank

    @endpoint
    def hold(self, data: bytes) -> int:
        self.held = data
        return data[-1]

    @endpoint
    def pass_to(self, other: Any) -> int:
        return other.hold.call_one(self.held).get()


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def echoes_on(count: int) -> Iterator[Any]:
    addresses, workers = [], []
    for _ in range(count):
        addresses.append(free_address())
        workers.append(subprocess.Popen([sys.executable, "-P", "-c", WORKER, addresses[-1]]))
        while workers[-1].poll() is None and not is_listening(addresses[-1]):
            with contextlib.suppress(subprocess.TimeoutExpired):
                workers[-1].wait(0.02)
    hosts = attach_to_workers(ca=TRUST, workers=addresses)
    yield hosts.spawn_procs({"gpus": PER_HOST}).spawn("echo", Echo)
    hosts.shutdown().get()
    for worker in workers:
        worker.wait()


def is_listening(address: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


def time_own_cpu(echoes: Any, calls: int = 40) -> float:
    """What a call costs the user's machine, which in a real cluster is all that the hosts share."""
    from monarch.hosts.client import host_client  # Only ours has it.

    processes = [psutil.Process(), psutil.Process(host_client().agent_process.pid)]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    for step in range(calls):
        echoes.add_rank.call(step).get()
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / calls


def time_pair(echoes: Any) -> dict[str, float]:
    first, second = echoes.slice(hosts=0, gpus=0), echoes.slice(hosts=1, gpus=0)
    data = [b""]

    def make(step: int) -> None:
        data[0] = bytes([step]) * BULK_BYTES

    def time(work: Any, samples: int, **options: Any) -> float:
        return median_seconds(lambda step: [work(step)], lambda step: [step], warm_ups=2, samples=samples, **options)

    return {
        "call_one": time(lambda step: first.add_rank.call_one(step).get(), 1000),
        "to_host": time(lambda _: first.hold.call_one(data[0]).get(), 7, prepare=make),
        "between_hosts": time(
            lambda _: first.pass_to.call_one(second).get(),
            7,
            prepare=lambda step: (make(step), first.hold.call_one(data[0]).get()),
        ),
    }


def main() -> None:
    if enable_transport := getattr(monarch.actor, "enable_transport", None):
        enable_transport(free_address())
    figures: dict[str, float] = {}
    for count in HOSTS[:-1] if enable_transport else HOSTS:  # torchmonarch gives up on starting the largest.
        with echoes_on(count) as echoes:
            figures[f"call_{count}"] = time_call(echoes, count * PER_HOST, samples=200)
            if count == 2:
                figures |= time_pair(echoes)
            elif count == HOSTS[-1]:
                figures["own_cpu"] = time_own_cpu(echoes)
    Path(sys.argv[1]).write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
