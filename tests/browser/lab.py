"""A real JupyterLab in a headless Chromium. The benchmark of the widget drives it too."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack, contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.support import wait_until

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
NO_BROWSER = f"none of {', '.join(BROWSERS)} is on the PATH"
WAIT_MS = 30_000

_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "terminal-extension/plugin": {"screenReaderMode": True},  # Puts its text in the page.
    "notebook-extension/tracker": {"scrollPastEnd": False},
}
_SERVER_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    "--ServerApp.terminado_settings=shell_command=['sh']",
]


def find_browser():
    return next(filter(None, map(shutil.which, BROWSERS)), None)


class Lab:
    def __init__(self, page, url, token, folder):
        self.page, self.folder = page, folder
        self._url, self._token = url, token
        self.errors = []
        """What our own scripts have thrown. anywidget loads the widget's from a blob."""
        page.on("pageerror", self._note_error)

    def open(self, name, kernel="monarch"):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
        notebook.metadata.kernelspec = {"name": kernel, "display_name": kernel}
        nbformat.write(notebook, self.folder / name)
        if self.page.url.startswith(self._url):
            self.command("docmanager:open", path=name)
        else:
            self.page.goto(f"{self._url}lab/tree/{name}?token={self._token}")
        self._wait_for_kernel(name)

    def reload(self):
        name = self.page.evaluate("jupyterapp.shell.currentWidget.title.label")
        self.command("docmanager:save")
        self.page.reload()
        self._wait_for_kernel(name)

    def command(self, command, **arguments):
        self.page.evaluate(
            "async ([id, args]) => { await jupyterapp.commands.execute(id, args); }", [command, arguments]
        )

    def begin(self, code):
        """Run code in a new last cell, and return that cell without waiting for it."""
        index = self.page.evaluate(
            """source => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const index = notebook.widgets.length - (notebook.widgets.at(-1).model.sharedModel.source ? 0 : 1);
                const cell = { cell_type: 'code', source, metadata: { trusted: true } };
                notebook.model.sharedModel.insertCell(index, cell);
                notebook.activeCellIndex = index;
                const run = (window.run = { cell: notebook.activeCell.model });
                jupyterapp.commands.execute('notebook:run-cell').finally(() => (run.hasEnded = true));
                return index;
            }""",
            textwrap.dedent(code).strip(),
        )
        return self.page.locator(f".jp-NotebookPanel:not(.lm-mod-hidden) .jp-Cell[data-windowed-list-index='{index}']")

    def finish(self):
        """Wait for the last cell that was begun. Returns its error, if it had one."""
        self.page.wait_for_function("run.hasEnded")
        errors = [each for each in self.page.evaluate("run.cell.outputs.toJSON()") if each["output_type"] == "error"]
        return "\n".join(errors[0]["traceback"]) if errors else None

    def interrupt(self):
        self.command("notebook:interrupt-kernel")
        wait_until(lambda: self.kernel_status == "idle", what="the cell to stop")

    def run(self, code):
        cell = self.begin(code)
        error = self.finish()
        assert error is None, error
        return cell

    def clear(self):
        self.command("notebook:select-all")
        self.command("notebook:delete-cell")
        expect(self.page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-Cell")).to_have_count(1)

    def use_theme(self, name):
        self.command("apputils:change-theme", theme=name)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", name)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    @property
    def kernel_status(self):
        return self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.status")

    def _wait_for_kernel(self, name):
        self.page.wait_for_function(
            """name => {
                const panel = window.jupyterapp?.shell.currentWidget;
                const kernel = panel?.title.label === name && panel.sessionContext.session?.kernel;
                return kernel?.connectionStatus === 'connected' && !document.getElementById('jupyterlab-splash');
            }""",
            arg=name,
        )

    def _note_error(self, error):
        if "monarch" in (error.stack or "") or "blob:" in (error.stack or ""):
            self.errors.append(error.stack)


@contextmanager
def running_lab(folder: Path, environment, **page_options):
    """Everything that JupyterLab keeps goes in `folder`."""
    for name, settings in _SETTINGS.items():
        path = folder / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    notebooks, runtime = folder / "notebooks", folder / "runtime"
    notebooks.mkdir()
    environment = {**environment, "JUPYTER_CONFIG_DIR": str(folder / "config"), "JUPYTER_RUNTIME_DIR": str(runtime)}
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "server.log", "wb"))
        command = [sys.executable, "-m", "jupyterlab", *_SERVER_OPTIONS]
        server = subprocess.Popen(
            command, cwd=notebooks, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        stack.enter_context(server)
        stack.callback(server.terminate)
        playwright = stack.enter_context(sync_playwright())
        # Its processes come and go, and would be taken for a mesh's by their environment.
        plain = {name: value for name, value in os.environ.items() if name != "MONARCH_RUNTIME_DIR"}
        browser = playwright.chromium.launch(executable_path=find_browser(), env=plain)
        stack.callback(browser.close)
        page = browser.new_page(**{"viewport": {"width": 1400, "height": 900}, **page_options})
        page.set_default_timeout(WAIT_MS)
        expect.set_options(timeout=WAIT_MS)

        def has_started():
            assert server.poll() is None, (folder / "server.log").read_text()
            return (runtime / f"jpserver-{server.pid}-open.html").exists()  # Written after the JSON file.

        wait_until(has_started, what="JupyterLab")
        address = json.loads((runtime / f"jpserver-{server.pid}.json").read_text())
        yield Lab(page, address["url"], address["token"], notebooks)
