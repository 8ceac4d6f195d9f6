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
        self._is_asking_others = False

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        """A search may fail, or only ask whether the module is installed, so this stays until it has been run."""
        if fullname != self._name or self._is_asking_others:
            return None
        self._is_asking_others = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_asking_others = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_prepare(module: ModuleType) -> None:
                execute(module)
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._prepare(module)

            spec.loader.exec_module = execute_and_prepare
        return spec
