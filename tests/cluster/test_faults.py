"""A notebook whose hosts lose their network."""

import sys
from pathlib import Path

from tests.support import is_alive, our_processes, wait_until

ALL_REDUCE = "%remote x = torch.ones(1); dist.all_reduce(x); print(x.item())"


def test_debugging_stacks_tensors_and_deaths_work_across_hosts(login_kernel):
    login_kernel.ok("%monarch start 1 --on ssh://n1,n2\n%remote kept = rank")
    rows = login_kernel.ok("%monarch status").stdout.splitlines()[2:]
    assert [(row.split()[3], "MB" in row) for row in rows] == [("n1", True), ("n2", True)]

    cell = login_kernel.send("%%remote\nbreakpoint()\npass", allow_stdin=True)
    login_kernel.answer("cast ranks(:) p 'rank', kept")
    login_kernel.answer("continue")
    assert "('rank', 1)" in login_kernel.finish(cell).stdout

    login_kernel.ok("%%remote --bg --ranks 1\nimport ctypes\nctypes.PyDLL(None).sleep(4)")
    wait_until(lambda: "[1] running on line 2" in login_kernel.ok("%monarch stacks").stdout)
    login_kernel.ok("%monarch wait")

    login_kernel.ok("""
        import monarch, monarch_kernel, torch
        from monarch.actor import Actor, endpoint
        from monarch.rdma import RDMABuffer

        class Reader(Actor):
            @endpoint
            def read(self, buffer):
                buffer.read_into(memoryview(copy := bytearray(buffer.size()))).get()
                return buffer.last_path, sum(copy)

        procs = monarch_kernel.current().procs
        with procs.activate():
            total = (procs.rank_tensor("hosts") + 1).reduce("hosts")
        read = procs.spawn("reader", Reader).read.call(RDMABuffer(torch.ones(500_000, dtype=torch.uint8))).get()""")
    assert login_kernel.value("(int(monarch.inspect(total)), read.values())") == (3, [("transport", 500_000)] * 2)

    died = login_kernel.fails("%%remote\nimport os\nif rank == 1: os.abort()\ndist.barrier()")
    assert "on n2) was killed by SIGABRT" in died.error and "if rank == 1: os.abort()" in died.error
    login_kernel.ok("%monarch restart --ranks 1")
    assert login_kernel.ok(ALL_REDUCE).stdout == "[0-1] 2.0\n"


def test_a_host_that_is_cut_off_is_named_and_can_be_replaced(cluster, login_kernel, new_worker):
    for node in ("n1", "n2"):
        new_worker("tcp://0.0.0.0:26600", prefix=cluster.prefix(node))
    login_kernel.ok("%monarch start 1 --on tcp://n1,tcp://n2\n%remote kept = 40 + rank; pair = dist.new_group([0, 1])")
    cell = login_kernel.send("%%remote\nimport time\nprint('training')\nwhile True: dist.barrier(); time.sleep(0.05)")
    login_kernel.read_until(cell, lambda cell: "training" in cell.stdout)
    cluster.cut_off("n1")  # It has torch's store, too.
    assert "was lost with its host n1, which has not answered" in login_kernel.finish(cell).error
    assert login_kernel.ok("%remote --ranks 1 print(kept)").stdout == "[1] 41\n"
    cluster.mend()
    login_kernel.ok("%monarch restart --ranks 0")
    assert login_kernel.ok(ALL_REDUCE).stdout == "[0-1] 2.0\n"
    assert login_kernel.ok("%remote dist.barrier(dist.new_group()); print('kept' in dir())").stdout.count("True") == 1


def test_a_restart_finds_out_that_a_host_has_just_gone(cluster, login_kernel):
    login_kernel.ok("%monarch start 1 --on ssh://n1 --backend none")
    (ssh,) = (process for process in our_processes() if process.name() == "ssh")
    tunnel = Path(ssh.cmdline()[ssh.cmdline().index("-L") + 1].partition(":")[0])
    assert tunnel.exists()
    ssh.kill()
    login_kernel.ok("%monarch restart")
    assert login_kernel.ok("%remote print(rank)").stdout == "[0] 0\n"
    assert not tunnel.exists()


def test_a_killed_worker_leaves_no_tunnel(login_kernel):
    login_kernel.ok("%monarch start 1 --on ssh://n1 --backend none")
    (worker,) = (process for process in our_processes() if process.cmdline()[-2:-1] == ["--tunnel"])
    folder = Path(worker.cmdline()[-1]).parent
    assert folder.exists()
    worker.kill()
    wait_until(lambda: not folder.exists())


def test_a_short_break_and_a_firewall_between_hosts_cost_no_message(cluster, login_kernel):
    login_kernel.ok("""
        import time
        from monarch.actor import Actor, endpoint
        from monarch_kernel import current

        class Counter(Actor):
            def __init__(self):
                self.heard, self.sent, self.goes_on = [], 0, True
            @endpoint
            def hear(self, number):
                self.heard.append(number)
            @endpoint
            def count(self, own, other):
                if self.goes_on:
                    other.hear.broadcast(self.sent)
                    self.sent += 1
                    time.sleep(0.005)
                    own.count.broadcast(own, other)
            @endpoint
            def end(self, other):
                self.goes_on = False
                return self.sent, other.recall.call_one().get()
            @endpoint
            def recall(self):
                return self.heard

        %monarch start 1 --on ssh://n1,n2 --backend none
        counters = current().procs.spawn("counters", Counter)
        first, second = counters.slice(hosts=0), counters.slice(hosts=1)
        first.count.broadcast(first, second)""")

    def wait_for_more():
        heard = login_kernel.value("len(second.recall.call_one().get())")
        wait_until(lambda: login_kernel.value("len(second.recall.call_one().get())") > heard + 100)

    wait_for_more()
    assert "10.77.0.12" in cluster.run("n1", "ss -Htn"), "the hosts talk directly"
    cluster.cut_off("n2")
    login_kernel.ok("pending = second.recall.call_one()")
    login_kernel.ok("time.sleep(2); assert not pending.done(), pending.get()")
    cluster.mend()
    login_kernel.ok("pending.get()")
    wait_for_more()
    cluster.part_nodes()
    wait_for_more()
    assert login_kernel.value("(lambda sent, heard: heard == list(range(sent)))(*first.end.call_one(second).get())")


def test_procs_end_when_their_client_has_been_out_of_reach(cluster, login_kernel, new_worker):
    patience = "from monarch.hosts import guest; guest.ABANDONED_AFTER_SECONDS = 2"
    command = [sys.executable, "-uc", f"{patience}; from monarch_kernel.cli import worker; worker()"]
    new_worker("tcp://0.0.0.0:26600", prefix=cluster.prefix("n1"), command=command)
    login_kernel.ok("from monarch.actor import attach_to_workers")
    before = set(our_processes())
    login_kernel.ok("hosts = attach_to_workers(workers=['tcp://n1']); hosts.spawn_procs({'gpus': 2}).get()")
    started = set(our_processes()) - before
    assert len(started) == 4, "an agent, a fork server and two procs"
    cluster.cut_off("n1")
    wait_until(lambda: not any(is_alive(process.pid) for process in started))
    cluster.mend()
    login_kernel.ok("hosts.stop().get()\nattach_to_workers(workers=['tcp://n1']).get().stop().get()")
