import re

from monarch_kernel import transcript
from monarch_kernel.transcript import Transcript


def flood(lines):
    shown = []
    output = Transcript("mesh", [0], shown.append)
    for line in lines:
        output.feed(0, 1, f"{line}\n".encode())
        output.round()
    output.close()
    return ["".join(text for descriptor, text in shown if descriptor == stream) for stream in (1, 2)]


def test_what_is_shown_stays_under_jupyters_limit():
    out, err = flood(["✓" * 100_000] * 30)
    assert len(out.encode()) < 3_000_000
    assert out.count("\n") + sum(map(int, re.findall(r"(\d+) lines? left out", err))) == 30


def test_a_log_that_cannot_be_written_stops_nothing(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    out, err = flood(["x" * transcript.BURST_BYTES, "last"])
    assert out == "[0] last\n"
    assert "1 line left out; the output could not all be saved (Not a directory)" in err
