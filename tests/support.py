"""Real kernels, and waiting for conditions."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import zmq
from jupyter_client import KernelManager

from monarch.runtime import selector
from monarch.runtime.shape import Extent

MONARCH = str(Path(sys.executable).with_name("monarch"))


def wait_until(condition, seconds=30, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def freeze(pid):
    """Threads run on for a moment after SIGSTOP has been sent, which is long enough to answer a message."""
    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, what="a process to stop")


def our_processes():
    """Every process that the tests started, however it has detached itself."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("MONARCH_RUNTIME_DIR") == os.environ["MONARCH_RUNTIME_DIR"]:
                found.append(process)
    return [process for process in found if process.pid != os.getpid()]


def stray_processes(lasting):
    """Those that are new, but for what lasting ones keep: an agent's fork servers, and the tracker that tqdm starts."""
    agents = [
        process.pid for process in lasting if process.is_running() and "monarch.hosts.daemon" in process.cmdline()
    ]
    strays = []
    for process in our_processes():
        with contextlib.suppress(psutil.Error):
            is_kept = "resource_tracker" in "".join(process.cmdline()) and process.parent() in lasting
            if process not in lasting and process.ppid() not in agents and not is_kept:
                strays.append(process)
    return strays


def descriptor_count():
    return psutil.Process().num_fds()


def monarch(*arguments, **options):
    return subprocess.run([MONARCH, *arguments], capture_output=True, text=True, timeout=90, **options)


def run_script(source, **options):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, **options)


def lines_of(text, rank):
    """The lines whose label includes a rank."""
    labelled = re.findall(r"^\[([\d,-]+)\] (.*)$", text, re.MULTILINE)
    labels = {label for label, _ in labelled}
    including = {label for label in labels if rank in selector.parse(label).resolve(Extent(["ranks"], [512]))}
    return [line for label, line in labelled if label in including]


@dataclass
class Result:
    message_id: str
    status: str = ""
    stdout: str = ""
    stderr: str = ""
    error: str = ""
    error_name: str = ""
    help: str = ""
    outputs: list = field(default_factory=list)
    """The id and data of each display that the cell has now."""
    progress: list = field(default_factory=list)
    is_idle: bool = False

    @property
    def displays(self):
        return [data for _, data in self.outputs if data != {"text/plain": ""}]

    @property
    def shown(self):
        return [data["text/plain"] for data in self.displays]


class Kernel:
    def __init__(self, directory, name="monarch", notebook=None, prefix=()):
        self._context = zmq.Context()
        self.manager = KernelManager(kernel_name=name, context=self._context)
        if prefix:  # It leads into another network.
            self.manager.transport, self.manager.ip = "ipc", tempfile.mktemp(dir=Path(directory).parent)
            self.manager.kernel_spec.argv = [*prefix, sys.executable, *self.manager.kernel_spec.argv[1:]]
        environment = {**os.environ, **({"JPY_SESSION_NAME": notebook} if notebook else {})}
        self.manager.start_kernel(cwd=str(directory), env=environment)
        self._connect()

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def send(self, code, **options):
        return Result(self.client.execute(textwrap.dedent(code).lstrip("\n"), stop_on_error=False, **options))

    def read_until(self, result, condition):
        while not condition(result):
            assert not result.is_idle, f"the cell ended first: {result}"
            message = self.client.get_iopub_msg(timeout=60)
            if message["parent_header"].get("msg_id") == result.message_id:
                _take(result, message["msg_type"], message["content"])
        return result

    def answer(self, line):
        """Wait for the cell to ask for input, and type a line. Returns the prompt."""
        prompt = self.client.get_stdin_msg(timeout=60)["content"]["prompt"]
        if line is not None:
            self.client.input(line)
        return prompt

    def finish(self, result):
        self.read_until(result, lambda result: result.is_idle)
        while (reply := self.client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != result.message_id:
            pass
        result.status = reply["content"]["status"]
        result.help = "".join(
            page["data"]["text/plain"] for page in reply["content"].get("payload", []) if "data" in page
        )
        return result

    def ok(self, code):
        result = self.finish(self.send(code))
        assert result.status == "ok", result.error
        return result

    def fails(self, code):
        result = self.finish(self.send(code))
        assert result.status == "error", result
        return result

    def value(self, expression):
        """The value of an expression in the kernel, which must be a literal."""
        return eval(self.ok(f"%%local\nprint(repr({expression}))").stdout)

    def complete(self, text):
        """The texts that Tab makes of one in which ^ is the cursor, by default at its end."""
        code, cursor = text.replace("^", ""), text.index("^") if "^" in text else len(text)
        reply = self.client.complete(code, cursor, reply=True, timeout=60)["content"]
        return [code[: reply["cursor_start"]] + match + code[reply["cursor_end"] :] for match in reply["matches"]]

    def inspect(self, code):
        return self.client.inspect(code, reply=True, timeout=60)["content"]["data"].get("text/plain", "")

    def interrupt(self):
        self.manager.interrupt_kernel()

    def restart(self, now=False):
        self.client.stop_channels()
        self.manager.restart_kernel(now=now)
        self._connect()

    def shut_down(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()
        self._context.destroy(linger=0)

    def _connect(self):
        self.client = self.manager.client(context=self._context)
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(timeout=60)


def _take(result, kind, content):
    if kind == "clear_output":
        result.stdout, result.stderr, result.outputs = "", "", []
    elif kind == "stream":
        setattr(result, content["name"], getattr(result, content["name"]) + content["text"])
    elif kind in ("display_data", "update_display_data", "execute_result"):
        display_id, data = content.get("transient", {}).get("display_id"), content["data"]
        if display_id:
            result.progress.append(data["text/plain"])
            result.outputs = [(each, data if each == display_id else old) for each, old in result.outputs]
        if kind != "update_display_data":
            result.outputs.append((display_id, data))
    elif kind == "error":
        result.error, result.error_name = "\n".join(content["traceback"]), content["ename"]
    elif kind == "status":
        result.is_idle = content["execution_state"] == "idle"
