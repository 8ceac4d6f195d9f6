import os
import sys
import time
from pathlib import Path

import pytest

from monarch.collectives import gloo_loops
from monarch_kernel import RemoteError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def slack_by_thread(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    return [
        ((each / "comm").read_text(), int(Path("/proc", each.name, "timerslack_ns").read_text())) for each in threads
    ]


def test_only_the_loop_of_the_default_group_oversleeps_before_and_after_a_recovery(start):
    mesh = start(2, backend="gloo")
    mesh.run("other = dist.new_group()")
    pid = mesh.run("import os; os.getpid()", ranks=0, out=True)
    for _ in range(2):
        try:
            threads = slack_by_thread(pid)
        except PermissionError:
            pytest.skip("needs CAP_SYS_NICE")
        assert [name for name, _ in threads].count("gloo_tcp_loop\n") == 2
        assert [name for name, slack in threads if slack > 10**6] == ["gloo_tcp_loop\n"]
        with pytest.raises(RemoteError, match="ZeroDivisionError"):
            mesh.run("1 / rank; dist.barrier()")


def test_a_loop_that_is_kept_awake_outruns_one_that_is_not(start):
    def outrun(dist):
        def wakings(thread):
            status = Path(f"/proc/{os.getpid()}/task/{thread}/status").read_text()
            return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])

        (drowsy,) = gloo_loops.running()
        before = wakings(drowsy)
        with gloo_loops.kept_awake():
            while wakings(drowsy) < before + 50:  # By then it has chosen the loops to wake.
                time.sleep(0.01)
            before, group = wakings(drowsy), dist.new_group()
            (plain,) = set(gloo_loops.running()) - {drowsy}
            while wakings(drowsy) - before < 2 * wakings(plain) + 50:
                time.sleep(0.01)
        dist.barrier(group)
        dist.barrier()

    mesh = start(2, backend="gloo")
    mesh.push(outrun=outrun)
    mesh.run("outrun(dist)", timeout=30)
