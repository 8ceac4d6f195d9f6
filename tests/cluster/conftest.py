import pytest

from monarch.actor import attach_to_workers
from tests.cluster import testbed
from tests.cluster.workers import Relay, Worker


@pytest.fixture
def new_worker():
    workers = []

    def new(*args, **options):
        workers.append(Worker(*args, **options))
        return workers[-1]

    yield new
    for worker in workers:
        worker.stop()


@pytest.fixture(scope="session")
def workers(private_folders):
    """The addresses of two workers, which tests leave running."""
    started = [Worker(), Worker(f"unix!{private_folders}/worker")]
    yield [worker.address for worker in started]
    for worker in started:
        worker.stop()


@pytest.fixture
def attach():
    meshes = []

    def attach(*addresses):
        meshes.append(attach_to_workers(ca="trust_all_connections", workers=addresses))
        return meshes[-1]

    yield attach
    for mesh in meshes:
        mesh.stop().get()


@pytest.fixture
def relay(new_worker):
    relay = Relay(new_worker())
    yield relay
    relay.close()


@pytest.fixture(scope="session")
def cluster(private_folders):
    if reason := testbed.missing():
        pytest.skip(reason)
    with testbed.running(private_folders / "cluster") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_login_kernel(cluster):
    kernel = cluster.kernel()
    kernel.ok("%monarch start 1\n%monarch stop")
    yield kernel
    kernel.shut_down()


@pytest.fixture
def login_kernel(cluster, shared_login_kernel):
    """A kernel on the cluster's login node, in a folder that the nodes do not share."""
    yield shared_login_kernel
    cluster.mend()
    shared_login_kernel.ok("import monarch_kernel\nfor m in monarch_kernel.session.attached(): m.stop()\n%reset -f")
