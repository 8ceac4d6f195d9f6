"""torch's private API, as the pinned version has it. The other tests here show what the hooks do."""

import inspect
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.fsdp import _fully_shard
from torch.nn.parallel import DistributedDataParallel

from monarch.collectives import c10d_hooks, group, model_hooks


def test_the_hooks_that_recovery_needs_exist():
    assert c10d_hooks.has(*c10d_hooks.COUNTING, *c10d_hooks.SWAPPING)
    assert model_hooks.can_reset(object.__new__(DistributedDataParallel))
    assert model_hooks.can_reset(torch.nn.Module())
    assert not c10d_hooks.has("c10d.ProcessGroup.no_such_hook")


@pytest.mark.parametrize("module", [c10d_hooks, model_hooks])
def test_torch_still_has_each_private_name(module):
    sources = [Path(distributed_c10d.__file__), Path(inspect.getfile(DistributedDataParallel))]
    sources += [Path(inspect.getfile(kind)) for kind in (torch.amp.GradScaler, torch.optim.Optimizer)]
    sources += [
        *Path(_fully_shard.__file__).parent.parent.rglob("*.py"),
        Path(torch.__file__).parent / "_C/_distributed_c10d.pyi",
    ]
    known = set(re.findall(r"\w+", "".join(path.read_text() for path in sources)))
    known.update(dir(dist.ProcessGroupGloo), dir(dist.ProcessGroupGloo._Options))
    used = set(re.findall(r"[.\"](_[A-Za-z]\w+)", inspect.getsource(module)))
    assert len(used) > 10
    assert used <= known


def test_every_operation_of_a_group_is_tracked():
    operations = {name for name, member in vars(dist.ProcessGroup).items() if "c10d::Work" in (member.__doc__ or "")}
    assert len(operations) > 15
    assert operations - {"_end_coalescing", "reconfigure"} <= vars(group.GlooGroup).keys()


@pytest.mark.parametrize("name", ["init_process_group", "destroy_process_group", "split_group", "shrink_group"])
def test_replacing_a_function_reaches_every_module_of_torch_that_holds_it(name):
    original, stand_in = getattr(distributed_c10d, name), lambda: None
    c10d_hooks.replace_function(name, stand_in)
    try:
        modules = [each for key, each in sys.modules.copy().items() if key.startswith("torch.distributed")]
        assert {vars(each)[name] for each in modules if name in vars(each)} == {stand_in}
    finally:
        c10d_hooks.replace_function(name, original)
