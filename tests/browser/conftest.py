import os

import pytest

from tests.browser.lab import NO_BROWSER, find_browser, running_lab


@pytest.fixture(scope="module")
def shared_lab(private_folders, tmp_path_factory):
    """Not for the session: while Playwright is open, this thread counts as running an event loop."""
    if not find_browser():
        pytest.skip(f"needs a browser, and {NO_BROWSER}")
    with running_lab(tmp_path_factory.mktemp("lab"), os.environ) as lab:
        lab.open("it's a $test.ipynb")
        lab.run("%monarch start 2\n%monarch stop")
        yield lab


@pytest.fixture
def lab(shared_lab):
    """An empty notebook, whose kernel has a warm fork server and no mesh."""
    shared_lab.clear()
    yield shared_lab
    shared_lab.page.keyboard.press("Escape")
    if shared_lab.kernel_status == "busy":
        shared_lab.interrupt()
    shared_lab.run("import monarch_kernel\nfor m in monarch_kernel.session.attached(): m.stop()")
    errors, shared_lab.errors = shared_lab.errors, []
    assert not errors
