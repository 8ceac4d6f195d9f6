import asyncio
import os
import socket

import pytest
import torch
import torch.distributed as dist

from monarch.actor import Actor, ActorError, endpoint
from monarch.spmd import SPMDActor, setup_torch_elastic_env, setup_torch_elastic_env_async

SCRIPT = """
import os, sys
import torch, torch.distributed as dist
import beside

if __name__ == "__main__":
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    with open(f"{sys.argv[1]}.{os.environ['RANK']}", "w") as file:
        file.write(str(total.item()))
    dist.destroy_process_group()
    sys.exit(int(sys.argv[2]))
"""


class Runner(Actor):
    @endpoint
    def run(self, function):
        return function()


def test_procs_get_torchruns_variables_and_can_form_a_group(spawn_procs):
    def add_up():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total)
        return total.item()

    procs = spawn_procs(hosts=2, gpus=2)
    runners = procs.spawn("runners", Runner)
    setup_torch_elastic_env(procs)
    variables = runners.run.call(lambda: dict(os.environ)).get().item(hosts=1, gpus=0)
    expected = {"RANK": 2, "ROLE_RANK": 2, "WORLD_SIZE": 4, "ROLE_WORLD_SIZE": 4, "LOCAL_RANK": 0, "GROUP_RANK": 1}
    expected |= {"LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 2, "ROLE_NAME": "rank", "MASTER_ADDR": socket.gethostname()}
    assert {name: variables[name] for name in expected} == {name: str(value) for name, value in expected.items()}

    asyncio.run(setup_torch_elastic_env_async(procs, "127.0.0.1", int(variables["MASTER_PORT"])))
    assert runners.run.call(add_up).get().values() == [6] * 4
    with pytest.raises(AssertionError, match="both"):
        setup_torch_elastic_env(procs, master_port=1234)


def test_main_runs_a_script_or_a_module(spawn_procs, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("import os\nos.environ['GLOO_SOCKET_IFNAME'] = 'lo'")
    procs = spawn_procs(gpus=2)
    workers = procs.spawn("workers", SPMDActor)

    def main(*arguments):
        _, port = workers.slice(gpus=0).get_host_port.call_one(None).get()
        return workers.main.call("127.0.0.1", port, list(arguments)).get().values()

    assert main(str(tmp_path / "train.py"), str(tmp_path / "script"), "0") == [True, True]
    procs.spawn("runner", Runner).run.call(lambda: os.chdir(tmp_path)).get()
    with pytest.raises(ActorError, match="train exited with 3"):
        main("-m", "train", "module", "3")
    assert [(tmp_path / f"{name}.{rank}").read_text() for name in ("script", "module") for rank in (0, 1)] == ["3"] * 4
    with pytest.raises(ActorError, match="ValueError"):
        main()
