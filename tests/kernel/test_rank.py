"""What a rank is, through the Python API."""

import os
import socket
import sys

import psutil
import pytest

from monarch.actor import Actor, endpoint
from monarch_kernel import MonarchError, RemoteError, current
from tests.support import lines_of, wait_until

TORCHRUN_SCRIPT = """
import argparse, os, sys
import torch
import torch.distributed as dist

def main():
    global total
    argparse.ArgumentParser().parse_args()
    dist.init_process_group("gloo")
    total = torch.tensor(int(os.environ["RANK"]))
    dist.all_reduce(total, group=dist.new_group())
    dist.destroy_process_group()
    assert not dist.is_initialized()

if __name__ == "__main__":
    sys.exit(main())
"""


def values(mesh, code, **options):
    return mesh.run(code, out=True, **options).values()


def test_a_rank_starts_ready(start):
    mesh = start({"hosts": 2, "gpus": 2})
    assert current() is mesh
    assert values(mesh, "rank, world_size, local_rank, coords, device.type")[3] == (
        3,
        4,
        1,
        {"hosts": 1, "gpus": 1},
        "cpu",
    )
    environment = values(mesh, "import os; dict(os.environ)")[3]
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"]
    assert [environment[name] for name in names] == ["3", "4", "1", "2", "1", "127.0.0.1"]
    assert values(mesh, "import sys; os.getcwd(), sys.path") == [(os.getcwd(), sys.path)] * 4
    assert len(set(values(mesh, "torch.rand(1).item()"))) == 4
    assert values(mesh, "torch.get_num_threads()")[0] <= max(1, os.cpu_count() // 4)
    assert values(mesh, "x = torch.tensor(rank); dist.all_reduce(x); x.item()") == [6] * 4


def test_magics_shell_commands_and_await(start, capsys):
    mesh = start(2)
    mesh.run("import asyncio\nx = await asyncio.sleep(0, rank)\n!echo shell {x}\nlines = !echo 7\n%time y = 2")
    assert lines_of(capsys.readouterr().out, 1)[0] == "shell 1"
    assert values(mesh, "x, list(lines), y") == [(0, ["7"], 2), (1, ["7"], 2)]


@pytest.mark.parametrize("backend", ["auto", "none"])
def test_a_torchrun_script_runs_any_number_of_times(start, backend):
    mesh = start(3, backend=backend)
    assert values(mesh, "dist.is_initialized()") == [backend == "auto"] * 3
    for _ in range(3):
        mesh.run(TORCHRUN_SCRIPT)
        assert values(mesh, "total.item()") == [3] * 3
    assert values(mesh, "dist.all_reduce(total); total.item()") == [9] * 3


def test_init_with_another_world_is_refused(start):
    with pytest.raises(RemoteError, match="does not fit this process"):
        start(2).run("dist.init_process_group('gloo', rank=0, world_size=1)")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; sys.exit(0)\nx = 1", "SystemExit: 0"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("exit()", "does not exit"),
        ("%nosuchmagic", "nosuchmagic"),
        ("%%capture\n1 / 0", "ZeroDivisionError"),
        ("%timeit -n 1 -r 1 1 / 0", "ZeroDivisionError"),
        ("def f(:", "SyntaxError"),
        ("  x = 1\n y = 2", "IndentationError"),
        ("import threading; raise ValueError(threading.Lock())", "ValueError: <unlocked"),
        ("raise ExceptionGroup('several', [KeyError(1)])", "several"),
        ("class Odd(Exception):\n  def __str__(self): 1 / 0\n  def __bool__(self): return False\nraise Odd", "Odd"),
        ("def f(): f()\nf()", "RecursionError"),
    ],
)
def test_a_cell_that_does_not_reach_its_end_fails(start, code, message):
    mesh = start(2)
    with pytest.raises(RemoteError, match=message) as caught:
        mesh.run(code)
    assert caught.value.ranks == [0, 1]
    assert "monarch_kernel" not in caught.value.report
    assert "IPython/" not in caught.value.report
    assert values(mesh, "rank") == [0, 1]


def test_output_is_whole_and_comes_before_the_reply(start, capsys):
    mesh = start(3)
    for turn in range(300):
        mesh.run(
            f"import ctypes, os, sys\nprint('all', {turn})\nos.write(1, b'fd %d\\n' % rank)\n"
            "ctypes.CDLL(None).printf(b'c\\nno newline'); print(rank // 2, file=sys.stderr)"
        )
        out, err = capsys.readouterr()
        for rank in range(3):
            assert lines_of(out, rank) == [f"all {turn}", f"fd {rank}", "c", "no newline"]
            assert lines_of(err, rank) == [str(rank // 2)]


@pytest.mark.parametrize("code", ["x", "def f(y): 1 / 0\nf(x)", "def f(y): return y\nf(x)"])
def test_nothing_keeps_a_tensor_alive_into_the_next_cell(start, code):
    mesh = start(2)
    mesh.run("import gc, weakref; gc.disable(); x = torch.ones(3); watch = weakref.ref(x)")
    try:
        mesh.run(code)
    except RemoteError as error:
        assert "ZeroDivisionError" in error.report
    assert values(mesh, "del x; watch() is None") == [True, True]


def test_a_data_loader_with_workers_over_a_dataset_from_a_cell(start):
    code = """
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return index * index + rank
sum(batch.sum().item() for batch in torch.utils.data.DataLoader(Squares(), batch_size=2, num_workers=2))
"""
    assert values(start(2), code) == [140, 148]


def test_everything_listens_on_loopback_only(start):
    mesh = start(2)
    mesh.run("dist.barrier(dist.new_group())")
    server = psutil.Process(mesh.status()[0].pid).parent()
    connections = [each for process in server.children() for each in process.net_connections("inet")]
    listening = [each for each in connections if each.status == psutil.CONN_LISTEN]
    assert len(listening) >= 3
    assert {(each.family, each.laddr.ip) for each in listening} == {(socket.AF_INET, "127.0.0.1")}


def test_ranks_with_no_backend_connect_to_the_store_only_when_they_need_it(start):
    mesh = start(2, backend="none")
    connections = "len(__import__('psutil').Process().net_connections('tcp'))"
    assert values(mesh, connections) == [0, 0]
    mesh.run("dist.init_process_group('gloo'); total = torch.ones(1); dist.all_reduce(total)")
    assert values(mesh, f"total.item(), {connections} > 0") == [(2, True)] * 2


def test_variables_are_set_before_torch_is_imported(start):
    mesh = start(2, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    assert values(mesh, "dist.get_debug_level().name") == ["DETAIL"] * 2
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        mesh.run("1 / rank; dist.barrier()")
    assert values(mesh, "x = torch.ones(1); dist.all_reduce(x); x.item()") == [2, 2]


def test_actors_share_the_ranks_processes(start, capsys):
    class Pid(Actor):
        @endpoint
        def get(self):
            print("from an actor")
            return os.getpid()

    mesh = start(2)
    mesh.procs.spawn("pids", Pid)
    assert mesh.actors["pids"].get.call().get().values() == values(mesh, "import os; os.getpid()")
    printed = []
    wait_until(lambda: printed.append(capsys.readouterr().out) or lines_of("".join(printed), 1) == ["from an actor"])


def test_nccl_without_gpus_is_refused_and_leaves_nothing(start):
    with pytest.raises(MonarchError, match="NCCL needs a GPU for each rank"):
        start(64, backend="nccl", name="gpu")
    assert start(2, name="gpu").name == "gpu"


@pytest.mark.gpu
def test_ranks_get_gpus_after_the_kernel_has_used_cuda(start):
    import torch

    torch.ones(1, device="cuda").sum().item()
    mesh = start(1)
    assert mesh.info().backend == "nccl"
    mesh.run("x = torch.ones(2, device=device); dist.all_reduce(x)")
    assert mesh.pull("x", ranks=0).device.type == "cpu"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_in_new_interpreters_take_and_return_classes_from_a_cell(start, method):
    source = f"""
import collections
Sample = collections.namedtuple("Sample", "x")
offset = 10 * rank

class Data(torch.utils.data.Dataset):
    def __init__(self): self.rows = torch.arange(4)
    def __len__(self): return 4
    def __getitem__(self, at): return Sample(self.rows[at] + offset)

(batch,) = torch.utils.data.DataLoader(Data(), 4, num_workers=1, multiprocessing_context={method!r})
type(batch) is Sample, batch.x.tolist()"""
    assert start(2).run(source, ranks=1, out=True) == (True, [10, 11, 12, 13])
