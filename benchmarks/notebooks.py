"""What a user of each notebook tool types to start ranks, run a cell on them and send them a tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from benchmarks import outputs
from benchmarks.kernel import Execution
from benchmarks.model import OURS_NAME, Role

RANKS = 8


@dataclass(frozen=True, kw_only=True)
class Notebook:
    name: str
    role: Role
    kernel_module: str
    read_output: Callable[[Execution], outputs.LinesByRank]
    ranks: int = RANKS
    env: Mapping[str, str] = field(default_factory=dict)
    start: str = ""  # a kernel cell that starts the ranks
    stop: str = ""  # a kernel cell that ends them, where shutting the kernel down is not enough
    cell_magic: str = ""  # the line that sends a cell to the ranks
    rank_setup: str = ""  # defines `torch` and `rank` on the ranks
    push: str = ""  # a kernel cell that gives the ranks the kernel's `t`; empty if there is no way
    push_setup: str = ""  # runs in the kernel once `t` exists, untimed

    def on_ranks(self, code: str) -> str:
        return f"{self.cell_magic}\n{code}".lstrip()


MONARCH = Notebook(
    name=OURS_NAME,
    role=Role.OURS,
    kernel_module="monarch_kernel",
    read_output=outputs.read_monarch,
    start=f"%monarch start {RANKS}",
    cell_magic="%%remote",
    push="%monarch push t",
)

IPYPARALLEL = Notebook(
    name="ipyparallel",
    role=Role.PEER,
    kernel_module="ipykernel_launcher",
    read_output=outputs.read_ipyparallel,
    start=(
        "import ipyparallel\n"
        f"cluster = ipyparallel.Cluster(n={RANKS})\n"
        "view = cluster.start_and_connect_sync()[:]\n"
        "view.block = True\n"
        "view.activate()\n"
        "view.scatter('rank', view.client.ids, flatten=True)"
    ),
    stop="cluster.stop_cluster_sync()",
    cell_magic="%%px",
    rank_setup="import torch",
    push="view.push({'t': t})",
)

JUPYTER_DISTRIBUTED = Notebook(
    name="jupyter-distributed",
    role=Role.PEER,
    kernel_module="jupyter_distributed.kernel",
    read_output=outputs.read_jupyter_distributed,
    env={"JUPYTER_DISTRIBUTED_WORLD_SIZE": str(RANKS)},
    rank_setup="import os, torch\nrank = int(os.environ['RANK'])",
)

PLAIN = Notebook(
    name="One plain kernel (the limit)",
    role=Role.LIMIT,
    kernel_module="ipykernel_launcher",
    read_output=outputs.read_plain,
    ranks=1,
    rank_setup="import torch\nrank = 0",
    push="spare.copy_(t);",
    push_setup="spare = t.clone()",
)

NOTEBOOKS = [MONARCH, IPYPARALLEL, JUPYTER_DISTRIBUTED, PLAIN]
