import pytest
import torch

import monarch
from tests.tensor.support import assert_close, fail, lists, local


def test_coalescing_holds_work_until_its_end(mesh):
    x = torch.zeros(1)
    monarch.inspect(x)
    outbox = mesh.engine.outbox
    with monarch.coalescing():
        sent = outbox._batches
        with monarch.coalescing():
            for _ in range(1000):
                x += 1
        with pytest.raises(NotImplementedError, match="coalescing"):
            monarch.fetch_shard(x)
        assert outbox._batches == sent
    assert outbox._batches > sent
    assert lists(x) == [[1000]] * 4


@pytest.mark.parametrize(("verify", "recordings"), [(True, 2), (False, 1)])
def test_a_function_is_recorded_for_each_kind_of_arguments(mesh, verify, recordings):
    calls, total = [], torch.zeros(2)

    @monarch.compile(verify=verify)
    def step(x, y, scale=1):
        calls.append(scale)
        x.add_(y)
        total.add_(x.reduce("gpus"))
        z = x * scale
        return {"z": z, "view": z[1:], "x": x}

    x, y = torch.zeros(2), torch.ones(2)
    results = [step(x, y.clone()) for _ in range(4)]
    results[-1]["view"].zero_()
    assert len(calls) == recordings
    assert [lists(result["z"])[0] for result in results] == [[1, 1], [2, 2], [3, 3], [4, 0]]
    assert (lists(results[-1]["x"])[0], lists(total)[0]) == ([4, 4], [20, 20])
    assert lists(step(x, x)["z"])[0] == [8, 8]
    assert lists(step(x, y, scale=2)["z"])[0] == [18, 18]
    assert len(calls) == recordings + 2


def test_a_replay_follows_which_tensors_are_arguments(mesh):
    weight = torch.ones(1)
    add = monarch.compile(lambda x: x + weight)
    assert [lists(add(x))[0] for x in (weight, weight, weight * 5, weight * 7, weight * 9, weight)] == [
        [2],
        [2],
        [6],
        [8],
        [10],
        [2],
    ]
    weight = torch.zeros(1)
    assert [lists(add(torch.ones(1)))[0] for _ in range(3)] == [[1]] * 3
    other = torch.full((1,), 3.0)
    weight.data, other.data = other.data, weight.data
    assert lists(add(torch.ones(1)))[0] == [4]


def test_a_function_that_varies_is_refused(mesh):
    numbers = iter(range(9))
    varying = monarch.compile(lambda x: x + next(numbers))
    varying(torch.ones(1))
    with pytest.raises(RuntimeError, match=r"(?s)did different things.*next\(numbers\)"):
        varying(torch.ones(1))
    with pytest.raises(TypeError, match="REQUIRES_GRAD"):
        varying(torch.ones(1, requires_grad=True))
    with pytest.raises(NotImplementedError):
        monarch.compile(monarch.inspect)(torch.ones(1))


@pytest.mark.parametrize("fused", [True, False])
def test_a_compiled_training_step_matches_one_process(mesh, fused, recwarn):
    def train(compile):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        optimizer, calls = torch.optim.AdamW(model.parameters(), 0.1, fused=fused), []

        @compile
        def step(x):
            calls.append(x)
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return [step(torch.rand(5, 3)) for _ in range(6)], len(calls)

    with local():
        expected, _ = train(lambda function: function)
    losses, calls = train(monarch.compile)
    assert_close(monarch.inspect(losses), expected)
    # The unfused optimizer computes its step size in Python, so a replay would be wrong.
    assert calls == (3 if fused else 6)
    assert any("runs uncompiled" in str(warning.message) for warning in recwarn) != fused


@pytest.mark.parametrize("is_in_a_tensor", [False, True])
def test_a_replay_follows_the_learning_rate_and_eval_mode(mesh, is_in_a_tensor):
    def train(compile):
        torch.manual_seed(0)
        model, calls = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1)), []
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1) if is_in_a_tensor else 0.1, fused=True)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)

        @compile
        def step():
            calls.append(None)
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for count in range(15):
            model.train(count < 12)
            step()
            schedule.step()
        return model.state_dict(), len(calls)

    with local():
        expected, _ = train(lambda function: function)
    weights, calls = train(monarch.compile)
    assert_close(monarch.inspect(weights), expected)
    assert calls == (5 if is_in_a_tensor else 9)


def test_a_replay_crosses_meshes_and_carries_failures(mesh):
    first, second = mesh.slice(hosts=0), mesh.slice(hosts=1)
    with second.activate():
        total = torch.zeros((), dtype=torch.int64)

    @monarch.compile(verify=False)
    def relay(x):
        total.add_(fail(x, rank=9).to_mesh(second))
        return total * 2, x + 1

    for _ in range(3):
        doubled, _ = relay(first.rank("gpus"))
    assert lists(doubled) == [0, 6]
    relay(fail(first.rank("gpus"), rank=1))
    assert monarch.inspect(total, gpus=0) == 0
    with pytest.raises(monarch.RemoteException, match="bad batch"):
        monarch.inspect(total, gpus=1)
    total.drop()
    with pytest.raises(TypeError, match="DROPPED"):
        relay(first.rank("gpus"))


def test_changes_to_a_list_or_dict_argument_reach_the_caller(mesh):
    @monarch.compile
    def step(state, x):
        state["h"] = state["h"] + x
        state["inner"].append(x)
        del state["inner"][0]

    x = torch.ones(1)
    state = {"h": torch.zeros(1), "inner": (inner := [torch.zeros(1)])}
    step(state, x)
    assert state["inner"] is inner
    assert inner[0] is x

    def repeat():
        for _ in range(4):
            step(state, x)

    with pytest.warns(UserWarning, match="changes a list or dict"):
        repeat()
    assert lists(state["h"])[0] == [5]

    twice = monarch.compile(lambda first, second: (first.append(1), second.append(2)))
    twice(shared := [x], shared)
    assert shared[1:] == [1, 2]


def test_arguments_that_only_look_equal_have_their_own_recordings(mesh):
    x, sign = torch.ones(1), monarch.compile(torch.copysign, verify=False)
    assert [lists(sign(x, zero))[0] for zero in (0.0, -0.0)] == [[1], [-1]]
    count = monarch.compile(lambda *args, **kwargs: torch.full((1,), len(args)), verify=False)
    assert (lists(count(x, k=1))[0], lists(count((x,), {"k": 1}))[0]) == ([1], [2])
