"""A small model in training, for the ranks to import. Faults can be planted at any of its `point`s."""

import copy
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

_fault = None


def plant(kind, where, skip=0):
    """Make this rank raise or die, at a point with this name (or any, for None), after passing `skip` of them."""
    global _fault
    _fault = kind and [kind, where, skip]


def point(name):
    global _fault
    if _fault and _fault[1] in (None, name):
        _fault[2] -= 1
        if _fault[2] < 0:
            kind, _fault = _fault[0], None
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ArithmeticError(f"planted at {name}")


class Net(nn.Module):
    def __init__(self, has_points=True):
        super().__init__()
        self.has_points = has_points
        self.layers = nn.ModuleList(nn.Linear(16, 16, dtype=torch.float64) for _ in range(4))
        self.register_buffer("offset", torch.zeros(16, dtype=torch.float64))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh() + self.offset
            if self.has_points:
                point("forward")
                if x.requires_grad:
                    x.register_hook(lambda _: point("backward"))
        return x.square().mean()


def device_type():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def batch(rank, step):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(4, 16, dtype=torch.float64, generator=generator).to(device_type())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Trainer:
    def __init__(self, kind, **options):
        torch.manual_seed(0)
        self.net, self.rank, self.size = Net().to(device_type()), dist.get_rank(), dist.get_world_size()
        if kind == "ddp":
            self.model = DistributedDataParallel(self.net, **{"bucket_cap_mb": 0.002, **options})
        else:
            shape = (2, self.size // 2) if kind == "hsdp" else (self.size,)
            mesh = init_device_mesh(device_type(), shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
            for layer in self.net.layers:
                fully_shard(layer, mesh=mesh)
            self.model = fully_shard(self.net, mesh=mesh)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9999)

    def train(self, steps):
        for step in range(steps):
            loss = self.model(batch(self.rank, step))
            point("loss")
            loss.backward()
            point("step")
            self.optimizer.step()
            point("scheduler")
            self.scheduler.step()
            point("zero_grad")
            self.optimizer.zero_grad()

    def checkpoint(self):
        return {name: whole(value).clone() for name, value in self.net.state_dict().items()}

    def load(self, weights):
        """As from a checkpoint of the weights, with a new optimizer."""
        own = self.net.state_dict()
        for name, value in own.items():
            is_sharded = isinstance(value, DTensor)
            own[name] = (
                distribute_tensor(weights[name], value.device_mesh, value.placements) if is_sharded else weights[name]
            )
        self.net.load_state_dict(own)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9999)

    def check(self):
        """Take a step. Returns its gradients' distance from one process's, and what must be equal on all ranks."""
        reference = Net(has_points=False).to(device_type())
        reference.load_state_dict(copy.deepcopy(self.checkpoint()))
        (sum(reference(batch(rank, 77)) for rank in range(self.size)) / self.size).backward()
        self.optimizer.zero_grad()
        self.model(batch(self.rank, 77)).backward()
        pairs = zip(self.net.parameters(), reference.parameters(), strict=True)
        error = max((whole(ours.grad) - theirs.grad).abs().max().item() for ours, theirs in pairs)
        self.optimizer.step()
        self.optimizer.zero_grad()
        states = [self.optimizer.state[each] for each in self.net.parameters()]
        return error, (
            tuple(whole(each).sum().item() for each in self.net.parameters()),
            tuple((state["step"].item(), whole(state["exp_avg"]).sum().item()) for state in states),
            self.scheduler.last_epoch,
            self.optimizer.param_groups[0]["lr"],
        )
