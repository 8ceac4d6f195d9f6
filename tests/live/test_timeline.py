from hypothesis import given
from hypothesis import strategies as st

from monarch.logs.format import STDERR, STDOUT, Chunk
from monarch_kernel.live.timeline import OPEN_SECONDS, Timeline


def chunk(time, rank, text, level=20):
    return Chunk(time, rank, STDOUT, level, 1, "", text + "\n")


def shown(*arrivals):
    timeline = Timeline()
    settled = [passage for chunks in arrivals for passage in timeline.add(chunks)]
    return settled + timeline.open


def rows(*arrivals):
    return [(passage.ranks, line) for passage in shown(*arrivals) for line in passage.text.split("\n")]


def test_a_line_is_shown_at_once_and_joined_by_a_later_rank():
    first, second = [chunk(1.9, 0, "I am 0\nready\nset")], [chunk(2.8, 1, "I am 1\nready\nset")]
    assert rows(first) == [((0,), "I am 0"), ((0,), "ready"), ((0,), "set")]
    assert rows(first, second) == [((0,), "I am 0"), ((1,), "I am 1"), ((0, 1), "ready"), ((0, 1), "set")]


def test_lines_far_apart_or_of_other_levels_do_not_merge():
    assert len(rows([chunk(1, 0, "done"), chunk(1.1 + 2 * OPEN_SECONDS, 1, "done")])) == 2
    assert len(rows([chunk(1, 0, "done"), chunk(1, 1, "done", level=40)])) == 2


def test_different_lines_are_in_order_of_time():
    chunks = [chunk(step / 10 + rank / 100, rank, f"{step} on {rank}") for step in range(3) for rank in range(2)]
    assert [line for _, line in rows(chunks)] == [each.text[:-1] for each in chunks]


def test_little_stays_open_in_a_flood():
    timeline = Timeline()
    timeline.add([chunk(1, 0, f"line {number}") for number in range(5000)])
    assert 0 < len(timeline.open) <= 512


lines = st.lists(st.sampled_from(["a", "b", "c", "", "\u0100", "\u0101a"]), min_size=1, max_size=4)
chunks = st.builds(
    Chunk,
    time=st.floats(0, 5),
    rank=st.integers(0, 3),
    stream=st.sampled_from([STDOUT, STDERR]),
    level=st.sampled_from([20, 40]),
    cell=st.integers(0, 1),
    origin=st.just(""),
    text=lines.map(lambda lines: "\n".join(lines) + "\n"),
)


@given(st.lists(st.lists(chunks, max_size=12), max_size=5))
def test_the_lines_with_a_rank_are_exactly_its_own_in_order(arrivals):
    def by_rank_and_stream(chunks):
        found = {}
        for each in chunks:
            found.setdefault((each.rank, each.stream), []).extend(
                (each.level, each.cell, text) for text in each.lines()
            )
        return found

    written = by_rank_and_stream(each for chunks in arrivals for each in chunks)
    assert by_rank_and_stream(each for passage in shown(*arrivals) for each in passage.chunks()) == written
