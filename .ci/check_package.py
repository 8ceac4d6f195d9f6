"""Check the package as users get it: from a wheel and from a git URL, on the oldest dependencies that it allows.

Run it with the development environment's Python. The wheel is built from the working tree, and git installs HEAD.
"""

import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parent.parent
PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
NAME = PYPROJECT["project"]["name"]
PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
KERNELSPEC = "share/jupyter/kernels/monarch/kernel.json"
PANEL_BUNDLE = CHECKOUT / "labextension/bundle"
LABEXTENSION = f"share/jupyter/labextensions/{NAME}"
COMMAND_TIMEOUT_SECONDS = 900
ALL_REDUCE = """%%remote
total = torch.tensor([rank + 1], device=device)
dist.all_reduce(total)
print("total", total.item())"""


class Installation:
    """A new environment outside the checkout, with no compiler or Node on its PATH."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.prefix = scratch, scratch / "venv"
        self.python = self.prefix / "bin/python"
        venv.create(self.prefix, with_pip=True, symlinks=True)
        git = shutil.which("git") or sys.exit("The package check needs git.")
        (self.prefix / "bin/git").symlink_to(git)
        private = ("MONARCH_RUNTIME_DIR", "XDG_STATE_HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
        dropped = ("PYTHONPATH", "JUPYTER_PATH", "PYTHONDONTWRITEBYTECODE")
        self.environment = {
            **{name: value for name, value in os.environ.items() if name not in dropped},
            **{name: str(scratch / name.lower()) for name in private},
            "PATH": str(self.prefix / "bin"),
        }

    def run(self, *command: str | Path, **variables: str) -> str:
        return run(*command, cwd=self.scratch, environment=self.environment | variables)

    def pip(self, *arguments: str | Path) -> None:
        self.run(self.python, "-m", "pip", *arguments)

    def files(self) -> dict[str, bytes]:
        """What pip has installed of this package, less its notes on where that came from."""
        folders = list(map(str, self.prefix.glob("lib/python*/site-packages")))
        (package,) = importlib.metadata.distributions(name=NAME, path=folders)
        notes = ("RECORD", "direct_url.json")
        return {str(file): file.read_binary() for file in package.files or () if file.name not in notes}


def run(*command: str | Path, cwd: Path, environment: dict[str, str] | None = None) -> str:
    print("$", shlex.join(map(str, command)), flush=True)
    result = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    require(result.returncode == 0, f"that command exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"The package check failed: {problem}")


def lower_bounds() -> list[str]:
    pins = []
    for requirement in map(Requirement, PYPROJECT["project"]["dependencies"]):
        bounds = [each.version for each in requirement.specifier if each.operator in (">=", "==", "~=")]
        require(len(bounds) == 1, f"{requirement} needs one lower bound")
        if requirement.marker is None or requirement.marker.evaluate():
            pins.append(f"{requirement.name}=={bounds[0]}")
    return pins


def build_wheel(scratch: Path) -> Path:
    # With no options, the wheel is built from the sdist, which checks that too.
    run(sys.executable, "-m", "build", "--outdir", scratch / "dist", CHECKOUT, cwd=scratch)
    (wheel,) = (scratch / "dist").glob("*.whl")
    return wheel


def check_contents(wheel: Path) -> None:
    require(wheel.name.endswith("-py3-none-any.whl"), f"{wheel.name} is not pure Python")
    stem = wheel.name.removesuffix("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    sources = {
        path.relative_to(CHECKOUT).as_posix()
        for package in PACKAGES
        for path in (CHECKOUT / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    panel = {
        f"{stem}.data/data/{LABEXTENSION}/{path.relative_to(PANEL_BUNDLE).as_posix()}"
        for path in PANEL_BUNDLE.rglob("*")
        if path.is_file()
    }
    require(panel, f"{PANEL_BUNDLE} is empty")
    expected = sources | panel | {f"{stem}.data/data/{KERNELSPEC}", f"{stem}.dist-info/licenses/LICENSE"}
    require(expected <= packed, f"the wheel lacks {sorted(expected - packed)}")
    strays = sorted(name for name in packed - expected if not name.startswith(f"{stem}.dist-info/"))
    require(not strays, f"the wheel should not hold {strays}")


def check_commands(installation: Installation) -> None:
    for package in PACKAGES:
        place = installation.run(installation.python, "-c", f"import {package}; print({package}.__file__)").strip()
        require(Path(place).is_relative_to(installation.prefix), f"{package} was imported from {place}")
    print(installation.run("monarch", "--version"), end="")
    print(installation.run("monarch", "doctor"), end="")


def check_bundled_kernel(installation: Installation, notebook: Path) -> None:
    specs = json.loads(installation.run("jupyter", "kernelspec", "list", "--json"))["kernelspecs"]
    place = specs.get("monarch", {}).get("resource_dir")
    require(place == str((installation.prefix / KERNELSPEC).parent), f"Jupyter lists these kernels: {specs}")
    check_all_reduce(installation.run(installation.python, CHECKOUT / "notebooks/run.py", notebook))


def check_exported_kernel(installation: Installation, notebook: Path) -> None:
    """A Jupyter in another environment, here the development one, must start the installation's Python."""
    prefix = Path(tempfile.mkdtemp(dir=installation.scratch))
    installation.run("monarch", "install-kernel", "--prefix", prefix)
    search_path = str(prefix / "share/jupyter")
    output = installation.run(sys.executable, CHECKOUT / "notebooks/run.py", notebook, JUPYTER_PATH=search_path)
    check_all_reduce(output)
    require(f"[0-1] {installation.prefix}" in output, f"the ranks ran in another environment:\n{output}")


def check_all_reduce(output: str) -> None:
    require("[0-1] total 3" in output, f"the notebook did not print the sum:\n{output}")


def write_notebook(path: Path) -> Path:
    sources = ["%monarch start 2", ALL_REDUCE, "%remote import sys; print(sys.prefix)"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    notebook.metadata.kernelspec = {"name": "monarch", "display_name": "Monarch"}
    nbformat.write(notebook, path)
    return path


def main() -> None:
    # Under /tmp, since the path of a Unix socket must be short.
    with tempfile.TemporaryDirectory(prefix="mp", dir="/tmp") as folder, ThreadPoolExecutor() as pool:
        scratch = Path(folder).resolve()
        building = pool.submit(build_wheel, scratch)
        installation, pins = Installation(scratch), lower_bounds()
        # Compiling all of torch takes longer than compiling the parts that get imported.
        installation.pip("install", "--no-compile", *pins, "nbclient")
        check_contents(wheel := building.result())
        notebook, checked = write_notebook(scratch / "check.ipynb"), None
        for source in (wheel, f"git+{CHECKOUT.as_uri()}"):
            installation.pip("install", "--no-compile", source, *pins)
            # The same bytes in the same places would only behave the same again.
            if (files := installation.files()) != checked:
                checked = files
                check_commands(installation)
                kernels = (check_bundled_kernel, check_exported_kernel)
                for running in [pool.submit(check, installation, notebook) for check in kernels]:
                    running.result()
            installation.pip("uninstall", "--yes", NAME)
            require(not (installation.prefix / KERNELSPEC).exists(), "uninstalling left the kernelspec behind")
    print("The wheel and the git URL both install and work, on the lower bounds.")


if __name__ == "__main__":
    main()
