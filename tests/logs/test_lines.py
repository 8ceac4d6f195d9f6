import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from monarch.logs import tags
from monarch.logs.lines import LONGEST_LINE, LineCutter
from monarch.logs.tags import Tag


def cut(data, sizes=(1,)):
    cutter, text, turn = LineCutter(), "", 0
    while data:
        size, turn = sizes[turn % len(sizes)], turn + 1
        text += cutter.feed(data[:size])
        data = data[size:]
    return text + cutter.finish()


@given(
    st.lists(st.sampled_from(["", " ", "a ", "é✓", "\x1b[31mred\x1b[0m", "\x1e"]), max_size=10),
    st.sampled_from(["\n", "\r\n"]),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
)
def test_plain_lines_come_out_as_they_went_in(written, ending, sizes):
    assert cut("".join(line + ending for line in written).encode(), sizes) == "".join(f"{line}\n" for line in written)


def test_odd_bytes_carriage_returns_and_unfinished_lines():
    assert cut(b"dos\r\n10%\r99%\r100%\n\xff\nno end") == "dos\n100%\n\\xff\nno end\n"


def test_an_endless_line_is_not_held_for_ever():
    assert LineCutter().feed(b"x" * (LONGEST_LINE + 1)) == "x" * (LONGEST_LINE + 1) + "\n"


class Screen(io.StringIO):
    def __init__(self):
        super().__init__()
        self.cutter, self.finished = LineCutter(), ""

    def write(self, text):
        self.finished += self.cutter.feed(text.encode())


@pytest.fixture
def bar(monkeypatch):
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    screen = Screen()
    return screen, lambda name, **options: tqdm(
        range(3), name, file=screen, mininterval=0, bar_format="{desc} {n}", **options
    )


def test_nested_bars_are_rows_until_they_end(bar):
    screen, new = bar
    for outer in new("outer"):
        for inner in new("inner", leave=False):
            assert screen.cutter.unfinished() == [f"outer {outer}", f"inner {inner}"]
    assert screen.finished + screen.cutter.finish() == "outer 3\n"


def test_a_bar_that_has_ended_is_let_go_while_the_next_is_drawn(bar):
    screen, new = bar
    list(new("first"))
    second = new("second")
    assert screen.cutter.settle(600) == ""
    assert screen.cutter.settle(0) == "first 3\n"
    assert screen.cutter.unfinished() == ["second 0"]
    second.close()


def test_a_bar_with_a_position_leaves_no_blank_lines(bar):
    screen, new = bar
    list(new("third", position=3))
    assert screen.finished + screen.cutter.finish() == "third 3\n"


@given(st.lists(st.tuples(st.sampled_from([None, Tag(1, 20, 7, ""), Tag(2, 40, 0, "é")]), st.integers(1, 9000))))
def test_tags_come_off_as_they_went_on(writes):
    pipe = b"".join(b"".join(tags.wrap(tag, b"x" * size)) if tag else b"x" * size for tag, size in writes)
    spelt_out = [(tag, byte) for tag, data in tags.unwrap(pipe) for byte in data]
    assert spelt_out == [(tag, ord("x")) for tag, size in writes for _ in range(size)]
