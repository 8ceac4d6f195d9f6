import gc
import os
import queue
import shutil
import signal
import tempfile
import threading
from multiprocessing import resource_tracker
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings
from jupyter_core.utils import ensure_event_loop

import monarch.actor
import monarch_kernel
from monarch.actor import this_host, this_proc
from monarch.hosts import limits
from monarch.runtime.node import close_local_node, local_node
from monarch_kernel import session
from tests import support

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# A shell starts its background jobs with SIGINT ignored, and the processes of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def without_test_name():
    """pytest sets this variable differently for each test, so that each would get a fork server of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTEST_CURRENT_TEST", raising=False)
        return (yield)


pytest_pyfunc_call = pytest_fixture_setup = pytest.hookimpl(wrapper=True)(without_test_name)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < (needed := marker.kwargs.get("count", 1)):
            pytest.skip(f"needs {needed} CUDA device(s)")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """pytest-timeout shows only this process's stacks, and a cell that hangs does so on the ranks."""
    report = yield
    if call.excinfo and "pytest-timeout" in str(call.excinfo.value):

        def add_stacks():
            report.sections += [(f"Stacks of {mesh.name}", mesh.stacks()) for mesh in session.attached()]

        asking = threading.Thread(target=add_stacks, daemon=True)
        asking.start()
        asking.join(20)
    return report


def start_cuda():
    """Its descriptors last too."""
    import torch

    if torch.cuda.is_available():
        torch.ones(1, device="cuda", requires_grad=True).sum().backward()


@pytest.fixture(scope="session", autouse=True)
def private_folders():
    """Keeps the tests apart from the user's meshes and settings, and marks every process that they start."""
    root = Path(tempfile.mkdtemp(prefix="mt", dir="/tmp"))
    resource_tracker.ensure_running()  # tqdm would start it, and it lasts as long as this process.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MONARCH_RUNTIME_DIR", str(root / "run"))
        for name in ("XDG_STATE_HOME", "MONARCH_KEY_FILE", "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(root / name.lower()))
        patch.delenv("JPY_SESSION_NAME", raising=False)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Or each new process would compile the package.
        patch.setattr(monarch.actor, "unhandled_fault_hook", print)  # For a failure that arrives between tests.
        this_host().spawn_procs().stop().get()  # Starts this process's own agent and threads, which last.
        this_proc().initialized.get()  # And its route to itself.
        ensure_event_loop()  # So does the loop that jupyter_client makes for its first kernel.
        if limits.gpu_count(os.environ.get("CUDA_VISIBLE_DEVICES")):
            start_cuda()
        yield root
        close_local_node()
        support.wait_until(lambda: not support.our_processes(), what="the agent to end")
    shutil.rmtree(root)


@pytest.fixture(autouse=True)
def nothing_left_behind(private_folders):
    """Fails any test that leaves a process, a thread or a descriptor."""
    threads, descriptors = set(threading.enumerate()), support.descriptor_count()
    lasting = support.our_processes()
    yield

    def leftovers():
        local_node().segments.trim(idle_seconds=0)
        found = [*support.stray_processes(lasting), *(set(threading.enumerate()) - threads)]
        if support.descriptor_count() > descriptors:
            gc.collect()
        if (extra := support.descriptor_count() - descriptors) > 0:
            found.append(f"{extra} descriptors")
        return found

    try:
        support.wait_until(lambda: not leftovers(), seconds=8)
    except TimeoutError:
        found = leftovers()
        for process in found:
            if isinstance(process, psutil.Process):
                process.kill()
        pytest.fail(f"left behind: {found}")


@pytest.fixture(autouse=True)
def faults(monkeypatch):
    """A queue of the failures that reach the root. The default hook would end the test run."""
    failures = queue.SimpleQueue()
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", failures.put)
    return failures


@pytest.fixture
def spawn_procs(faults):
    meshes = []

    def spawn(**sizes):
        meshes.append(this_host().spawn_procs(sizes))
        return meshes[-1]

    yield spawn
    for stopped in [mesh.stop() for mesh in meshes]:
        stopped.get()


@pytest.fixture
def start():
    """`monarch_kernel.start`, in this process."""
    yield monarch_kernel.start
    for mesh in session.attached():
        mesh.stop()


@pytest.fixture
def new_kernel(tmp_path):
    kernels = []

    def new(**options):
        kernels.append(support.Kernel(tmp_path, **options))
        return kernels[-1]

    yield new
    for kernel in kernels:
        kernel.shut_down()


@pytest.fixture(scope="session")
def shared_kernel(private_folders):
    kernel = support.Kernel(private_folders, notebook="/notebooks/shared one.ipynb")
    kernel.ok("%monarch start 2\n%monarch stop")
    yield kernel
    kernel.shut_down()


@pytest.fixture
def kernel(shared_kernel):
    """A real kernel with a warm fork server, no mesh and no variables."""
    yield shared_kernel
    shared_kernel.ok("%monarch auto off")
    shared_kernel.ok("import monarch_kernel\nfor m in monarch_kernel.session.attached(): m.stop()\n%reset -f")
