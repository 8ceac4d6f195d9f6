"""How far a GPU has got with the optimizer steps that were issued to it.

Aborting NCCL ends every collective that is still queued, even one that all ranks have issued, and the steps behind it
then run on garbage. The GPU writes its progress into the host's memory, since a CUDA call could block just then.
"""

import time
import weakref

import torch

_CATCH_UP_SECONDS = 1.0
_POLL_SECONDS = 0.002


class Beacon:
    """Follows one optimizer."""

    def __init__(self, device: torch.device) -> None:
        self.issued = 0
        self.reached_at_abort: int | None = None
        self._sent = torch.zeros((), dtype=torch.int64, device=device)
        self._received = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=self._sent.is_cuda)
        self.reached = self._received.numpy()

    def follow_step(self) -> None:
        if not (self._sent.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._received.copy_(self._sent.fill_(self.issued + 1), non_blocking=True)
            self.issued += 1

    def is_spoiled(self) -> bool:
        """It waits for the GPU, or for an abort."""
        if self.reached_at_abort is None and self.reached < self.issued:
            torch.cuda.synchronize(self._sent.device)
        return self.reached_at_abort is not None and self.reached_at_abort < self.issued


class Backlog:
    def __init__(self) -> None:
        self._beacons: weakref.WeakKeyDictionary[torch.optim.Optimizer, Beacon] = weakref.WeakKeyDictionary()
        self._has_aborted = False

    def follow_step(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        if (beacon := self._beacons.get(optimizer)) is None:
            beacon = self._beacons[optimizer] = Beacon(device)
            if self._has_aborted:
                beacon.reached_at_abort = 0
        beacon.follow_step()

    def is_spoiled(self, optimizer: torch.optim.Optimizer) -> bool:
        return optimizer in self._beacons and self._beacons[optimizer].is_spoiled()

    def prepare_for_abort(self) -> None:
        """Give the steps so far a moment to finish. Those that have not, and all later ones, count as spoiled."""
        if self._has_aborted:
            return
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        for beacon in self._beacons.copy().values():
            while beacon.reached < beacon.issued and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        self._has_aborted = True
        for beacon in self._beacons.copy().values():
            beacon.reached_at_abort = int(beacon.reached)

    def start_afresh(self) -> None:
        self._beacons.clear()
        self._has_aborted = False
