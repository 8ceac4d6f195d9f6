"""Raises, Stops and kills at random points of DDP and FSDP2 training, each followed by a checked step.

python -m tests.collectives.chaos --rounds 500 --seed 1
"""

import argparse
import contextlib
import os
import random
import signal
import time
from collections import Counter

import monarch_kernel
from monarch_kernel import RemoteError

RANKS = 4
TOLERANCE = 1e-12
SETUP = """
from tests.collectives.workload import Trainer, plant
from monarch.replicas import copy_replica
ddp, fsdp = Trainer("ddp"), Trainer("fsdp")
"""


def check(mesh, trainer):
    """The next step's gradients match one process's, and the ranks agree on all state. Returns the error."""
    errors, states = zip(*mesh.run(f"{trainer}.check()", out=True).values(), strict=True)
    assert max(errors) < TOLERANCE
    assert len(set(states)) == 1
    return max(errors)


def strike(mesh, rng, trainer, fault):
    """Returns the failure's report."""
    size = mesh.extent.nelements
    victim = rng.randrange(size)
    if fault in ("stop", "kill from outside"):
        pid = mesh.run("__import__('os').getpid()", ranks=victim, out=True)
        mesh.run(f"{trainer}.train(10**9)", background=True)
        time.sleep(rng.uniform(0, 0.2))  # Not a wait for anything: it picks the moment.
        if fault == "stop":
            return mesh.interrupt()
        os.kill(pid, signal.SIGKILL)
    else:
        victims = {"raise on all": None, "raise on two": rng.sample(range(size), 2)}.get(fault, victim)
        mesh.run(f"plant({fault.split()[0]!r}, None, {rng.randrange(36)})", ranks=victims)
        mesh.run(f"{trainer}.train(4)", background=True)
    try:
        mesh.wait()
    except RemoteError as error:
        if "kill" in fault:
            mesh.restart(ranks=victim)
            survivor = (victim + 1) % size
            for guarded in ("ddp", "fsdp"):
                assert is_guarded(mesh, guarded)
            mesh.run(f"copy_replica(ddp.model, ddp.optimizer, source={survivor})")
            reload(mesh, "fsdp")
        return error.report
    raise AssertionError("the cell should have failed")


def is_guarded(mesh, trainer):
    try:
        mesh.run(f"with torch.no_grad(): {trainer}.model(torch.zeros(1, 16, dtype=torch.float64, device=device))")
    except RemoteError as error:
        assert "OutOfStep" in error.report, error.report
        assert len(error.ranks) == mesh.extent.nelements
        return True
    return False


def reload(mesh, trainer):
    mesh.run(f"{trainer}.load(saved)")


def run(mesh, rounds, seed):
    """Returns how many rounds of each kind ended in each way, and the largest error in a gradient."""
    rng, tally, worst = random.Random(seed), Counter(), 0.0
    mesh.run(SETUP, setup=True)
    mesh.run("saved = {name: value.clone() for name, value in ddp.net.state_dict().items()}", setup=True)
    faults = ["raise", "raise", "raise on two", "raise on all", "stop", "stop", "kill", "kill from outside"]
    for _ in range(rounds):
        trainer, fault = rng.choice(["ddp", "fsdp"]), rng.choice(faults)
        report = strike(mesh, rng, trainer, fault)
        ending = "replaced" if "kill" in fault else "copied" if "were copied" in report else "went on"
        if "out of step" in report:
            assert trainer == "fsdp", report
            assert is_guarded(mesh, trainer)
            reload(mesh, trainer)
            ending = "guarded"
        mesh.run("plant(None, None)")
        worst = max(worst, check(mesh, trainer))
        tally[trainer, fault.split()[0], ending] += 1
    return tally, worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with open(os.devnull, "w") as quiet, contextlib.redirect_stderr(quiet):
        tally, worst = run(monarch_kernel.start(RANKS, backend="gloo"), options.rounds, options.seed)
    for key, count in sorted(tally.items()):
        print(*key, count, sep="\t")
    print(f"largest error in a gradient: {worst:.1e}")


if __name__ == "__main__":
    main()
