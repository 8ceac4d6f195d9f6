"""%%remote and %monarch, in a real kernel."""

import pytest

from tests.support import is_alive, lines_of, wait_until


@pytest.fixture
def mesh(kernel):
    assert "Started shared-one: 4 ranks (gpus=4, " in kernel.ok("%monarch start 4 --backend gloo").stdout
    return kernel


def test_lines_and_results_are_grouped_by_rank(mesh):
    result = mesh.ok("%%remote\ndist.barrier(); print('ready'); print('half', rank // 2)\ntorch.eye(2) * (rank == 3)")
    assert [lines_of(result.stdout, rank) for rank in (0, 3)] == [["ready", "half 0"], ["ready", "half 1"]]
    assert result.shown == [
        "[0-2] tensor([[0., 0.],\n              [0., 0.]])",
        "[3] tensor([[1., 0.],\n            [0., 1.]])",
    ]
    assert mesh.ok("%remote rank;").shown == []


def test_only_the_display_travels(mesh):
    code = "%%remote\nimport threading\nclass Rich:\n  lock = threading.Lock()\n  def _repr_html_(s): return '<b>x</b>'"
    assert mesh.ok(code + "\nRich()").displays[-1]["text/html"] == "<b>x</b>"


def test_equal_tracebacks_show_once_with_the_source(mesh):
    result = mesh.fails("%%remote\n\ndef check():\n    assert rank == 0, 'not first'\ncheck()")
    assert result.error.startswith("[1-3] Traceback (most recent call last):")
    assert ", line 3, in check\n    assert rank == 0, 'not first'" in result.error
    assert result.error.count("AssertionError: not first") == 1
    assert result.error.count("File ") == 2


def test_options_and_code_are_taken_as_typed(mesh):
    mesh.ok("x = 'kernel'")
    mesh.ok("%remote x = 'rank'")
    assert mesh.ok("""%remote --RANKS [1, 3] print(f"{x}  $x # --out y")""").stdout == "[1,3] rank  $x # --out y\n"
    mesh.ok("%%remote --ranks gpus = (0, 2) --out=pair  # a comment\r\ny = rank * 10\r\ny\r\n")
    mesh.ok("%remote --ranks 3 --out one -rank")
    assert mesh.value("(pair.values(), one)") == ([0, 20], -3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%remote --rnaks 0 x = 2", "has no option --rnaks. Did you mean --ranks?"),
        ("%remote --ranks 0,,1 x = 2", "--ranks 0,,1 x = 2\n              ^"),
        ("%remote --ranks 4 x = 2", "There is no rank 4: the mesh has ranks 0-3."),
        ("%remote --ranks 0x = 2", "Unexpected 'x'"),
        ("%remote --out 1y x = 2", "--out needs the name of a variable"),
        ("%remote --timeout soon x = 2", "--timeout needs a number"),
        ("%remote --mesh other x = 2", "There is no mesh named 'other'. Yours are: shared-one."),
        ("%remote --ranks", "--ranks needs a value"),
        ("%%remote 0\nx = 2", "does not understand '0'"),
        ("%%remote -t 0\nx = 2", "has no option -t. Ranks are chosen with --ranks."),
        ("%%remote --noblock\nx = 2", "--bg returns at once."),
        ("%monarch start -n 4", "has no option -n. Give the size by itself"),
        ("%monarch start --nproc_per_node=4", "Give the size by itself"),
        ("%monarch start --nnodes 2", "`hosts=2 gpus=8 --on slurm`"),
        ("%monarch scatter x", "`%monarch push NAME --scatter`"),
        ("%monarch restart 1", "To replace some ranks: %monarch restart --ranks 1"),
        ("%monarch strat 4", "Did you mean start?"),
        ("%monarch start 2", "already running, with gpus=4, not gpus=2. End it with `%monarch stop shared-one`"),
        ("%monarch start 4 --env A=1", "other --env settings"),
        ("%monarch start 100000 --name big", "Ask for fewer."),
        ("%monarch start 0 --name none", "at least 1"),
        ("%monarch start four", "'four' is not a size"),
        ("%monarch start --name ../up", "cannot name a mesh"),
        ("%monarch start --name b --backend mpi", "no backend 'mpi'"),
        ("%monarch start --env 'A=1", "quote is not closed"),
        ("%monarch push x nothing", "Nothing was pushed: in the kernel, `nothing` is not defined."),
        ("%monarch push x lock", "Nothing was pushed: `lock` cannot be pickled"),
        ("%monarch push x --scatter", "`x` cannot be scattered"),
        ("%monarch pull x few", "Nothing was pulled: on ranks 1-3, `few` is not defined. `--ranks 0` selects"),
        ("%monarch pull x lone --ranks 0", "on rank 0, `lone` cannot be pickled"),
        ("%monarch pull x lone --as y", "--as renames one variable"),
        ("%monarch use x", "`x` has the type int"),
        ("%monarch auto maybe", "Usage: %monarch auto on|off"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(mesh, line, message):
    mesh.ok("import threading; x, lock = 0, threading.Lock()\n%remote import threading; x = 1")
    mesh.ok("%remote --ranks 0 few, lone = 0, threading.Lock()")
    result = mesh.fails(line)
    assert message in result.error
    assert "Traceback" not in result.error
    assert (mesh.ok("%remote x").shown, mesh.value("x")) == (["[0-3] 1"], 0)


def test_comments_may_stand_above_a_cell_magic(mesh):
    assert mesh.ok("# Train.\n\n  # On one rank.\n%%remote --ranks 1\nrank").shown == ["[1] 1"]
    mesh.ok("%monarch auto on")
    assert mesh.ok("# Here.\n%%local\n6 * 7").shown == ["42"]


def test_a_magic_of_the_kernels_in_a_remote_cell_says_where_it_belongs(mesh):
    for line in ("%monarch status", "%remote rank"):
        assert "works only in the kernel" in mesh.fails(f"%%remote\n{line}").error


def test_a_pull_from_some_ranks_explains_its_numbering(mesh):
    assert "holds 2 values, numbered from 0" in mesh.fails("%monarch pull rank --ranks 2,3\nrank[3]").error


def test_without_a_mesh(kernel):
    for line in ("%remote 1", "%monarch", "%monarch pull x", "%monarch auto on", "%monarch stop"):
        assert kernel.fails(line).error == "There is no mesh. Start one with `%monarch start 4`."


def test_start_again_status_restart_and_stop(mesh):
    def pids():
        return [int(row.split()[2]) for row in mesh.ok("%monarch").stdout.splitlines()[2:]]

    mesh.ok("%remote x = 1")
    assert "Already running" in mesh.ok("%monarch  START gpus = 4").stdout
    assert mesh.ok("%remote x").shown == ["[0-3] 1"]
    first = pids()
    mesh.ok("%monarch restart")
    second = pids()
    assert (len(second), any(map(is_alive, first))) == (4, False)
    assert "NameError" in mesh.fails("%remote dist.barrier(); x").error
    assert mesh.ok("%monarch stop").stdout == "Stopped shared-one.\n"
    assert not any(map(is_alive, second))


def test_several_meshes(mesh):
    mesh.ok("%monarch start dp=1, tp=2 --name Small")
    assert mesh.ok("%remote world_size").shown == ["[0-1] 2"]
    assert mesh.ok("%remote --mesh shared-one world_size").shown == ["[0-3] 4"]
    assert [row.split()[:2] for row in mesh.ok("%monarch list").stdout.splitlines()[1:]] == [
        ["Small", "*"],
        ["shared-one", "gpus=4"],
    ]
    mesh.ok("%monarch stop small")
    assert "`%monarch use NAME`: shared-one" in mesh.fails("%remote 1").error
    mesh.ok("%monarch use shared-one")
    assert mesh.ok("%remote world_size").shown == ["[0-3] 4"]


def test_use_a_proc_mesh(kernel):
    kernel.ok(
        "from monarch.actor import this_host\nprocs = this_host().spawn_procs({'a': 3})\n"
        "last = procs.slice(a=slice(1, 3))"
    )
    kernel.ok("%monarch use last")
    result = kernel.ok("%%remote\nimport os\nx = torch.ones(1); dist.all_reduce(x); print(rank, x.item())")
    assert (lines_of(result.stdout, 1), result.stdout.count("\n")) == (["1 2.0"], 2)
    assert "run the cells of the mesh last" in kernel.fails("%monarch use procs").error
    kernel.ok("%monarch stop\nprocs.initialized.get()\nprocs.stop().get()")


def test_auto_mode(mesh):
    mesh.ok("x = 'kernel'\n%monarch auto on")
    assert mesh.ok("x = rank // 4\nx").shown == ["[0-3] 0"]
    assert mesh.ok("%%local\nimport asyncio\nawait asyncio.sleep(0)\n%time y = x\ny").shown == ["'kernel'"]
    assert (
        mesh.ok("# first\n%monarch push y\nz = y.upper()\n%monarch pull z --ranks 0\n!echo {z}").stdout
        == "[0-3] KERNEL\n"
    )
    assert mesh.ok("%%remote --ranks 1 --local\nprint(x)").stdout == "[1] 0\nkernel\n"
    mesh.ok("%monarch auto off")
    assert mesh.ok("x, z").shown == ["('kernel', 'KERNEL')"]


def test_auto_mode_leaves_strings_and_the_bodies_of_magics_whole(mesh):
    mesh.ok("%monarch auto on")
    assert mesh.ok("%%sh\necho before\nexit\necho after").stdout == "[0-3] before\n"
    assert mesh.ok("f'''{rank // 4}\n%monarch stop\nexit()\n'''").shown == [r"[0-3] '0\n%monarch stop\nexit()\n'"]


def test_help_has_examples(kernel):
    assert "%monarch start 4" in kernel.ok("%monarch?").help
    assert "dist.all_reduce(x)" in kernel.ok("%%remote?").help


def test_stop_in_a_local_cell_leaves_the_mesh_alone(mesh):
    mesh.ok("%%remote --bg\nimport time\nwhile True: time.sleep(0.01)")
    running = mesh.read_until(mesh.send("import time; print('in', flush=True); time.sleep(60)"), lambda r: r.stdout)
    mesh.interrupt()
    assert mesh.finish(running).error_name == "KeyboardInterrupt"
    assert mesh.ok("%monarch status").stdout.count("running") == 4


def test_a_plain_kernel_loads_the_extension_and_never_imports_torch(new_kernel):
    kernel = new_kernel(name="python3")
    kernel.ok("%load_ext monarch_magics\n%reload_ext monarch_magics\n%monarch start 2\nn = 2\n%monarch push n")
    kernel.ok("%remote --out total x = torch.tensor(n); dist.all_reduce(x); x.item()")
    assert kernel.value("(total.values(), 'torch' in __import__('sys').modules)") == ([4, 4], False)
    kernel.ok("import torch; torch.set_num_threads(4); (torch.ones(999, 999) @ torch.ones(999, 999)).sum()")
    kernel.ok("%monarch start 2 --name later --env OMP_NUM_THREADS=2")
    assert kernel.ok("%remote (torch.ones(999, 999) @ torch.ones(999, 999))[0, 0].item()").shown == ["[0-1] 999.0"]


@pytest.mark.parametrize("now", [False, True])
def test_a_restart_ends_the_ranks_and_their_children_and_starts_clean(new_kernel, now):
    kernel = new_kernel(notebook="mine.ipynb")
    kernel.ok("%monarch start 2")
    kernel.ok("%remote import os, subprocess; child = subprocess.Popen(['sleep', '999'], start_new_session=True)")
    kernel.ok("%remote --out pids [os.getpid(), child.pid]")
    pids = kernel.value("sum(pids.values(), [])")
    kernel.read_until(kernel.send("%%remote\nprint('busy')\nwhile True: pass"), lambda result: result.stdout)
    kernel.restart(now=now)
    wait_until(lambda: not any(map(is_alive, pids)), seconds=10)
    assert "Started mine: " in kernel.ok("%monarch start 2").stdout
