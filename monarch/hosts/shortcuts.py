"""Sparing the standard library work that importing torch has it repeat. Only in a fork server, while it imports."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def compiling_methods_once() -> Iterator[None]:
    """`dataclasses` writes and compiles 2,600 methods, of which 1,100 are the same as an earlier one."""
    compiled = functools.cache(lambda source: compile(source, "<string>", "exec"))
    vars(dataclasses)["exec"] = lambda source, *namespaces: exec(compiled(source), *namespaces)
    try:
        yield
    finally:
        del vars(dataclasses)["exec"]


@contextlib.contextmanager
def resolving_folders_once() -> Iterator[None]:
    """`inspect` resolves the path of every module, and so looks at the same folders 17,000 times."""
    plain = os.path.realpath
    resolve_folder = functools.cache(plain)

    def realpath(path: Any, **options: Any) -> Any:
        is_module = isinstance(path, str) and path.startswith("/") and path.endswith(".py")
        is_over = os.path.realpath is plain  # A module that has imported this function by name keeps it.
        if is_over or options or not is_module or os.path.islink(path):
            return plain(path, **options)
        folder, name = os.path.split(path)
        return os.path.join(resolve_folder(folder), name)

    os.path.realpath = realpath  # type: ignore[assignment]
    try:
        yield
    finally:
        os.path.realpath = plain
