"""Sparing the standard library work that importing torch has it repeat. Only in a fork server, while it imports."""

import contextlib
import dataclasses
import functools
import marshal
import os
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any


@contextlib.contextmanager
def compiling_methods_once(cache: Path, draft: Path) -> Iterator[None]:
    """`dataclasses` writes and compiles 2,600 methods, which no .pyc holds. They are kept by their source."""
    stored: dict[str, CodeType] = {}
    used: dict[str, CodeType] = {}
    with contextlib.suppress(OSError, EOFError, ValueError):
        stored = marshal.loads(cache.read_bytes())

    def execute(source: str, *namespaces: Any) -> None:
        if source not in used:
            used[source] = stored.get(source) or compile(source, "<string>", "exec")
        exec(used[source], *namespaces)

    vars(dataclasses)["exec"] = execute
    try:
        yield
    finally:
        del vars(dataclasses)["exec"]
    if used.keys() - stored.keys():
        with contextlib.suppress(OSError):  # As on a full disk.
            try:
                draft.write_bytes(marshal.dumps(used))
                draft.replace(cache)
            finally:
                draft.unlink(missing_ok=True)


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

    os.path.realpath = realpath
    try:
        yield
    finally:
        os.path.realpath = plain
