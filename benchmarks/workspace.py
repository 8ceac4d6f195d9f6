"""A scratch folder and an environment for one round of one subject, and the processes born in it."""

import os
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from benchmarks.model import BenchmarkError

# Daemons leave their parent's process tree, but they keep its environment.
MARKER = "BENCHMARK_WORKSPACE"
EXIT_GRACE_SECONDS = 10
LOG_TAIL_CHARACTERS = 4000


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    import_path: Path | None = None


OUR_INTERPRETER = Interpreter(Path(sys.executable), import_path=Path(__file__).resolve().parents[1])


@dataclass(frozen=True)
class Workspace:
    folder: Path
    env: dict[str, str]
    log: IO[bytes]

    def processes(self) -> list[psutil.Process]:
        return [process for process in psutil.process_iter() if self._owns(process)]

    def pss_by_pid(self) -> dict[int, int]:
        sizes = {}
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                sizes[process.pid] = process.memory_full_info().pss
        return sizes

    def end_processes(self) -> None:
        """Leave the next subject a quiet machine."""
        deadline = time.monotonic() + EXIT_GRACE_SECONDS
        while survivors := self.processes():
            if time.monotonic() > deadline:
                print(f"killing leftover processes {[p.pid for p in survivors]}", file=sys.stderr)
                for process in survivors:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            time.sleep(0.2)

    def _owns(self, process: psutil.Process) -> bool:
        try:
            return process.environ().get(MARKER) == self.env[MARKER]
        except psutil.NoSuchProcess, psutil.AccessDenied:
            return False


@contextmanager
def fresh_workspace(interpreter: Interpreter, extra_env: Mapping[str, str]) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        folder = Path(name)
        log_path = folder / "subject.log"
        with log_path.open("ab") as log:
            workspace = Workspace(folder, {**_environment(interpreter, folder), **extra_env}, log)
            try:
                yield workspace
            except BenchmarkError as error:
                if tail := log_path.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]:
                    raise BenchmarkError(f"{error}\nThe subject's log ends with:\n{tail}") from error
                raise
            finally:
                workspace.end_processes()


def _environment(interpreter: Interpreter, folder: Path) -> dict[str, str]:
    env = {
        **os.environ,
        MARKER: uuid.uuid4().hex,
        "PATH": os.pathsep.join([str(interpreter.executable.parent), *os.get_exec_path()]),
        # The user's profiles and kernel specs must neither shape the figures nor collect litter.
        "IPYTHONDIR": str(folder / "ipython"),
        "JUPYTER_DATA_DIR": str(folder / "jupyter"),
        "XDG_STATE_HOME": str(folder / "state"),
        "MONARCH_KEY_FILE": str(folder / "key"),
        "TMPDIR": str(folder),
    }
    # An inherited path could hand our `monarch` to torchmonarch's interpreter.
    env.pop("PYTHONPATH", None)
    # pip has compiled the peers, whereas a checkout would be compiled again in every process.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    if interpreter.import_path:
        env["PYTHONPATH"] = str(interpreter.import_path)
    return env
