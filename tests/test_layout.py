import ast
from pathlib import Path

import pytest

import monarch.actor
from tests.support import run_script

ROOT = Path(__file__).parent.parent
LAYERS = ["monarch.runtime", "monarch.logs", "monarch.links", "monarch.hosts", "monarch.launchers"]
LAYERS += ["monarch.collectives", "monarch.debugger", "monarch.tensor", "monarch", "monarch_kernel", "monarch_magics"]


def layer_of(module):
    matches = [layer for layer in LAYERS if module == layer or module.startswith(f"{layer}.")]
    return LAYERS.index(matches[0]) if matches else -1


def test_imports_point_down():
    paths = list(ROOT.glob("monarch*/**/*.py"))
    assert len(paths) > 50
    for path in paths:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    assert layer_of(name) <= layer_of(module), f"{module} imports {name}"


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("monarch.actor", {"torch", "IPython"}),
        ("monarch_kernel.session", {"torch", "IPython"}),
        ("monarch_kernel.head_start", {"zmq", "asyncio"}),
        ("monarch_kernel.cli", {"zmq", "psutil"}),
        ("monarch_kernel.tables, monarch_kernel.logs", {"zmq", "asyncio"}),
        ("monarch_magics", {"torch"}),
    ],
)
def test_front_ends_stay_light(module, heavy):
    assert run_script(f"import sys, {module}; print({heavy} & set(sys.modules))").stdout == "set()\n"


def test_the_export_list_is_complete():
    assert sorted(name for name in vars(monarch.actor) if not name.startswith("_")) == sorted(monarch.actor.__all__)


def test_using_a_mesh_brings_no_torch_into_the_front_end():
    use = "mesh = monarch_kernel.start(1); mesh.push(x=1); mesh.run('x;'); mesh.status(); mesh.stop()"
    assert run_script(f"import sys, monarch_kernel; {use}; print('torch' in sys.modules)").stdout == "False\n"
