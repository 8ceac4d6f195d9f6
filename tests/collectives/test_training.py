"""Models and optimizers after a failure: right, or refusing to go on."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch_kernel import RemoteError
from tests.collectives import chaos
from tests.collectives.chaos import check
from tests.support import wait_until

IMPORTS = "from tests.collectives.workload import Trainer, batch, plant, point\nfrom monarch.replicas import *"


@pytest.fixture
def mesh(start):
    mesh = start(4, backend="gloo")
    mesh.run(IMPORTS, setup=True)
    return mesh


def fails(mesh, code, **options):
    with pytest.raises(RemoteError) as caught:
        mesh.run(code, **options)
    return caught.value.report


def fail_at(mesh, where, skip, ranks=1):
    mesh.run(f"plant('raise', {where!r}, {skip})", ranks=ranks)
    report = fails(mesh, "t.train(3)")
    assert report.lower().count("traceback") == 1
    assert f"planted at {where}" in report
    return report


def test_chaos(start):
    tally, _ = chaos.run(start(chaos.RANKS, backend="gloo"), rounds=24, seed=3)
    assert {fault for _, fault, _ in tally} == {"raise", "stop", "kill"}


@pytest.mark.parametrize(
    "make",
    [
        "t = Trainer('ddp', find_unused_parameters=True)",
        "t = Trainer('ddp', gradient_as_bucket_view=True)",
        "t = Trainer('ddp', static_graph=True)",
        "t = Trainer('ddp'); t.model.register_comm_hook(None, hooks.default_hooks.allreduce_hook)",
        "t = Trainer('hsdp')",
    ],
)
def test_variants_go_on_after_failures_at_each_stage(mesh, make):
    mesh.run(f"import torch.distributed.algorithms.ddp_comm_hooks as hooks\n{make}")
    for where, skip, ranks in [("backward", 2, None), ("backward", 2, 1), ("forward", 6, 0), ("loss", 1, 3)]:
        fail_at(mesh, where, skip, ranks)
        check(mesh, "t")


@pytest.mark.parametrize(("where", "skip"), [("step", 0), ("step", 2), ("scheduler", 1)])
def test_a_missed_step_is_copied_from_a_rank_that_took_it(mesh, where, skip):
    mesh.run("t = Trainer('ddp')")
    report = fail_at(mesh, where, skip, ranks=0)
    assert "Rank 0 did not finish" in report
    assert "were copied from rank 1" in report
    assert mesh.run("t.scheduler.last_epoch", out=True).values() == [skip + 1] * 4
    check(mesh, "t")


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_whole_gradients_outlast_a_recovery(mesh, kind):
    mesh.run(f"t, twin = Trainer({kind!r}), Trainer({kind!r}); twin.train(1); t.model(batch(rank, 0)).backward()")
    fails(mesh, "1 / rank; dist.barrier()")
    mesh.run("t.optimizer.step()")
    same = "all(map(torch.equal, t.checkpoint().values(), twin.checkpoint().values()))"
    assert all(mesh.run(same, out=True).values())


@pytest.mark.parametrize(
    ("kind", "switch", "unfinished"),
    [
        ("ddp", "t.model.require_manual_backward_finalization = {}", ""),
        ("fsdp", "t.model.set_manual_backward_finalization({})", ""),
        ("fsdp", "t.model.set_manual_backward_finalization({})", "t.model.finalize_backward(async_op=True)"),
    ],
)
def test_a_backward_that_was_never_finalized_is_dropped(mesh, kind, switch, unfinished):
    backward = "t.model(batch(rank, 0)).backward()"
    mesh.run(f"t = Trainer({kind!r}); t.train(2); {switch.format(True)}")
    fails(mesh, f"{backward}\n{unfinished}\n1 / 0")
    assert "gradients are left from an iteration that failed" in fails(mesh, "t.optimizer.step()")
    mesh.run(f"{backward}; t.model.finalize_backward(); t.optimizer.step(); {switch.format(False)}")
    check(mesh, "t")


def test_gradients_of_a_failed_iteration_never_reach_a_step(mesh):
    mesh.run("t, twin = Trainer('ddp'), Trainer('ddp')")
    fail_at(mesh, "backward", 2)
    assert "gradients are left from an iteration that failed" in fails(mesh, "t.optimizer.step()")
    mesh.run("t.train(1); twin.train(1)")  # It clears its gradients only after the step.
    assert all(mesh.run("all(map(torch.equal, t.net.parameters(), twin.net.parameters()))", out=True).values())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        ("t = Trainer('fsdp')", "its state is sharded"),
        ("t = Trainer('ddp'); t.net.layers[0].bias.data += rank", "as if they were meant to"),
        ("t = Trainer('ddp'); t.optimizer.param_groups[0]['lr'] *= rank + 1", "as if they were meant to"),
        ("t = Trainer('ddp'); t.model.require_backward_grad_sync = False", "as if they were meant to"),
    ],
)
def test_without_a_right_copy_nothing_changes_and_the_next_use_raises(mesh, make, reason):
    mesh.run(make)
    assert reason in fail_at(mesh, "step", 0)
    assert mesh.run("len(t.optimizer.state)", out=True).values() == [8, 0, 8, 8]
    for use in ("t.model(batch(0, 0))", "t.optimizer.step()"):
        assert "OutOfStep: This model is out of step: rank 1 did not finish" in fails(mesh, use)
    mesh.run("trust(t.model, t.optimizer); t.train(1)")


def test_loading_a_checkpoint_ends_the_refusal_once_the_optimizer_is_loaded_too(mesh):
    mesh.run(
        "import copy; t = Trainer('ddp'); t.train(3)\nsaved = t.checkpoint(), copy.deepcopy(t.optimizer.state_dict())"
    )
    mesh.run("t = Trainer('ddp')", setup=True)
    mesh.run("t.train(3)")
    saved = mesh.pull("saved", ranks=0)
    mesh.restart(ranks=2)
    mesh.push(saved=saved)
    assert "rank 2 was replaced" in fails(mesh, "t.train(1)")
    assert mesh.pull("t.net", ranks=0).load_state_dict(saved[0])  # A guarded model can still be saved.
    assert "optimizer.step()" in fails(mesh, "t.net.load_state_dict(saved[0]); t.train(1)")
    mesh.run("t.optimizer.load_state_dict(saved[1]); t.scheduler.last_epoch = 3")
    check(mesh, "t")


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_backward_on_a_forward_from_before_the_recovery_raises(mesh, kind):
    mesh.run(f"t = Trainer({kind!r}); t.train(2); old, older = t.model(batch(rank, 0)), t.model(batch(rank, 1))")
    fails(mesh, "1 / rank; dist.barrier()")
    assert "from before the mesh recovered" in fails(mesh, "old.backward()")
    check(mesh, "t")
    fails(mesh, "older.backward()")
    check(mesh, "t")


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_typo_between_forward_and_backward_rebuilds_nothing(mesh, kind):
    identity = "id(dist.group.WORLD.tracked._inner), id(getattr(t.model, 'reducer', None))"
    before = mesh.run(f"t = Trainer({kind!r}); loss = t.model(batch(rank, 0)); {identity}", out=True).values()
    assert "NameError" in fails(mesh, "lsos.backward()")
    assert mesh.run(f"loss.backward(); t.optimizer.step(); {identity}", out=True).values() == before
    check(mesh, "t")


def test_a_failed_evaluation_leaves_buffer_syncing_in_step(mesh):
    mesh.run("t = Trainer('ddp'); t.train(1)")
    mesh.run("plant('raise', 'forward')", ranks=2)
    fails(mesh, "with torch.no_grad(): t.model(batch(0, 0))")
    check(mesh, "t")


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_compiled_model_recovers(start, kind):
    mesh = start(2, backend="gloo")
    mesh.run(f"{IMPORTS}\nt = Trainer({kind!r}, bucket_cap_mb=25); t.net.has_points = False")
    mesh.run("t.model = torch.compile(t.model, backend='aot_eager'); t.train(2)")
    fail_at(mesh, "loss", 1)
    check(mesh, "t")


def test_where_torch_lacks_a_hook_the_model_refuses(mesh):
    mesh.run("t = Trainer('fsdp'); del torch.distributed.fsdp.FSDPModule.reset_iter_state")
    fail_at(mesh, "backward", 1)
    assert "no way to reset it" in fails(mesh, "t.train(1)")


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_cell_may_catch_stop_and_train_on(mesh, kind):
    mesh.run(f"t = Trainer({kind!r})")
    for _ in range(2):
        mesh.run("try: t.train(10**9)\nexcept (KeyboardInterrupt, RuntimeError): pass", timeout=0.1, background=True)
        with contextlib.suppress(RemoteError):  # It fails if a rank had to be released.
            mesh.wait()
        check(mesh, "t")


@pytest.mark.parametrize("where", ["unscaled", "stepped"])
def test_a_grad_scaler_is_brought_back_into_step(mesh, where):
    mesh.run("""
t, scaler = Trainer("ddp"), torch.amp.GradScaler("cpu", growth_interval=1)
def step():
    t.optimizer.zero_grad()
    scaler.scale(t.model(batch(rank, 0)).float()).backward()
    scaler.unscale_(t.optimizer); point("unscaled")
    scaler.step(t.optimizer); point("stepped")
    scaler.update()
""")
    mesh.run(f"plant('raise', {where!r})", ranks=1)
    fails(mesh, "step()")
    assert len(set(mesh.run("step(); scaler.get_scale()", out=True).values())) == 1
    check(mesh, "t")


def test_a_hand_written_update_that_one_rank_misses_is_caught(mesh):
    mesh.run("model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))")
    step = "model(torch.ones(2)).backward(); 1 / rank; model.module.weight.data -= model.module.weight.grad"
    assert "its replicas differ" in fails(mesh, step)
    assert "OutOfStep" in fails(mesh, "model(torch.ones(2))")


def test_a_typo_after_uneven_inputs_under_join_guards_nothing(mesh):
    mesh.run("t = Trainer('ddp'); t.scheduler.step = lambda: None")
    assert "out of step" not in fails(mesh, "with t.model.join(): t.train(1 + rank)\ntypo")
    mesh.run("t.train(1)")


def test_distributed_checkpoint_restores_a_replaced_rank_and_saves_in_the_background(mesh, tmp_path):
    mesh.run(
        f"""
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
t, folder = Trainer("fsdp"), "{tmp_path}"
def state(): return dict(zip(["model", "optimizer"], get_state_dict(t.model, t.optimizer)))
""",
        setup=True,
    )
    mesh.run("t.train(2); saving = dcp.async_save(state(), checkpoint_id=folder)")
    mesh.run("saving.result();", ranks=0)
    mesh.run("saving.result();")
    mesh.restart(ranks=1)
    mesh.run("""
loaded = state(); dcp.load(loaded, checkpoint_id=folder)
set_state_dict(t.model, t.optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
t.scheduler.last_epoch = 2
""")
    check(mesh, "t")


def test_a_replaced_rank_is_guarded_even_if_it_was_stuck_in_its_setup(mesh, tmp_path):
    (tmp_path / "go").touch()
    wait = f"ctypes.CDLL(None).system(b'touch {tmp_path}/in; until [ -e {tmp_path}/go ]; do sleep 0.05; done')"
    mesh.run(f"import ctypes; t = Trainer('ddp'); {wait};", setup=True)
    for name in ("go", "in"):
        (tmp_path / name).unlink()
    with ThreadPoolExecutor() as pool:
        restarting = pool.submit(mesh.restart, ranks=1)
        wait_until((tmp_path / "in").exists)
        assert "Rank 1 did not stop" in mesh.interrupt()
        assert isinstance(restarting.exception(), KeyboardInterrupt)
    (tmp_path / "go").touch()
    wait_until(lambda: mesh.status()[1].state == "idle")
    assert "rank 1 was replaced" in fails(mesh, "t.train(1)")
