"""Starting procs, as processes or inside this one, and the owner's hold on them."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence

from monarch.hosts import environment
from monarch.hosts import setup as setups
from monarch.hosts.client import STOP_GRACE, host_client
from monarch.hosts.setup import Setup
from monarch.runtime import addresses, calls
from monarch.runtime import future as futures
from monarch.runtime.context import current_owner
from monarch.runtime.dispatch import local_dispatcher
from monarch.runtime.future import Future
from monarch.runtime.messages import Additions, Environment
from monarch.runtime.node import local_node
from monarch.runtime.ownership import ROOT, Stopper
from monarch.runtime.runner import CLEANUP_SECONDS
from monarch.runtime.shape import Extent, Shape


class Lease:
    """The procs of one mesh, which last until they are stopped or their owner ends."""

    def __init__(self, shape: Shape, procs: tuple[str, ...], group: str, end: Callable[[str, float], Future[None]]):
        """`end` takes a reason, and the seconds after which it uses force."""
        self.shape, self.procs, self.group, self.end = shape, procs, group, end
        self.stopped: Future[None] | None = None
        self.before_stop: dict[str, Callable[[], None]] = {}
        self._owner = current_owner()
        self._owner.procs[self] = self.stop

    def then_let_go(self, let_go: Stopper) -> None:
        """Have hosts that were attached only for these procs end with them."""
        end_procs = self.end
        self.end = lambda reason, grace: end_procs(reason, grace).and_then(lambda: let_go(reason))

    def stop(self, reason: str) -> Future[None]:
        if self.stopped is None:
            for finish in self.before_stop.values():
                finish()
            self.stopped = self.end(reason, STOP_GRACE)
            self.stopped.when_done(lambda: self._owner.procs.pop(self, None))
        return self.stopped


def start_processes(
    extent: Extent,
    setup: Setup | None = None,
    variables: Mapping[str, str] | None = None,
    command: Sequence[str] = (),
    name: str | None = None,
    agents: Sequence[str] = (),
) -> Lease:
    """`command` takes the place of this process's Python. The procs are divided among `agents`, or start here."""
    variables = _checked_variables(variables or {})
    send_setup = setup and setups.prepare(setup)
    preload: list[str] = []
    if send_setup:
        variables[setups.AWAITS_SETUP] = "1"
    elif "torch" in sys.modules:
        preload = [module for module in ("torch", "torch._dynamo") if module in sys.modules]
        preload.append("monarch.collectives.c10d_hooks")  # Each proc would otherwise load it.
    # Each proc has a thread for every core. By default an idle one spins for milliseconds, on another proc's core.
    defaults = {} if "OMP_WAIT_POLICY" in variables | os.environ else {"GOMP_SPINCOUNT": "10000"}
    host, shape = host_client(), Shape.whole(extent)
    agents = agents or [host.agent()]
    if all(addresses.site_of(agent) == addresses.site_of(local_node().address) for agent in agents):
        own = environment.current(preload, variables, defaults)
        inherited: Environment | Additions = own._replace(command=tuple(command))
    else:
        inherited = environment.additions(preload, variables, defaults)
    procs = host.start_printed(agents, extent, inherited, name)
    if send_setup:
        send_setup(shape, procs, "")
    return Lease(shape, procs, "", functools.partial(host.stop, procs))


def start_inside(extent: Extent, setup: Setup | None = None) -> Lease:
    """Procs that are only places for actors within this process."""
    node, dispatcher, shape, group = local_node(), local_dispatcher(), Shape.whole(extent), addresses.token()
    procs = (node.address,) * extent.nelements
    if setup:
        send_setup = setups.prepare(setup)
        dispatcher.await_setup(group, len(procs))
        send_setup(shape, procs, group)

    def end(reason: str, grace: float) -> Future[None]:
        arrived = calls.ping(calls.single("stop", node.address), "")

        def stop() -> None:
            arrived.exception()
            dispatcher.stop([group], reason, grace / 2, min(grace, CLEANUP_SECONDS))

        return futures.in_thread(stop, "monarch-stop")

    return Lease(shape, procs, group, end)


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Stop every proc and actor that this program has spawned. After `host_timeout` seconds, procs are killed."""
    seconds = STOP_GRACE if host_timeout is None else host_timeout
    futures.check_timeout(seconds, "host_timeout")
    reason = "shutdown_context was called"
    stopped = ROOT.stop_all(reason)

    def enforce() -> None:
        with contextlib.suppress(TimeoutError):
            return stopped.get(seconds)
        futures.all_done([lease.end(reason, 0) for lease in list(ROOT.procs) if isinstance(lease, Lease)]).get()

    return stopped if stopped.done() else futures.in_thread(enforce, "monarch-shutdown")


def _checked_variables(variables: Mapping[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"Environment variables are strings, but {name!r} is set to {value!r}. Use str().")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r}={value!r} cannot be an environment variable.")
    return dict(variables)
