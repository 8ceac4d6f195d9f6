"""Accelerate and `transformers.Trainer`, used as their own manuals say, on a tiny GPT-2 that is made from a config."""

import contextlib
import json
import random

import pytest
import torch

import monarch_kernel
from monarch_kernel import RemoteError
from tests.support import lines_of, wait_until

COMMON = """
import os
from accelerate import Accelerator, DataLoaderConfiguration
from transformers import GPT2Config, GPT2LMHeadModel
from monarch.replicas import copy_replica
from tests.collectives.workload import plant, point

config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
config.loss_type = "ForCausalLM"
rows = torch.randint(32, (15, 8), generator=torch.Generator().manual_seed(0))
rows[:, 0] = torch.arange(15)
data = [{"input_ids": row, "labels": row} for row in rows]

def state_of(model, optimizer, scheduler):
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return [each.tolist() for each in (*model.parameters(), *moments)], scheduler.get_last_lr()
"""

ACCELERATE = """
accelerator = Accelerator(
    gradient_accumulation_steps=2, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

def epoch():
    seen, synced = [], []
    for batch in loader:
        with accelerator.accumulate(model):
            point("before forward")
            accelerator.backward(model(**batch).loss)
            point("before step")
            optimizer.step()
            point("before scheduler")
            scheduler.step()
            optimizer.zero_grad()
            synced.append(accelerator.sync_gradients)
            point("after step")
        seen += batch["input_ids"][:, 0].tolist()
    return seen, synced
"""

TRAINER = """
from transformers import Trainer, TrainerCallback, TrainingArguments

class Points(TrainerCallback):
    def on_step_begin(self, *args, **kwargs): point("before forward")
    def on_pre_optimizer_step(self, *args, **kwargs): point("before step")
    def on_optimizer_step(self, *args, **kwargs): point("before scheduler")
    def on_step_end(self, *args, **kwargs): point("after step")

def new_trainer(folder, **options):
    settings = dict(max_steps=4, per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=0.01)
    arguments = TrainingArguments(folder, **settings | {"save_strategy": "no"} | options)
    torch.manual_seed(rank)
    return Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data, callbacks=[Points()])

def trained():
    return state_of(trainer.model, trainer.optimizer, trainer.lr_scheduler)
"""

POINTS = ["before forward", "before step", "before scheduler", "after step"]


@contextlib.contextmanager
def two_ranks_on_the_cpu(name, **options):
    no_gpus = {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() else {}  # It costs a fork server.
    mesh = monarch_kernel.start(2, name=name, env=no_gpus, **options)
    try:
        yield mesh
    finally:
        mesh.stop()


@pytest.fixture(scope="module")
def shared_mesh(private_folders):
    with two_ranks_on_the_cpu("hugging-face") as mesh:
        mesh.run(COMMON + TRAINER, out=True)  # The first pull opens sockets, which last as long as the mesh.
        yield mesh


@pytest.fixture
def mesh(shared_mesh, tmp_path):
    shared_mesh.run(f"plant(None, None); folder = {str(tmp_path)!r}")
    return shared_mesh


def agreed(mesh, code):
    first, second = mesh.run(code, out=True).values()
    assert first == second
    return first


def fail_at(mesh, code, where, skip, rank=1):
    mesh.run(f"plant('raise', {where!r}, {skip})", ranks=rank)
    with pytest.raises(RemoteError, match=f"planted at {where}") as caught:
        mesh.run(code)
    assert "could not be recovered" not in caught.value.report
    return caught.value.report


def stop(mesh, code, once):
    mesh.run(code, background=True)
    wait_until(lambda: set(mesh.peek(once).values()) == {"True"})
    assert mesh.interrupt().startswith("The cell was stopped")


def check_accelerate_goes_on(mesh):
    agreed(mesh, "state_of(model, optimizer, scheduler)")
    (first, synced), (second, also_synced) = mesh.run("epoch()", out=True).values()
    assert synced == also_synced
    assert set(first + second) == set(range(15)), "the ranks shuffle alike, and so share out all the data"
    agreed(mesh, "state_of(model, optimizer, scheduler)")


def test_accelerate_joins_the_ranks_without_being_told_of_the_cpu(mesh, capsys):
    script = """
with accelerator.main_process_first():
    was_there = os.path.exists(f"{folder}/cache")
    open(f"{folder}/cache", "w").close()
epoch()
gathered = [each for batch in loader for each in accelerator.gather_for_metrics(batch["input_ids"][:, 0]).tolist()]
accelerator.save_state(folder)
accelerator.wait_for_everyone()
accelerator.print("saved")
accelerator.end_training()
"""
    for _ in range(2):
        mesh.run(ACCELERATE + script)
        assert sorted(agreed(mesh, "gathered")) == list(range(15))
        assert capsys.readouterr().out == "[0] saved\n"
        assert mesh.pull("was_there").values() == [False, True]
        mesh.run("os.remove(f'{folder}/cache')", ranks=0)
    saved = agreed(mesh, "state_of(model, optimizer, scheduler)")
    assert agreed(mesh, "epoch(); state_of(model, optimizer, scheduler)") != saved
    assert agreed(mesh, "accelerator.load_state(folder); state_of(model, optimizer, scheduler)") == saved


def test_with_no_process_group_each_rank_has_accelerate_to_itself():
    with two_ranks_on_the_cpu("alone", backend="none") as mesh:
        assert agreed(mesh, "import accelerate; accelerate.PartialState().num_processes") == 1


@pytest.mark.parametrize("where", POINTS)
def test_an_accelerate_loop_goes_on_after_one_rank_raises(mesh, where):
    mesh.run(ACCELERATE)
    for skip in (0, 3):  # Within an accumulation, and in an epoch's last batch.
        report = fail_at(mesh, "epoch(); epoch()", where, skip)
        assert ("copied from rank 0" in report) == (skip == 3 and where in ("before step", "before scheduler"))
        check_accelerate_goes_on(mesh)


def test_ranks_that_end_at_different_batches_of_an_accumulation_begin_it_again(mesh):
    mesh.run(ACCELERATE + "accelerator.gradient_accumulation_steps = 4")
    mesh.run("plant('raise', 'before step', 0)", ranks=0)
    fail_at(mesh, "epoch()", "before step", 1)
    mesh.run("batch = next(iter(loader)); model(**batch).loss.mul(0).backward()")
    assert agreed(mesh, "any(each.grad.any() for each in model.parameters())") is False
    assert agreed(mesh, "epoch()[1]") == [False, False, False, True]


def test_an_accelerate_loop_goes_on_after_stop(mesh):
    mesh.run(ACCELERATE)
    for _ in range(4):
        stop(mesh, "while True: epoch()", once=f"loader.iteration > {agreed(mesh, 'loader.iteration')}")
        check_accelerate_goes_on(mesh)


def test_a_replaced_rank_takes_a_copy_through_accelerates_wrappers():
    with two_ranks_on_the_cpu("replaced") as mesh:
        mesh.run(COMMON + ACCELERATE, setup=True)
        before = agreed(mesh, "epoch(); state_of(model, optimizer, scheduler)")
        mesh.restart(ranks=1)
        with pytest.raises(RemoteError, match="OutOfStep"):
            mesh.run("epoch()")
        mesh.run("copy_replica(model, optimizer, source=0)")
        assert agreed(mesh, "state_of(model, optimizer, scheduler)") == before
        check_accelerate_goes_on(mesh)


def test_trainer_shares_out_the_data_and_only_rank_0_reports(mesh, tmp_path, capsys):
    options = "save_strategy='steps', save_steps=2, eval_strategy='steps', eval_steps=2, logging_steps=2"
    results = []
    for _ in range(2):
        results.append(agreed(mesh, f"trainer = new_trainer(folder, {options}); trainer.train(); trained()"))
        out, err = capsys.readouterr()
        assert sum("'eval_loss'" in line for line in lines_of(out, 0)) == 2
        assert not lines_of(out, 1)
        assert [line for line in lines_of(err, 0) if "4/4" in line and line.startswith("100%")]
    assert results[0] == results[1]
    assert json.loads((tmp_path / "checkpoint-4/trainer_state.json").read_text())["epoch"] == 2
    resume = f"trainer = new_trainer(folder, {options}); trainer.train(folder + '/checkpoint-2'); trained()"
    assert agreed(mesh, resume) == results[0]


@pytest.mark.parametrize("where", POINTS)
def test_trainer_trains_again_after_one_rank_raises(mesh, where):
    mesh.run("trainer = new_trainer(folder)")
    for rank in (0, 1):
        fail_at(mesh, "trainer.train()", where, 1, rank)
        agreed(mesh, "trained()")
    agreed(mesh, "trainer.train(); trained()")


def test_trainer_trains_again_after_stop(mesh):
    mesh.run("trainer = new_trainer(folder, max_steps=10**6, eval_strategy='steps', eval_steps=2)")
    moments = random.Random(0)
    for _ in range(4):
        mesh.run("trainer.state.global_step = 0")
        stop(mesh, "trainer.train()", once=f"trainer.state.global_step > {moments.randrange(5)}")
        agreed(mesh, "trained()")
    agreed(mesh, "trainer.args.max_steps = 4; trainer.train(); trained()")


@pytest.mark.gpu
def test_trainer_and_accelerate_go_on_after_a_failure_on_a_gpu(start, tmp_path):
    mesh = start(1, name="gpu")
    mesh.run(COMMON + TRAINER + ACCELERATE)
    fail_at(mesh, "epoch()", "before step", 1, rank=0)
    assert sorted(mesh.run("epoch()[0]", ranks=0, out=True)) == list(range(15))
    mesh.run(f"trainer = new_trainer({str(tmp_path)!r}, fp16=True)")
    fail_at(mesh, "trainer.train()", "before scheduler", 1, rank=0)
    assert mesh.run("trainer.train().global_step, trainer.model.device.type", ranks=0, out=True) == (4, "cuda")


@pytest.mark.gpu
def test_accelerate_stays_on_the_cpu_with_more_ranks_than_gpus(start):
    mesh = start(size := torch.cuda.device_count() + 1, name="few")
    mesh.run("import accelerate; accelerator = accelerate.Accelerator(); accelerator.prepare(torch.nn.Linear(2, 2))")
    assert set(mesh.run("accelerator.device.type, accelerator.num_processes", out=True).values()) == {("cpu", size)}
