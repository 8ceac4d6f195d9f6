"""Running torchrun's kind of program on a mesh of procs."""

import os
import runpy
import socket
import sys
from collections.abc import Sequence

from monarch.collectives.environment import rank_variables
from monarch.hosts.proc_mesh import ProcMesh
from monarch.runtime import actor_mesh
from monarch.runtime import future as futures
from monarch.runtime.actor import Actor, endpoint
from monarch.runtime.context import current_rank
from monarch.runtime.future import Future
from monarch.tools.network import AddrType, get_ipaddr

__all__ = ["SPMDActor", "setup_torch_elastic_env", "setup_torch_elastic_env_async"]


class SPMDActor(Actor):
    """One of torchrun's workers. The last dimension of its mesh is the one within a host."""

    def __init__(self) -> None:
        self._point = current_rank()

    @endpoint
    def get_host_port(self, use_ipaddr: AddrType | None = None) -> tuple[str, int]:
        """This host's name or address, and a port that is free on it."""
        host = get_ipaddr(socket.gethostname(), addr_type=use_ipaddr) if use_ipaddr else socket.gethostname()
        with socket.socket() as probe:
            probe.bind(("", 0))
            return host, probe.getsockname()[1]

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        self._set_variables(master_addr, master_port)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: Sequence[str]) -> bool:
        """Run `["script.py", ...]` or `["-m", "module", ...]` as `__main__`, with torchrun's variables."""
        is_module = list(script_args[:1]) == ["-m"]
        if isinstance(script_args, str) or len(script_args) <= is_module:
            raise ValueError(f'The arguments must be ["script.py", ...] or ["-m", "module", ...], not {script_args!r}.')
        self._set_variables(master_addr, master_port)
        before = sys.argv, sys.path.copy()
        sys.argv = list(map(os.fspath, script_args[is_module:]))
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(sys.argv[0])))
        try:
            if is_module:
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise RuntimeError(f"{script_args[is_module]} exited with {exit.code!r}") from exit
        finally:
            sys.argv, sys.path[:] = before
        return True

    def _set_variables(self, address: str, port: int) -> None:
        os.environ.update(rank_variables(self._point, address, port, has_store=False))


def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Give each proc torchrun's variables, so that `init_process_group` works there. It creates no group.

    By default the master is rank 0's host, with a port that is free there.
    """
    _set_up(proc_mesh, master_addr, master_port, use_ipaddr).get()


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    await _set_up(proc_mesh, master_addr, master_port, use_ipaddr)


def _set_up(procs: ProcMesh, address: str | None, port: int | None, use_ipaddr: AddrType | None) -> Future[None]:
    if (address is None) != (port is None):
        raise AssertionError("Give both master_addr and master_port, or neither.")
    workers = procs.spawn("torch_elastic_env", SPMDActor)

    def set_up() -> None:
        try:
            if address is None or port is None:
                master = actor_mesh.take(workers, [0]).get_host_port.call_one(use_ipaddr).get()
            else:
                master = address, port
            workers.setup_env.call(*master).get()
        finally:
            workers.stop()

    return futures.in_thread(set_up, "monarch-spmd")
