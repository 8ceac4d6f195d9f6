from hypothesis import given
from hypothesis import strategies as st

from monarch.logs.merge import StreamMerger, merge

outputs = st.lists(st.lists(st.sampled_from(["a", "b", "c", "", "é✓"]), max_size=12), min_size=1, max_size=5)


def lines_of(blocks, rank):
    return [line for block in blocks if rank in block.ranks for line in block.lines]


def text(blocks):
    return "".join(block.text() for block in blocks)


@given(outputs, st.data())
def test_each_rank_keeps_exactly_its_lines_however_they_arrive(outputs, data):
    merger, blocks = StreamMerger(range(len(outputs))), []
    unsent = dict(enumerate(outputs))
    while ranks := [rank for rank in unsent if unsent[rank]]:
        rank, size = data.draw(st.sampled_from(ranks)), data.draw(st.integers(1, 4))
        merger.feed(rank, unsent[rank][:size])
        unsent[rank] = unsent[rank][size:]
        if data.draw(st.booleans()):
            blocks += merger.take()
    blocks += merger.finish()
    assert [lines_of(blocks, rank) for rank in range(len(outputs))] == outputs


@given(st.integers(2, 5), st.lists(st.one_of(st.none(), st.integers(0, 1)), max_size=15))
def test_lines_that_all_ranks_print_are_shown_once_among_private_ones(size, script):
    lines = {rank: [f"{step}" for step, owner in enumerate(script) if owner in (None, rank)] for rank in range(size)}
    assert sum(len(block.lines) for block in merge(lines)) == len(script)


def test_a_line_waits_one_round_for_the_other_ranks():
    merger = StreamMerger(range(3))
    merger.feed(0, ["ready", "alone"])
    assert merger.take() == []
    merger.feed(2, ["ready"])
    assert text(merger.take()) == "[0,2] ready\n[0] alone\n"
    for rank in range(3):
        merger.feed(rank, ["all"])
    assert text(merger.take()) == "[0-2] all\n"
