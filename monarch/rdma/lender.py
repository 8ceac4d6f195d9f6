"""The owner's side: the buffers of one process, which it serves without any actor's help.

A process that copies directly first takes a loan. That gives it the memory's present address, and keeps the
memory from being freed, even by `drop`, until the loan is returned.
"""

import functools
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

lazy from torch.multiprocessing.reductions import reduce_tensor

from monarch.rdma.region import Region
from monarch.runtime import future as futures
from monarch.runtime.context import current_owner
from monarch.runtime.future import Future
from monarch.runtime.node import Node, Sink
from monarch.runtime.per_node import PerNode
from monarch.runtime.port import Port
from monarch.runtime.serialize import Payload

LEND, GIVE_BACK, SHARE, READ, WRITE, DROP = "lend", "give_back", "share", "read", "write", "drop"


class _Loan(NamedTuple):
    regions: dict[int, Region]
    returned: Future[None]


class Lender(Sink):
    """Its port takes a port for the answer, with the name of a method and its arguments."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._regions: dict[int, Region] = {}
        self._disown: dict[int, Callable[[], object]] = {}
        self._loans: dict[tuple[str, int], _Loan] = {}
        self._lock = threading.Lock()
        self.port: Port[tuple[Port[Any], Any]] = Port(node.address, node.add_sink(self))

    def add(self, region: Region) -> int:
        """The region is held until it is dropped, or until the calling actor ends."""
        key, owned = self._node.new_id(), current_owner().others
        self._regions[key], self._disown[key] = region, lambda: owned.pop((self, key), None)
        owned[self, key] = lambda _: self._drop(key)
        return key

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        answer, (request, *arguments) = payload.load()  # Plain values, which run no user code.
        try:
            getattr(self, f"on_{request}")(answer, *arguments)
        except RuntimeError as error:
            answer.exception(error)

    def proc_ended(self, address: str, reason: str) -> None:
        for borrower, loan_id in list(self._loans):
            if borrower == address:
                self._end_loan(borrower, loan_id)

    def on_lend(self, answer: Port[Any], loan_id: int, keys: Sequence[int]) -> None:
        self._node.watch(answer.address)
        with self._lock:
            regions = {key: self.find(key) for key in keys}
            self._loans[answer.address, loan_id] = _Loan(regions, futures.pending())
        answer.send((os.getpid(), {key: region.address() for key, region in regions.items()}))

    def on_share(self, answer: Port[Any], key: int) -> None:
        region = self.find(key)
        _answer_in_thread(answer, lambda: _share(region.on_gpu()))

    def on_give_back(self, answer: Port[Any], loan_id: int) -> None:
        self._end_loan(answer.address, loan_id)

    def on_read(self, answer: Port[Any], key: int) -> None:
        region = self.find(key)
        _answer_in_thread(answer, lambda: pickle.PickleBuffer(region.read()))

    def on_write(self, answer: Port[Any], key: int, data: memoryview) -> None:
        _answer_in_thread(answer, functools.partial(self.find(key).write, data))

    def on_drop(self, answer: Port[Any], key: int) -> None:
        self._drop(key).when_done(lambda: answer.send(None))

    def find(self, key: int) -> Region:
        if (region := self._regions.get(key)) is None:
            raise RuntimeError("This RDMABuffer has been dropped, or the actor that made it has ended.")
        return region

    def _end_loan(self, borrower: str, loan_id: int) -> None:
        if loan := self._loans.pop((borrower, loan_id), None):
            futures.settle(loan.returned, lambda: None)

    def _drop(self, key: int) -> Future[None]:
        """Done when the transfers that have already begun are."""
        with self._lock:
            if self._regions.pop(key, None):
                self._disown.pop(key)()
            return futures.all_done([loan.returned for loan in list(self._loans.values()) if key in loan.regions])


def _share(tensor: Any) -> Any:
    """A function, with its arguments, that maps a CUDA tensor into another process of this host."""
    return reduce_tensor(tensor)


def _answer_in_thread(answer: Port[Any], work: Callable[[], object]) -> None:
    def run() -> None:
        try:
            answer.send(work())
        except (RuntimeError, MemoryError, OSError) as error:
            answer.exception(error)

    threading.Thread(target=run, name="monarch-rdma", daemon=True).start()


local_lender = PerNode(Lender)
