import os
import re
import tempfile
import time
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from monarch.logs import format, query, store
from monarch.logs.format import NOTICE, STDOUT, Chunk
from monarch.logs.query import Query
from monarch.logs.reader import LogReader
from monarch.logs.similar import Summary
from monarch.logs.store import LogWriter
from monarch.runtime.messages import NewLog

texts = st.lists(st.sampled_from(["", "1 2", "nan", "é\u2028✓", "\x1b[1mn\x1b[0man"]), min_size=1, max_size=4)
chunks = st.builds(
    Chunk,
    st.just(1.5),
    st.integers(0, 2),
    st.integers(1, 3),
    st.just(20),
    st.integers(0, 1),
    st.sampled_from(["", "an actor"]),
    texts.map(lambda lines: "\n".join(lines) + "\n"),
)


def by_line(chunks):
    return [chunk._replace(text=line) for chunk in chunks for line in chunk.lines()]


def read_all(reader, size=1 << 20):
    return [chunk for batch in iter(lambda: reader.read(size), []) for chunk in batch]


def line(text):
    return [Chunk(1.0, 0, STDOUT, 20, 0, "", f"{text}\n")]


@given(
    st.lists(st.lists(chunks, min_size=1, max_size=3), max_size=12),
    st.integers(1, 80),
    st.sampled_from(["^nan$", "1", "^$"]),
)
def test_readers_get_what_was_written_whenever_they_read(batches, size, pattern):
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "log")
        writer = LogWriter(NewLog(str(folder), "{}"), most_bytes=6000)
        follower, followed = LogReader(folder), []
        for batch in batches:
            writer.write(batch)
            followed += follower.read(size)
        writer.close()
        written = by_line(chunk for batch in batches for chunk in batch)
        assert by_line(followed + read_all(follower, size)) == written
        matching = [each for each in written if re.search(pattern, re.sub(r"\x1b\[\dm", "", each.text))]
        assert by_line(read_all(LogReader(folder, re.compile(pattern)), size)) == matching


def test_a_log_of_the_first_version_is_read():
    folder = Path(__file__).with_name("version_1")
    assert "".join(query.read(folder, Query(range(2)))).splitlines() == [
        "... 2.0 MB of older lines were deleted, as the log was full",
        "[0-1] ready",
        "[0] loss 0.5",
        "[1] loss nan",
        "[1] bad é",
    ]
    assert read_all(LogReader(folder))[-1] == Chunk(1798938002.0, 1, 2, 40, 0, "my scorer", "bad é\n")


def test_a_line_cannot_pass_for_a_header(tmp_path):
    writer = LogWriter(NewLog(str(tmp_path), "{}"))
    writer.write(line("\x1e9.0 5 2 40 0 \nmine"))
    writer.close()
    assert [(chunk.rank, len(chunk.lines())) for chunk in read_all(LogReader(tmp_path))] == [(0, 2)]


def test_the_cap_deletes_the_oldest_lines_and_says_so(tmp_path):
    writer = LogWriter(NewLog(str(tmp_path), "{}"), most_bytes=10_000)
    for number in range(2000):
        writer.write(line(number))
    writer.close()
    assert 9000 < sum(path.stat().st_size for path in tmp_path.glob("*.log")) <= 10_000
    notice, *kept = read_all(LogReader(tmp_path))
    assert (notice.stream, "older lines were deleted" in notice.text) == (NOTICE, True)
    assert [int(chunk.text) for chunk in kept] == list(range(2000 - len(kept), 2000))
    tail = LogReader(tmp_path)
    tail.skip_to_last(2 * len(format.encode(kept[-1])) + 5)
    assert read_all(tail) == kept[-2:]


def test_only_logs_that_have_ended_expire(tmp_path):
    ages = {"running": 30, "old": 8, "large": 2, "recent": 1}
    writers = {name: LogWriter(NewLog(str(tmp_path / name), "{}")) for name in ages}
    for name, writer in writers.items():
        writer.write(line("x" * 1000))
        for path in (tmp_path / name).iterdir():
            os.utime(path, (0, time.time() - ages[name] * 86400))
        if name != "running":
            writer.close()
    store.expire(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["large", "recent", "running"]
    store.expire(tmp_path, most_bytes=1500)
    assert sorted(os.listdir(tmp_path)) == ["recent", "running"]
    writers["running"].close()


def test_lines_are_similar_strictly_below_the_threshold():
    summary = Summary()
    for rank, text in enumerate(["a" * 20, "a" * 18 + "bb", "a" * 17 + "ccc", "", ""]):
        summary.add(rank, text)
    assert [re.sub(r"\x1b\[\d+m", "", text) for text in summary.take()[1:-2]] == [
        f"[2 similar log lines] [0-1] {'a' * 20}",
        f"[1 similar log lines] [2] {'a' * 17}ccc",
        "[2 similar log lines] [3-4] ",
    ]
    assert summary.take() == []
