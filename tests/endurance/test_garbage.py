import subprocess
import sys

from tests.endurance.sandbox import ROOT


def test_malformed_messages_and_packets_end_no_process_and_hang_nobody():
    command = [sys.executable, "-m", "tests.endurance.garbage", "0", "300"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, cwd=ROOT)
    assert result.stdout == "all works\n", result.stderr[-3000:]
    assert "could not be handled" in result.stderr
