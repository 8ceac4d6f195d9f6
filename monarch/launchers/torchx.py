"""Workers that TorchX starts, on any of its schedulers. It runs in a process of its own: it takes over signals."""

import importlib.util
from collections.abc import Sequence

from monarch.hosts import interpreter
from monarch.hosts.attachment import Attachment
from monarch.launchers.launcher import Finder, Launcher, Needs, Reports

INSTALL = "TorchX is not installed. Run: pip install 'monarch-notebook[torchx]'"


class TorchX(Launcher):
    def __init__(self, scheduler: str) -> None:
        if not scheduler:
            raise ValueError("Name TorchX's scheduler, as in torchx://kubernetes.")
        if scheduler == "slurm":
            raise ValueError("TorchX cannot dependably watch or cancel a Slurm job. Use `--on slurm`.")
        if not importlib.util.find_spec("torchx"):
            raise ValueError(INSTALL)
        self._scheduler = scheduler
        self._reports: Reports | None = None

    def start(self, attachment: Attachment, hosts: Sequence[int], needs: Needs) -> list[Finder]:
        def explain(_: str | None, output: str) -> str:
            return f"TorchX did not start the workers on {self._scheduler}:\n{output.rstrip()}"

        self._reports = Reports(len(hosts), explain)
        arguments = (self._scheduler, len(hosts), needs._replace(options=dict(needs.options)))
        command = interpreter.command_from_anywhere("monarch.launchers.torchx_job", *arguments)
        attachment.run(command, b"", self._reports.take)
        return self._reports.finders

    def state(self) -> str:
        return self._reports.state if self._reports else ""
