import importlib
import importlib.util
import sys
import types

import pytest

from monarch.logs.terminal import kernel_shell
from monarch.runtime.imports import when_imported


def test_a_module_is_prepared_once_however_it_was_looked_for_before(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    finders, prepared = list(sys.meta_path), []
    when_imported("comes_late", prepared.append)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("comes_late")
    (tmp_path / "comes_late.py").write_text("")  # As after `%pip install`.
    importlib.invalidate_caches()
    assert importlib.util.find_spec("comes_late")  # As a library asks whether another is installed.
    assert prepared == []
    module = importlib.reload(importlib.import_module("comes_late"))
    del sys.modules["comes_late"]
    assert (prepared, sys.meta_path) == ([module], finders)


def test_a_half_imported_ipython_is_no_shell(monkeypatch):
    """Any thread may ask, while another is importing it."""
    monkeypatch.setitem(sys.modules, "IPython", types.ModuleType("IPython"))
    assert kernel_shell() is None
