"""Drive a real Jupyter kernel as a front end would, and time its cells."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from queue import Empty
from typing import Any

import zmq
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from benchmarks.model import BenchmarkError
from benchmarks.workspace import Interpreter, Workspace

Message = dict[str, Any]

SILENCE_LIMIT_SECONDS = 120


@dataclass(frozen=True)
class Execution:
    seconds: float  # from the execute request to the idle status
    messages: list[Message]
    workspace: Workspace

    def stream(self, name: str) -> str:
        chunks = (message["content"] for message in self.messages if message["msg_type"] == "stream")
        return "".join(chunk["text"] for chunk in chunks if chunk["name"] == name)


class Kernel:
    def __init__(self, manager: KernelManager, client: BlockingKernelClient, workspace: Workspace) -> None:
        self.workspace = workspace
        self._manager = manager
        self._client = client

    def wait_until_ready(self) -> None:
        # The client's own wait_for_ready ends with 0.2 s of silence, which would count as start-up.
        while True:
            self._client.kernel_info()
            self._receive(self._client.shell_channel)
            try:
                self._client.iopub_channel.get_msg(timeout=0.02)
            except Empty:
                continue  # not subscribed yet, so a cell's output could be lost
            return

    def execute(self, code: str) -> Execution:
        started = time.perf_counter()
        return self._finish(code, self._client.execute(code, allow_stdin=False), started)

    def value(self, expression: str) -> Any:
        printed = self.execute(f"import json\nprint(json.dumps({expression}))").stream("stdout")
        return json.loads(printed.splitlines()[-1])

    def complete(self, code: str) -> list[str]:
        """What Tab offers at the end of the code."""
        request = self._client.complete(code)
        matches: list[str] = next(self._answers(self._client.shell_channel, request))["content"]["matches"]
        return matches

    def converse(self, code: str, lines: Iterable[str]) -> tuple[Execution, list[float]]:
        """Run a cell that asks for these lines. Also returns how long each of its prompts took to come."""
        started = asked = time.perf_counter()
        request, waits = self._client.execute(code, allow_stdin=True), []
        for line in lines:
            self._receive(self._client.stdin_channel)
            waits.append(time.perf_counter() - asked)
            asked = time.perf_counter()
            self._client.input(line)
        return self._finish(code, request, started), waits

    def _finish(self, code: str, request: str, started: float) -> Execution:
        messages = []
        for message in self._answers(self._client.iopub_channel, request):
            if message["content"].get("execution_state") == "idle":
                break
            messages.append(message)
        execution = Execution(time.perf_counter() - started, messages, self.workspace)

        reply = next(self._answers(self._client.shell_channel, request))["content"]
        if reply["status"] != "ok":
            details = "\n".join([*reply.get("traceback", []), execution.stream("stderr")])
            raise BenchmarkError(f"this cell ended with status {reply['status']!r}:\n{code}\n{details}")
        return execution

    def _answers(self, channel: Any, request: str) -> Iterator[Message]:
        while True:
            message = self._receive(channel)
            if message["parent_header"].get("msg_id") == request:
                yield message

    def _receive(self, channel: Any) -> Message:
        for _ in range(SILENCE_LIMIT_SECONDS):
            try:
                message: Message = channel.get_msg(timeout=1)
            except Empty:
                if not self._manager.is_alive():
                    raise BenchmarkError("the kernel died") from None
            else:
                return message
        raise BenchmarkError(f"the kernel was silent for {SILENCE_LIMIT_SECONDS} s")


class _ModuleKernelManager(KernelManager):
    """Launches `python -m module`, so that no kernel spec has to be installed."""

    def __init__(self, interpreter: Interpreter, module: str, **options: Any) -> None:
        super().__init__(**options)
        self._spec = KernelSpec(argv=[str(interpreter.executable), "-m", module, "-f", "{connection_file}"])

    @property
    def kernel_spec(self) -> KernelSpec:
        return self._spec


@contextmanager
def running_kernel(interpreter: Interpreter, module: str, workspace: Workspace) -> Iterator[Kernel]:
    context: zmq.Context[Any] = zmq.Context()
    # The default of 100 ms between connection attempts would blur the start-up figure.
    context.setsockopt(zmq.RECONNECT_IVL, 10)
    manager = _ModuleKernelManager(interpreter, module, connection_file=str(workspace.folder / "kernel.json"))
    manager.start_kernel(env=workspace.env, cwd=workspace.folder, stdout=workspace.log, stderr=workspace.log)
    client = manager.blocking_client()
    client.context = context
    try:
        client.start_channels(hb=False, control=False)
        kernel = Kernel(manager, client, workspace)
        kernel.wait_until_ready()
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
        context.destroy(linger=0)
