import pytest

from monarch.logs.format import NOTICE, STDOUT, Chunk
from monarch.logs.store import LogWriter
from monarch.runtime.messages import NewLog
from monarch_kernel.live import tail as tail_module
from monarch_kernel.live.tail import Filter, Tail


@pytest.fixture
def write(tmp_path, monkeypatch):
    for name, size in {"RECENT_BYTES": 2000, "BATCH_BYTES": 1000, "MOST_BEHIND_BYTES": 8000}.items():
        monkeypatch.setattr(tail_module, name, size)
    writer = LogWriter(NewLog(str(tmp_path), "{}"))
    yield lambda numbers: writer.write([Chunk(n, n % 2, STDOUT, 20, 1, "", f"Line \x1b[1m{n}\n") for n in numbers])
    writer.close()


def read(tail):
    """What a browser would hold: the number of each line, or the text of a notice."""
    settled, still_open, first = [], [], tail.number
    while batch := tail.next_batch():
        assert batch["number"] == first
        settled, still_open, first = settled + batch["settled"], batch["open"], first + 1
    return [each.text if each.stream == NOTICE else int(each.text.split("m")[1]) for each in settled + still_open]


def test_an_empty_log_still_has_a_first_batch(tmp_path):
    tail = Tail(tmp_path / "missing", Filter())
    assert tail.next_batch() == {"number": 0, "settled": [], "open": [], "isPartial": False}
    assert tail.next_batch() is None


def test_it_begins_with_the_recent_lines(tmp_path, write):
    write(range(1000))
    assert Tail(tmp_path, Filter()).next_batch()["isPartial"]
    numbers = read(Tail(tmp_path, Filter()))
    assert numbers == list(range(numbers[0], 1000))
    assert 900 < numbers[0] < 980


@pytest.mark.parametrize("chosen", [Filter(ranks=[1], text="line 1"), Filter([1], text=r"^Line 1\d*$", is_regex=True)])
def test_older_lines_come_too_if_they_pass_the_filter(tmp_path, write, chosen):
    write(range(1000))
    *older, notice = (everything := read(Tail(tmp_path, chosen)))[:57]
    assert older == [number for number in range(1, 200, 2) if str(number).startswith("1")]
    assert "only the lines that matched" in notice
    assert everything[57:] == list(range(everything[57], 1000))


def test_no_line_is_lost_or_doubled_where_the_search_ends(tmp_path, write):
    write(range(150))
    assert [line for line in read(Tail(tmp_path, Filter(text="line"))) if isinstance(line, int)] == list(range(150))


def test_a_pattern_that_only_the_browser_takes_is_reported(tmp_path, write):
    write(range(1000))
    lines = read(Tail(tmp_path, Filter(text="(?<name>1)", is_regex=True)))
    assert "Python rejects the pattern" in lines[0]
    assert lines[-1] == 999


def test_a_flood_is_skipped_and_says_so(tmp_path, write):
    tail = Tail(tmp_path, Filter())
    tail.next_batch()
    write(range(1000))
    notice, *numbers = read(tail)
    assert "came too fast to show" in notice
    assert numbers == list(range(numbers[0], 1000))
