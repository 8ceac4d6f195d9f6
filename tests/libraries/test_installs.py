"""Installing packages under a live mesh, in an environment that is thrown away."""

import subprocess
import sys
import sysconfig
import threading
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from monarch.collectives.work import Waits
from monarch_kernel import RemoteError, installs
from tests.support import lines_of, wait_until

SESSION = """
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in [
    "%load_ext monarch_magics",
    "%monarch start 2",
    "%%remote\\nimport early\\n%pip install --no-index fresh-1-py3-none-any.whl\\nimport fresh",
    "%remote print('before:', early.VERSION, fresh.VERSION, _exit_code)",
    "%pip install --no-index --upgrade early-2-py3-none-any.whl",
    "%monarch restart",
    "%remote import early, fresh, edited; print('after:', early.VERSION, fresh.VERSION, edited.VERSION)",
]:
    shell.run_cell(cell).raise_error()
"""


def write_wheel(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


def test_new_upgraded_and_editable_packages_are_there_after_a_restart(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/edited.py").write_text("VERSION = 3")
    # Its .pth file has the fork server import it, as that does torch.
    first = write_wheel(tmp_path, "early", 1, {"early.py": "VERSION = 1", "early.pth": "import early"})
    with zipfile.ZipFile(first) as wheel:
        wheel.extractall(packages)
    write_wheel(tmp_path, "early", 2, {"early.py": "VERSION = 2", "early.pth": "import early"})
    # And this one is what `pip install -e` leaves.
    write_wheel(tmp_path, "fresh", 1, {"fresh.py": "VERSION = 1", "edited.pth": str(tmp_path / "project")})

    command = [tmp_path / "env/bin/python", "-c", SESSION]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout + result.stderr
    printed = lines_of(result.stdout, 0) + lines_of(result.stdout, 1)
    assert printed.count("before: 1 1 0") == printed.count("after: 2 1 3") == 2
    assert sum("Processing ./fresh" in line for line in printed) == 1
    assert sum("%monarch restart" in line for line in printed) == 1


@pytest.mark.parametrize("backend", ["gloo", "none"])
def test_the_death_of_the_installing_rank_frees_the_others_which_can_still_install(start, tmp_path, backend):
    mesh, pip = start(3, backend=backend), tmp_path / "pip"
    mesh.run("import os; os.environ['OWNER'] = str(os.getpid())")
    pip.touch(0o700)
    pip.write_text("#!/bin/sh\nkill -9 $OWNER")
    with pytest.raises(RemoteError, match="SIGKILL") as caught:
        mesh.run(f"!{pip} install x")
    assert "waited in an install" in caught.value.report
    pip.write_text("#!/bin/sh\nsleep 0.2; exit 7")
    survivors = [row.rank for row in mesh.status() if row.state == "idle"]
    assert list(mesh.run(f"!{pip} install x\n_exit_code", ranks=survivors, out=True).values()) == [7, 7]


def test_hosts_take_turns_and_every_rank_gets_its_hosts_exit_code(monkeypatch):
    store, running, ran = dist.HashStore(), [], []

    def install_on(host):
        def execute(command):
            running.append(host)
            wait_until(lambda: store.add("installs/1/turns", 0) == 3, what="every host to want a turn")
            ran.append(list(running))
            running.remove(host)
            return ord(host)

        here.host = host
        return installs.Installs(lambda: store, 1, Waits()).run("pip install x", execute)

    here = threading.local()
    monkeypatch.setattr(installs.socket, "gethostname", lambda: here.host)
    with ThreadPoolExecutor(6) as ranks:
        assert bytes(ranks.map(install_on, "aabbcc")) == b"aabbcc"
    assert sorted(ran) == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"{sys.executable} -m pip install -U 'numpy>=2; python_version>\"3\"'", True),
        ("'/my envs/bin/python3.11' -m pip -q install x", True),
        ("pip3 install x 2>&1 | tail -1", True),
        ("cd project && pip uninstall -y x; uv pip install -e .", True),
        ("/opt/conda/bin/conda install --yes x", True),
        ("pip list", False),
        ("uv run train.py update", False),
        ("echo pip install x", False),
        ("pip install x && python train.py", False),
        ("pip install --target /tmp/$LOCAL_RANK x", False),
        ("pip install 'x", False),
        ("", False),
    ],
)
def test_only_a_command_that_is_nothing_but_an_install_is_run_once(command, expected):
    assert installs.is_install(command) is expected
