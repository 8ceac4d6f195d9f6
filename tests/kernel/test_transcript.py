import json

from hypothesis import given
from hypothesis import strategies as st

from monarch.logs.format import DISPLAY, STDOUT, Chunk
from monarch_kernel.history import History
from monarch_kernel.protocol import Display
from monarch_kernel.transcript import Budget, Transcript


def chunk(rank, text):
    return Chunk(0, rank, STDOUT, 20, 1, "", f"{text}\n")


def message(rank, value):
    return Chunk(0, rank, DISPLAY, STDOUT, 1, "", json.dumps(value) + "\n")


def test_what_is_shown_stays_under_jupyters_limits_and_the_rest_is_counted():
    transcript, shown = Transcript([0], Budget(), lambda: "the log"), []
    for number in range(30):
        transcript.feed(chunk(0, "✓" * 100_000))
        for each in range(100):
            transcript.feed(message(0, [f"{number}.{each}", "", [{"text/plain": "x"}, {}]]))
    shown = transcript.take(is_last=True)[1]
    lines = [line for piece in shown if not isinstance(piece, Display) for line in piece[1].lines]
    displays = sum(isinstance(piece, Display) for piece in shown)
    assert len("".join(lines).encode()) < 2_000_000
    assert 100 < displays < 1000
    assert lines[-2:] == [
        f"... {32 - len(lines)} lines left out; the log",
        f"... {3000 - displays:,} displays left out; the log",
    ]


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["a", "b", "display", "clear", "round"])), max_size=30))
def test_each_rank_is_left_with_what_it_showed_after_its_last_clear(steps):
    transcript, history, expected = Transcript(range(3), Budget(), str), History(), [[], [], []]

    def take(is_last):
        clears, pieces = transcript.take(is_last)
        for clear in clears:
            history.clear(clear)
        for piece in pieces:
            history.add(piece)

    for rank, step in steps:
        if step == "round":
            take(False)
        elif step == "clear":
            transcript.feed(message(rank, False))
            expected[rank].clear()
        else:
            shown = message(rank, ["key", "", [{"text/plain": step}, {}]]) if step == "display" else chunk(rank, step)
            transcript.feed(shown)
            expected[rank].append(step)
    take(True)
    left = [[], [], []]
    for piece in history.pieces(""):
        ranks, lines = (piece.bundles, ["display"]) if isinstance(piece, Display) else piece[1][:2]
        for rank in ranks:
            left[rank] += lines
    assert left == expected
