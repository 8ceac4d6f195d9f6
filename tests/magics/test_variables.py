"""push and pull, and the classes and functions that travel with them, in a real kernel."""

import pytest


@pytest.fixture
def mesh(kernel):
    kernel.ok("%monarch start 3 --backend gloo")
    return kernel


def test_push_scatter_and_pull(mesh):
    mesh.ok("import torch, numpy\nt, a, names = torch.arange(8).view(4, 2), numpy.arange(3), list('abcde')")
    mesh.ok("%monarch push t, a names --scatter\nlr = 0.5\n%monarch push lr --ranks 1-2")
    mesh.ok("%remote t += 100")
    mesh.ok("%monarch pull t --as parts\n%monarch pull names a\n%monarch pull lr --ranks 2 --as one")
    assert mesh.value("[part[:, 0].tolist() for part in parts.values()]") == [[100, 102], [104], [106]]
    assert mesh.value("(t.max().item(), names[1], a.item(gpus=2).tolist(), one)") == (7, ["c", "d"], [2], 0.5)
    assert "NameError" in mesh.fails("%remote --ranks 0 lr").error


def test_a_push_that_one_rank_cannot_load_changes_none(mesh):
    mesh.ok("%remote x = 'old'")
    mesh.ok("""
        import os
        class Picky:
            def __reduce__(self): return load, ()
        def load():
            assert os.environ["RANK"] != "1", "not here"
        x, picky = "new", Picky()
    """)
    assert "on rank 1, it cannot be unpickled (AssertionError: not here)" in mesh.fails("%monarch push x picky").error
    assert mesh.ok("%remote x, 'picky' in dir(), 'os' in dir()").shown == ["[0-2] ('old', False, False)"]


def test_a_kernels_class_keeps_its_identity_attributes_and_live_globals(mesh):
    mesh.ok("""
        scale = 2
        class Box:
            made = 0
            def __init__(self): Box.made += 1
            def size(self): return scale
        def f(): return scale
        box = Box()
        %monarch push box f
    """)
    mesh.ok("%remote first = type(box); first(); first()")
    mesh.ok("%monarch push box")
    assert mesh.ok("%remote type(box) is first, first.made, box.size()").shown == ["[0-2] (True, 3, 2)"]
    mesh.ok("%monarch pull box --ranks 0 --as back\n%monarch pull f --ranks 0 --as g\nscale = 5")
    assert mesh.value("(type(back) is Box, Box.made, back.size(), g is f)") == (True, 1, 5, True)


def test_a_ranks_class_comes_back_as_itself(mesh):
    mesh.ok("""
        %%remote
        factor = 10
        class Net(torch.nn.Module):
            calls = 0
            def forward(self): return factor
        net = Net(); Net.calls = rank
    """)
    mesh.ok("%monarch pull net\nnet = net[0]\n%monarch push net")
    shown = mesh.ok("%remote factor = 11; type(net) is Net, Net.calls == rank, net()").shown
    assert (mesh.value("net()"), shown) == (10, ["[0-2] (True, True, 11)"])
    mesh.ok("%monarch pull net --ranks 1 --as later")
    assert mesh.value("(type(later) is type(net), later())") == (True, 11)


def test_local_defines_one_class_on_both_sides(mesh):
    mesh.ok("%%remote --local\nimport dataclasses\n@dataclasses.dataclass\nclass Config:\n    lr: float = 1")
    mesh.ok("%remote --out theirs Config(rank)")
    mesh.ok("mine = Config(2)\n%monarch push mine")
    assert mesh.value("theirs[2] == mine")
    assert mesh.ok("%remote mine == Config(rank)").shown == ["[0-1] False", "[2] True"]


def test_rerunning_a_definition_or_changing_a_class_takes_effect(mesh):
    for version in (1, 2):
        mesh.ok(f"base = {version}0\ndef helper(): return base + {version}\ndef f(): return helper()\n%monarch push f")
        assert mesh.ok("%remote f()").shown == [f"[0-2] {version}{version}"]
    mesh.ok("class Settings: lr = 1\n%monarch push Settings\nSettings.lr = 2\n%monarch push Settings")
    assert mesh.ok("%remote Settings.lr").shown == ["[0-2] 2"]


def test_a_pushed_function_uses_the_ranks_state_and_never_replaces_it(mesh):
    mesh.ok("%remote history = [rank]")
    result = mesh.ok("history = ['kernel']\ndef last(): return history[-1], rank\n%monarch push last")
    assert "uses the ranks' own history" in result.stderr
    assert mesh.ok("%remote --ranks 2 last()").shown == ["[2] (2, 2)"]


def test_source_travels_with_code(mesh):
    mesh.ok("def from_kernel():\n    raise KeyError('in the kernel cell')\n%monarch push from_kernel")
    assert "    raise KeyError('in the kernel cell')" in mesh.fails("%remote from_kernel()").error
    mesh.ok("%remote def from_rank(): return 'body'")
    mesh.ok("%monarch pull from_rank --ranks 0\nimport inspect")
    assert mesh.value("inspect.getsource(from_rank)") == "def from_rank(): return 'body'\n"


def test_actors_from_cells_see_new_definitions_and_globals(mesh):
    mesh.ok("""
        import monarch_kernel
        from monarch.actor import Actor, endpoint
        class Reader(Actor):
            @endpoint
            def read(self): return rate
        def read(): return monarch_kernel.current().procs.spawn("reader", Reader).read.call().get()[0]
    """)
    result = mesh.ok("for rate in 1, 2: print(read())")
    assert (result.stdout, result.stderr) == ("1\n2\n", "")


@pytest.mark.gpu
def test_pulling_creates_no_cuda_context(new_kernel):
    kernel = new_kernel()
    kernel.ok("%monarch start 1\n%remote x = torch.nn.Linear(2, 2).to(device)\n%monarch pull x --ranks 0\nimport torch")
    assert kernel.value("(x.weight.device.type, torch.cuda.is_initialized())") == ("cpu", False)
