"""Preparing another library's module for life in a proc, without importing it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def when_imported(name: str, prepare: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        prepare(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, prepare))


class _Watcher(importlib.abc.MetaPathFinder):
    """Prepares one module, just after it has first been imported."""

    def __init__(self, name: str, prepare: Callable[[ModuleType], None]) -> None:
        self._name, self._prepare = name, prepare

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname != self._name:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = importlib.util.find_spec(fullname)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_prepare(module: ModuleType) -> None:
                execute(module)
                self._prepare(module)

            spec.loader.exec_module = execute_and_prepare
        return spec
