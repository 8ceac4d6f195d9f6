"""DataLoader workers and pools of processes, which are given what cells define."""

import os
import signal

import psutil
import pytest

from monarch_kernel import RemoteError
from tests.support import is_alive, wait_until

POOL = """
import dataclasses, enum, functools, multiprocessing, threading
from concurrent.futures import ProcessPoolExecutor

context = multiprocessing.get_context("forkserver")
lock, offset = context.Lock(), None

class Parity(enum.Enum):
    EVEN, ODD = 0, 1

@dataclasses.dataclass
class Row:
    value: int
    parity: Parity

@functools.cache
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def prepare(shared, amount):
    global lock, offset
    lock, offset = shared, amount

def main(n):
    with lock:
        return Row(fibonacci(n) + offset, Parity(n % 2))

pool = ProcessPoolExecutor(1, context, initializer=prepare, initargs=(lock, 1000))
pool.submit(main, 50).result() == Row(12586269025 + 1000, Parity.EVEN)
"""


def test_a_pool_takes_tasks_from_this_cell_and_from_later_ones(start):
    mesh = start(1)
    assert mesh.run(POOL, ranks=0, out=True)
    later = "def double(row): return 2 * row.value + offset\npool.submit(double, Row(4, None)).result()"
    assert mesh.run(later, ranks=0, out=True) == 1008
    with pytest.raises(RemoteError, match="ZeroDivisionError") as caught:
        mesh.run("def divide(x): return 1 / x\npool.submit(divide, 0).result()")
    assert "in divide\n    def divide(x): return 1 / x" in caught.value.report
    with pytest.raises(RemoteError, match=r"guarded cannot be sent to a process that is not forked.*_thread\.lock"):
        mesh.run("guard = threading.Lock()\ndef guarded(): return guard\npool.submit(guarded).result()")
    assert mesh.run("pool.submit(fibonacci, 10).result()", ranks=0, out=True) == 55
    mesh.run("pool.shutdown()")
    threads = "[thread.name for thread in threading.enumerate()]"
    wait_until(lambda: "monarch-definitions" not in mesh.peek(threads)[0])


def test_persistent_workers_outlive_stop_and_a_redefined_class_but_not_their_mesh(start):
    mesh = start(1)
    mesh.run("""
import dataclasses, psutil
shift = 0

@dataclasses.dataclass
class Sample:
    x: int

class Data(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, at): return Sample(at + shift)

loader = torch.utils.data.DataLoader(
    Data(), 2, num_workers=1, persistent_workers=True, multiprocessing_context="forkserver",
    collate_fn=lambda samples: samples[::-1], worker_init_fn=lambda _: globals().update(shift=10),
)
epoch = lambda: [sample.x for batch in loader for sample in batch]
epochs = [epoch()]""")
    mesh.run("@dataclasses.dataclass\nclass Sample:\n    x: int\n    y: int = 0")
    mesh.run("import time\nfor batch in loader: time.sleep(1000)", background=True)
    wait_until(lambda: mesh.peek("'batch' in globals()")[0] == "True")
    mesh.interrupt()
    assert mesh.run("epochs + [epoch()]", ranks=0, out=True) == [[11, 10, 13, 12]] * 2
    descendants = psutil.Process(mesh.status()[0].pid).children(recursive=True)
    assert len(descendants) == 3, "a worker, its fork server and the resource tracker"
    mesh.stop()
    wait_until(lambda: not any(is_alive(each.pid) for each in descendants))


def test_workers_that_hang_go_with_the_stopped_cell_and_are_not_waited_for(start, tmp_path):
    mesh = start(1)
    mesh.run(f"""
import multiprocessing.process, os, time
waits, join = [], multiprocessing.process.BaseProcess.join
multiprocessing.process.BaseProcess.join = lambda self, timeout: (waits.append(timeout), join(self, timeout))

class Hanging(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, at):
        open(f"{tmp_path}/{{os.getpid()}}", "w").close()
        time.sleep(1000)""")
    mesh.run("for batch in torch.utils.data.DataLoader(Hanging(), num_workers=2): pass", background=True)
    wait_until(lambda: len(os.listdir(tmp_path)) == 2)
    mesh.interrupt()
    assert mesh.run("max(waits)", ranks=0, out=True) < 1
    wait_until(lambda: not any(is_alive(int(pid)) for pid in os.listdir(tmp_path)))


def test_the_stack_of_an_ended_worker_is_not_taken_for_the_ranks(start):
    mesh = start(1)
    mesh.run("""
import multiprocessing, os, time
def only_in_the_worker(started): started.set(); time.sleep(1000)
started = multiprocessing.Event()
worker = multiprocessing.Process(target=only_in_the_worker, args=(started,))
worker.start(); started.wait(); worker.terminate(); worker.join()""")
    with pytest.raises(RemoteError, match="SIGKILL") as caught:
        mesh.run(f"os.kill(os.getpid(), {signal.SIGKILL})")
    assert "only_in_the_worker" not in caught.value.report


def test_a_cached_function_from_a_cell_can_be_pulled(start):
    source = "import functools\n@functools.lru_cache(8)\ndef count(n): return n and 1 + count(n - 1)\ncount"
    count = start(1).run(source, ranks=0, out=True)
    assert (count(3), count.cache_info().currsize, count.cache_info().maxsize) == (3, 4, 8)


def test_the_shared_memory_of_a_killed_rank_is_freed(start):
    mesh = start(1)
    source = """
import multiprocessing.shared_memory, os, time
block = multiprocessing.shared_memory.SharedMemory(create=True, size=1)
multiprocessing.Process(target=time.sleep, args=(1000,)).start()
block.name"""
    path = f"/dev/shm/{mesh.run(source, ranks=0, out=True)}"
    assert os.path.exists(path)
    with pytest.raises(RemoteError, match="SIGKILL"):
        mesh.run(f"os.kill(os.getpid(), {signal.SIGKILL})")
    wait_until(lambda: not os.path.exists(path), seconds=5)


def test_workers_start_with_the_cells_libraries_but_import_the_users_modules_afresh(start, tmp_path):
    """Or each epoch would wait for them to import torch."""
    mesh = start(1)
    (tmp_path / "own.py").write_text("")
    mesh.run(f"""
import multiprocessing, sys
from tqdm import tqdm
sys.path.insert(0, "{tmp_path}")
import own
def loaded(): return [name in sys.modules for name in ("torch", "tqdm", "own")]""")
    code = "with multiprocessing.Pool(1) as pool: found = pool.apply(loaded)\nfound"
    assert mesh.run(code, ranks=0, out=True) == [True, True, False]
    later = "import os; os.environ['SET_LATER'] = 'yes'\ndef loaded(): return os.environ['SET_LATER']"
    assert mesh.run(f"{later}\n{code}", ranks=0, out=True) == "yes"
