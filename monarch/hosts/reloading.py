"""Running a module again, so that its existing functions, classes and instances change too."""

import contextlib
import importlib
import importlib.util
import os
import sys
import weakref
from types import ModuleType
from typing import Any

lazy from IPython.extensions import autoreload

_older_objects: dict[tuple[str, str], list[weakref.ref[Any]]] = {}


def imported() -> dict[str, ModuleType]:
    """By file, in the order in which their imports ended. So each comes after those that it imports."""
    modules = [
        module for name, module in list(sys.modules.items()) if name != "__main__" and type(module) is ModuleType
    ]
    return {path: module for module in modules if isinstance(path := vars(module).get("__file__"), str)}


def drop_bytecode(source: str) -> None:
    """It would miss an edit of the same size within the same second."""
    with contextlib.suppress(OSError):
        os.unlink(importlib.util.cache_from_source(source))


def reload(module: ModuleType) -> None:
    """If that fails, the module is as it was."""
    # Reading a function's annotations evaluates them, which fails for a name that only a type checker has.
    autoreload.func_attrs = ["__annotate__" if name == "__annotations__" else name for name in autoreload.func_attrs]
    drop_bytecode(str(module.__file__))
    names = dict(vars(module))
    try:
        autoreload.superreload(module, importlib.reload, _older_objects)
    except BaseException:
        vars(module).update(names)  # It does that itself after an error, but not after Stop.
        raise
