import random

from hypothesis import given
from hypothesis import strategies as st

from monarch.links import link as links
from monarch.links.link import Link


class Pair:
    """Two ends, and the packets that are under way to each."""

    def __init__(self):
        self.under_way, self.taken = ([], []), ([], [])
        self.ends = [
            Link(
                lambda *packet, to=1 - at: self.under_way[to].append(packet),
                lambda data, at=at: self.taken[at].append(bytes(data)),
            )
            for at in (0, 1)
        ]

    def deliver(self, to, position=0):
        kind, counts, data = self.under_way[to].pop(position)
        self.ends[to].receive(kind, counts, memoryview(data))

    def settle(self):
        while any(self.under_way):
            self.deliver(0 if self.under_way[0] else 1)


@given(st.integers(0, 2**32), st.floats(0, 0.6))
def test_chunks_arrive_once_and_in_order_whatever_happens_to_packets(seed, loss):
    chance, pair, sent = random.Random(seed), Pair(), ([], [])
    for step in range(300):
        at, under_way = (at := chance.randrange(2)), pair.under_way[at]
        action = chance.random()
        if action < 0.2:
            chunks = [b"%d.%d" % (step, part) for part in range(chance.randint(1, 3))]
            sent[1 - at].extend(chunks)
            pair.ends[at].send(chunks)
        elif action < 0.25:
            pair.ends[at].tick()
        elif under_way and chance.random() < loss:
            del under_way[: chance.randint(1, 4)]
        elif under_way and action < 0.35:
            under_way.append(chance.choice(under_way))
        elif under_way:
            pair.deliver(at, chance.randrange(len(under_way)) if action < 0.5 else 0)
        assert pair.taken[at] == sent[at][: len(pair.taken[at])]
    pair.settle()
    for end in pair.ends:
        end.tick()
    pair.settle()
    assert pair.taken == sent


def test_a_sender_holds_only_a_window_of_a_large_message():
    pair, made = Pair(), []
    pair.ends[0].send(made.append(at) or bytes(1 << 20) for at in range(100))
    assert len(made) <= links._WINDOW >> 20
    pair.settle()
    assert len(pair.taken[1]) == 100
