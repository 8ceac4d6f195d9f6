import builtins
import contextlib
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from monarch_kernel.plain_cells import is_plain

PARTS = [*"%!?,;/.=()[]#:\\'\" \t\n\n\r\f\u2028", "x", "x = ", " != ", "pwd", "exit", "mine", '"""', ">>> ", "...: "]
PARTS += ["In [1]: ", "[ins] ", "if x:\n    ", "1", "%%time\n"]


@pytest.fixture(scope="module")
def shell():
    main, names = sys.modules["__main__"], {module: set(vars(module)) for module in (sys, builtins)}
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    # Or later tests would take this process for an interactive one.
    sys.modules["__main__"] = main
    for module, before in names.items():
        for name in vars(module).keys() - before:
            delattr(module, name)
    shell.define_macro("mine", "print(1)")
    return shell


@settings(max_examples=3000)
@given(st.lists(st.sampled_from(PARTS), max_size=6).map("".join), st.sampled_from(["", "x", "x\n"]))
def test_ipython_leaves_a_plain_cell_as_it_is(shell, rest, first):
    if is_plain(source := first + rest, shell):
        with contextlib.suppress(IndentationError):  # Compiling the cell raises it too.
            assert shell.transform_cell(source) == source.removesuffix("\n") + "\n"


def test_usual_code_is_plain_until_the_user_adds_a_transformer(shell, monkeypatch):
    code = "# Train.\nfor step in range(9):\n\n    if step % 2 != 0:\n        print(f'{step!r}')\n"
    assert is_plain(code, shell)
    monkeypatch.setattr(shell.input_transformer_manager, "line_transforms", [sorted])
    assert not is_plain(code, shell)
