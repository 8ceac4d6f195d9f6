"""Sends malformed frames and packets to this program's own processes, and checks that all still works.

Its arguments are a seed and how many to send to each.
"""

import logging
import pickle
import random
import sys

import zmq

from monarch.actor import SupervisionError, attach_to_workers, this_host
from monarch.hosts.client import host_client
from monarch.links import curve, key, packet
from monarch.runtime import addresses, messages
from monarch.runtime.node import local_node
from tests.cluster.helper import Helper, helpers_on
from tests.cluster.workers import Worker
from tests.support import wait_until

dice, count = random.Random(int(sys.argv[1])), int(sys.argv[2])
context = zmq.Context()
context.linger = 0
# Agents create and delete files by these names, so no other text may pass for one.
NOWHERE = f"{addresses.runtime_root()}/host-nowhere/mesh.0.0"
JUNK = [None, -7, 2**70, 1.5, b"", (), [], {}, (None,), [[]], (NOWHERE,), [(1, 2)], (1, 2, 3), ([1], [None], [b""])]
# Whatever their fields, these two mean what they say.
KINDS = [kind for kind in messages.KINDS if kind not in (messages.Leave, messages.Shutdown)]


def fields_for(kind, **known):
    fields = [
        known.get(name, NOWHERE) if (hint is str or name in known) and dice.random() < 0.8 else dice.choice(JUNK)
        for name, hint in kind.__annotations__.items()
    ]
    if kind in (messages.Hold, messages.LetGo):  # With a name it might be well formed, and so keep the agent alive.
        fields[0] = dice.choice(JUNK)
    return tuple(dice.choice([fields] * 6 + [fields[:-1], [*fields, None]]))


def frame(kinds=KINDS, **known):
    kind = dice.choice(kinds)
    whole = pickle.dumps((messages.TAGS[kind], fields_for(kind, **known)), 5)
    others = [whole[: dice.randrange(len(whole))], b"\xff" + dice.randbytes(20), pickle.dumps(dice.choice(JUNK))]
    return dice.choice([whole] * 12 + others)


def spoil(address, count=count, **known):
    """By the route that the checks then take, so they come after it."""
    for _ in range(count):
        local_node()._transport.send_frame(addresses.path_of(address), frame(**known))


def check(helpers):
    assert helpers.run.call(abs, -1).get(30).values() == [1]


def spoil_local_processes():
    helpers = helpers_on(this_host(), 1)
    check(helpers)
    for address in (local_node().address, host_client().agent(), *helpers._addresses):
        spoil(address)
    check(helpers)
    procs = this_host().spawn_procs({"gpus": 1}, bootstrap=lambda: None)
    for _ in range(count // 10):  # A call with no reply fails its actor, as its callers must then be told.
        check(helpers := procs.spawn("helper", Helper))
        known = {"mesh_id": helpers._mesh_id, "rank": 0, "position": 0, "method": "run", "reply_id": 0}
        spoil(*procs.addresses, 3, kinds=[messages.Call], **known)
        helpers.run.call(int).exception(30)
        helpers.stop().exception(30)


def spoil_worker(worker):
    def attach():
        hosts = attach_to_workers(ca="trust_all_connections", workers=[worker.address])
        check(helpers := helpers_on(hosts, 1))
        return helpers, addresses.host_of(host_client().agent()), addresses.host_of(helpers._addresses[0])

    helpers, home, host = attach()
    for name in ("gateway", "agent"):  # A Relay would enter the link's stream, for which see below.
        spoil(addresses.on_host(home, host, name), kinds=[kind for kind in KINDS if kind is not messages.Relay])
    with curve.dial(context, key.load()) as line:
        line.connect(worker.address)
        for _ in range(count):
            counts = packet.Counts(*(dice.choice([0, 1, 2**32 - 1]) for _ in range(4)))
            whole = packet.pack(dice.randrange(9), "stranger", dice.choice([host, "no-guest"]), counts, b"\xff" * 9)
            if whole[0] == packet.DATA and not counts.number:
                continue
            line.send_multipart(
                dice.choice([[whole], [whole], [whole[:20]], [b""], [dice.randbytes(50)], [whole, b""]])
            )
        line.send(packet.HELLO)
        while not line.recv().startswith(b"{"):
            pass
        check(helpers)

        # Garbage within a link's stream cannot be skipped, so its host is given up.
        line.send(packet.pack(packet.DATA, "stranger", host, data=b"\xff" * 9))
        error = wait_until(lambda: helpers.run.call(int).exception(30))
    assert isinstance(error, SupervisionError) and "whose messages could not be read" in str(error), error
    attach()


logging.getLogger("monarch").disabled = True
sys.modules["monarch.actor"].unhandled_fault_hook = lambda _: None
spoil_local_processes()
own_worker = Worker()
try:
    spoil_worker(own_worker)
finally:
    own_worker.stop()
print("all works")
