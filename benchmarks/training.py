"""The DDP training that the safety section times, on a mesh and under torchrun alike.

Under torchrun, rank 0 reads the name of a workload from each line of stdin, and answers with a line of JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import cache

import torch
import torch.distributed as dist
from torch import nn


class Workload:
    def __init__(self, build: Callable[[], nn.Module], batch_shape: tuple[int, ...], steps_per_burst: int) -> None:
        torch.manual_seed(0)
        self._model = nn.parallel.DistributedDataParallel(build())
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-4)
        self._batch = torch.randn(batch_shape, generator=torch.Generator().manual_seed(dist.get_rank()))
        self._steps_per_burst = steps_per_burst

    def step(self, before_backward: Callable[[], None] = lambda: None) -> float:
        self._optimizer.zero_grad()
        loss = nn.functional.mse_loss(self._model(self._batch), self._batch.flip(-1))
        before_backward()
        loss.backward()
        self._optimizer.step()
        return loss.item()

    def burst(self) -> tuple[float, float]:
        """The seconds for each step, and the last loss."""
        dist.barrier()
        began = time.perf_counter()
        losses = [self.step() for _ in range(self._steps_per_burst)]
        dist.barrier()
        return (time.perf_counter() - began) / len(losses), losses[-1]

    def replicas_agree(self) -> bool:
        weights = nn.utils.parameters_to_vector(self._model.parameters()).detach()
        first = weights.clone()
        dist.broadcast(first, 0)
        return torch.equal(weights, first)


def _transformer() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(2))
    return nn.Sequential(*layers)


@cache
def workload(name: str) -> Workload:
    if name == "transformer":
        return Workload(_transformer, (4, 64, 256), steps_per_burst=4)
    return Workload(lambda: nn.Linear(8, 8), (4, 8), steps_per_burst=25)


def main() -> None:
    dist.init_process_group("gloo")
    while True:
        request = [sys.stdin.readline().strip() if dist.get_rank() == 0 else ""]
        dist.broadcast_object_list(request)
        if not request[0]:
            break
        result = workload(request[0]).burst()
        if dist.get_rank() == 0:
            print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
