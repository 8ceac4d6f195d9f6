"""A client's lease on some hosts, and on the commands that start their workers. Its agent holds it."""

import functools
import os
import signal
from collections.abc import Callable, Sequence

from monarch.hosts import greeting
from monarch.hosts.client import host_client
from monarch.hosts.greeting import Contact, HostError, HostInfo
from monarch.links import key
from monarch.runtime import addresses, calls
from monarch.runtime import future as futures
from monarch.runtime.future import Future
from monarch.runtime.messages import Attach, Ended, Hold, LetGo, RunCommand
from monarch.runtime.node import Sink, local_node
from monarch.runtime.serialize import Payload


class _Output(Sink):
    """Of a command, which ends with the agent that runs it."""

    def __init__(self, home: str, take: Callable[[str | int], None]) -> None:
        self._home, self._take = home, take
        self.id = local_node().add_sink(self)

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        self._tell(payload.load())

    def proc_ended(self, address: str, reason: str) -> None:
        if address == self._home:
            self._tell(f"It {reason}.")
            self._tell(-signal.SIGTERM)

    def _tell(self, said: str | int) -> None:
        if isinstance(said, int):
            local_node().sinks.pop(self.id, None)
        self._take(said)


class Attachment:
    """The hosts have addresses at once, and messages for them wait until they are connected."""

    def __init__(self, count: int) -> None:
        if addresses.is_remote(local_node().address):
            raise RuntimeError("Hosts can only be attached from your own machine. Send this actor the HostMesh.")
        self.home, self._lease = host_client().agent(), addresses.token()
        self.agents = tuple(addresses.new_host(self.home) for _ in range(count))
        key.load()
        local_node().send(self.home, Hold(self._lease, local_node().address, self.agents))

    def run(self, command: Sequence[str], stdin: bytes, take: Callable[[str | int], None]) -> None:
        """`take` gets each line of output and then the exit code, on the receiving thread."""
        node, output = local_node(), _Output(self.home, take)
        request = RunCommand(self._lease, list(command), dict(os.environ), os.getcwd(), stdin, node.address, output.id)
        node.send(self.home, request)

    def connect(self, finders: Sequence[Callable[[], Contact]], heading: str = "") -> list[Future[HostInfo]]:
        """Each finder runs on a thread of its own. `heading` begins errors, with {} for the host's address."""
        secret = key.load()
        return [
            futures.in_thread(functools.partial(self._connect, agent, find, secret, heading), "monarch-attach")
            for agent, find in zip(self.agents, finders, strict=True)
        ]

    def hand_over(self) -> None:
        """Have the hosts last as long as the calling process, to which this object has been sent."""
        local_node().send(self.home, Hold(self._lease, local_node().address, ()))

    def let_go(self, reason: str, ends_workers: bool = False) -> Future[None]:
        """Done when the hosts' procs and the commands have ended."""
        answer = calls.ask_agent(self.home, functools.partial(LetGo, self._lease, reason, ends_workers))
        return futures.all_done([answer])

    def _connect(self, agent: str, find: Callable[[], Contact], secret: bytes, heading: str) -> HostInfo:
        contact = None
        try:
            contact = find()
            endpoint = greeting.wait_until_open(contact.name, contact.endpoint, greeting.PATIENCE_SECONDS)
            info = greeting.greet(contact.name, endpoint, secret)
        except Exception as error:  # A finder may be user code. Every call on the host fails with this.
            problem = f"{heading.format(contact.name) if contact else ''}{error}"
            local_node().send(self.home, Ended(agent, f"could not be started. {problem.removesuffix('.')}"))
            raise HostError(problem) from (None if isinstance(error, HostError) else error)
        public = contact.public_endpoint or endpoint
        local_node().send(self.home, Attach(agent, contact.name, str(endpoint), str(public), secret))
        return info
