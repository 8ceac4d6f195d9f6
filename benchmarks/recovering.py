"""Failures during DDP training, timed inside the kernel whose cell fails. The ranks have `workload` imported."""

import os
import signal
import threading
import time

import monarch_kernel
from benchmarks.model import BenchmarkError

_RAISE = """
def fail():
    global failed_at
    if rank == 1:
        failed_at = time.monotonic()
        raise ArithmeticError("planted")

workload("transformer").step()
workload("transformer").step(before_backward=fail)
"""
_TRAIN = 'while True: workload("transformer").step()'


def after_raise() -> float:
    mesh = monarch_kernel.current()
    try:
        mesh.run(_RAISE)
    except monarch_kernel.RemoteError as error:
        ended_at = time.monotonic()
        if "waited in all_reduce" not in error.report:
            raise
    else:
        raise BenchmarkError("the cell did not fail")
    _require_training_goes_on(mesh)
    failed_at: float = mesh.pull("failed_at", ranks=1)  # All processes of a host share the clock.
    return ended_at - failed_at


def after_stop(training_seconds: float) -> float:
    mesh, pressed_at = monarch_kernel.current(), []

    def press_stop() -> None:
        pressed_at.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)  # As Jupyter does.

    threading.Timer(training_seconds, press_stop).start()
    try:
        mesh.run(_TRAIN)
    except KeyboardInterrupt:
        ended_at = time.monotonic()
    _require_training_goes_on(mesh)
    return ended_at - pressed_at[0]


def _require_training_goes_on(mesh: monarch_kernel.Mesh) -> None:
    agreed = mesh.run('workload("transformer").step(); workload("transformer").replicas_agree()', out=True)
    if not all(agreed.values()):
        raise BenchmarkError("the replicas differ after the recovery")
