import pytest

from tests.support import lines_of

pytestmark = pytest.mark.timeout(240)


def test_distributed_tensors_and_cells_in_one_notebook(new_kernel):
    kernel = new_kernel()
    kernel.ok("%monarch start 2")
    kernel.ok("""
        import time, torch, monarch, monarch_kernel
        procs = monarch_kernel.current().procs
        procs.activate()
        x = torch.arange(4.0) + 10 * procs.rank_tensor("gpus")
        model = torch.nn.Linear(4, 1)
    """)
    assert kernel.ok("x").shown == ["monarch.Tensor(shape=(4,), dtype=torch.float32, mesh=DeviceMesh({gpus: 2}))"]
    assert "image/png" in kernel.ok("monarch.show({'x': x, 'weight': model.weight}, gpus=1)").displays[0]

    kernel.ok("%monarch push x model\nx.zero_()")
    printed = kernel.ok("%%remote\nmodel(x).backward()\nprint(model.weight.grad.tolist())").stdout
    assert [lines_of(printed, rank) for rank in (0, 1)] == [["[[0.0, 1.0, 2.0, 3.0]]"], ["[[10.0, 11.0, 12.0, 13.0]]"]]
    kernel.ok("%monarch pull x --ranks 1 --as pulled")
    assert kernel.value("pulled.tolist()") == [10, 11, 12, 13]
    kernel.ok("bad = x[procs.rank_tensor('gpus').view(1) * 9]")
    assert "bad = x[" in kernel.fails("%monarch push bad").error

    # Stop in a loop, and in a wait, costs no tensor.
    running = kernel.send("print('go')\nwhile True:\n    x += torch.ones(4).reduce('gpus')")
    kernel.read_until(running, lambda result: result.stdout)
    kernel.interrupt()
    assert kernel.finish(running).error_name == "KeyboardInterrupt"
    running = kernel.send("monarch.remote(lambda: print('asleep') or time.sleep(1)).call().get()")
    kernel.read_until(running, lambda result: result.stdout)
    kernel.interrupt()
    kernel.finish(running)
    assert kernel.value("monarch.inspect(x.reduce('gpus', 'max') - x.reduce('gpus', 'min')).tolist()") == [0] * 4

    kernel.fails("%%remote --ranks 1\nimport os; os._exit(3)")
    assert "rank 1 exited with code 3" in kernel.fails("monarch.inspect(x.reduce('gpus'))").error
    assert kernel.value("monarch.inspect(x).shape[0]") == 4
    kernel.ok("%monarch restart --ranks 1")
    kernel.ok("monarch_kernel.current().procs.activate()")
    assert kernel.value("monarch.inspect(torch.ones(()).reduce('gpus')).item()") == 2
