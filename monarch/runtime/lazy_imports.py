"""The user's `lazy import`s. Until code uses one, its namespace holds a proxy that tools cannot see through."""

import contextlib
import importlib
import sys
from collections.abc import Set
from types import LazyImportType
from typing import Any

_REPR = "<lazy_import '", "'>"


def load(namespace: dict[str, Any], names: Set[str]) -> None:
    """What code with these names, of variables and attributes, would import. That code reports what is missing."""
    for name in names:
        if type(proxy := namespace.get(name)) is LazyImportType:
            with contextlib.suppress(ImportError):
                namespace[name] = proxy.resolve()
    for module in list(sys.lazy_modules):
        if (parts := module.split("."))[0] in namespace and names >= set(parts):
            with contextlib.suppress(ImportError):
                importlib.import_module(module)


class Unloaded:
    """Travels in place of a proxy, and arrives as one."""

    def __init__(self, name: str, proxy: LazyImportType) -> None:
        self._arguments = name, repr(proxy).removeprefix(_REPR[0]).removesuffix(_REPR[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return _proxy, self._arguments


def _proxy(name: str, path: str) -> Any:
    parent, _, last = path.rpartition(".")
    if not parent:
        statement = f"import {path} as {name}"
    elif name != last and path.startswith(f"{name}."):
        statement = f"import {path}"
    else:
        statement = f"from {parent} import {last} as {name}"
    namespace: dict[str, Any] = {}
    exec(f"lazy {statement}", namespace)
    return namespace[name]
