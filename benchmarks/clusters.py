"""The cluster section: `cluster_script.py` under both interpreters, and bare CURVE for scale."""

import multiprocessing
import time
from functools import partial
from pathlib import Path
from statistics import median

import zmq

from benchmarks import actors
from benchmarks.model import OURS_NAME, Figures, Role, Row, Section, Subject
from benchmarks.workspace import OUR_INTERPRETER, Interpreter

SCRIPT = Path(__file__).resolve().with_name("cluster_script.py")
BULK_BYTES = 64 << 20
SAMPLES = 9

ROWS = [
    Row("call_one", "`call_one` on another host"),
    *(Row(f"call_{hosts}", f"`call` on {hosts} hosts of 8 procs", target=3) for hosts in (2, 8)),
    Row("call_32", "`call` on 32 hosts of 8 procs"),
    Row("own_cpu", "CPU time of the script and its agent, in that call"),
    Row("to_host", "64 MB to an actor on another host"),
    Row("between_hosts", "64 MB between actors on two other hosts"),
]

NOTES = [
    "Each host is a worker on this machine, reached over loopback TCP, so all of them share its cores.",
    "Our traffic is encrypted, and torchmonarch's is not.",
    "torchmonarch is not run on 32 hosts: on 2 cores, its own time limit for starting 256 procs runs out.",
    "Bare CURVE is one message between two ZeroMQ sockets, and its reply. The goal is 80% of that speed.",
]


def section(peers: Interpreter | None) -> Section:
    subjects = [Subject(OURS_NAME, Role.OURS, partial(actors.measure, OUR_INTERPRETER, SCRIPT))]
    if peers:
        subjects.append(Subject("torchmonarch", Role.PEER, partial(actors.measure, peers, SCRIPT)))
    return Section("Across hosts", ROWS, [*subjects, Subject("Bare CURVE", Role.LIMIT, measure_curve)], NOTES)


def measure_curve() -> Figures:
    public, secret = zmq.curve_keypair()
    with zmq.Context() as context, context.socket(zmq.REQ) as sender:
        sender.curve_server, sender.curve_secretkey = True, secret
        port = sender.bind_to_random_port("tcp://127.0.0.1")
        receiver = multiprocessing.get_context("spawn").Process(target=_receive, args=(port, public))
        receiver.start()
        seconds, data = [], b"x" * BULK_BYTES
        for _ in range(SAMPLES):
            began = time.perf_counter()
            sender.send(data, copy=False)
            sender.recv()
            seconds.append(time.perf_counter() - began)
        receiver.join()
    return dict.fromkeys(["to_host", "between_hosts"], median(seconds[2:]))


def _receive(port: int, server_key: bytes) -> None:
    with zmq.Context() as context, context.socket(zmq.REP) as receiver:
        receiver.curve_publickey, receiver.curve_secretkey = zmq.curve_keypair()
        receiver.curve_serverkey = server_key
        receiver.connect(f"tcp://127.0.0.1:{port}")
        for _ in range(SAMPLES):
            receiver.recv(copy=False)
            receiver.send(b"")
