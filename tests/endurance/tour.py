"""One user's way through the product, from a soft limit of 1,024 files. It leaves the kept mesh `work`."""

import os
import resource
from pathlib import Path

from tests.support import Kernel, monarch

HOLD = "import os; held = [os.open('/dev/null', os.O_RDONLY) for _ in range(1100)]"
ACTOR = """
from monarch.actor import Actor, endpoint, this_host
from monarch.rdma import RDMABuffer
class Keeper(Actor):
    @endpoint
    def lend(self):
        self.data = torch.arange(20 << 20, dtype=torch.int32)
        print("lending")
        return RDMABuffer(self.data)
copy = torch.empty(20 << 20, dtype=torch.int32)
monarch_kernel.current().procs.slice(gpus=1).spawn("keeper", Keeper).lend.call_one().get().read_into(copy).get()
assert copy[-1] == len(copy) - 1
"""

Path("nearby.py").write_text("ONE = 1")
kernel = Kernel(Path.cwd())
try:
    kernel.ok(f"import monarch_kernel, torch\n%monarch start 2 --name work --keep\n{HOLD}")
    total = "import nearby; x = torch.tensor(rank + nearby.ONE); dist.all_reduce(x, group=dist.new_group()); print(x)"
    assert kernel.ok(f"%%remote\n{HOLD}\n{total}").stdout == "[0-1] tensor(3)\n"
    assert "AssertionError" in kernel.fails("%%remote\nassert rank\ndist.barrier()").error

    kernel.ok("large = torch.ones(20 << 20)\n%monarch push large")  # More than /dev/shm holds.
    kernel.ok("%remote large += rank\n%monarch pull large --ranks 1\nassert large.eq(2).all()")
    assert "lending" in kernel.ok(ACTOR).stdout

    running = kernel.send("%%remote\nbreakpoint()\nuid = os.getuid()")
    kernel.answer("p 6 * 7")
    kernel.answer("c")
    assert (kernel.finish(running).status, "[0-1] 42" in running.stdout) == ("ok", True), running
    assert "tensor(3)" in kernel.ok("%monarch logs --text").stdout
finally:
    kernel.shut_down()

assert "[0-1] tensor(3)" in (logs := monarch("logs", "work")).stdout, logs
assert monarch("stacks", "work").returncode == 0
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
exec(HOLD)
import monarch_kernel  # noqa: E402

mesh = monarch_kernel.attach("work")
assert mesh.pull("uid").values() == [os.getuid()] * 2
mesh.detach()
