"""The imports of a fork server that has been started on a guess, before the user has asked for anything.

Opening a notebook must not run the files beside it, so they leave the working directory out of `sys.path`. They
stand only if they would be the same when the first procs are wanted.
"""

import contextlib
import importlib.machinery
import os
import sys
from collections.abc import Iterator


class EarlyImports:
    def __init__(self) -> None:
        self._names = {name.partition(".")[0] for name in sys.modules}
        self._on_path = _entries_on_path()

    @contextlib.contextmanager
    def noting_names(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """It finds nothing. Optional imports that fail count too."""
        self._names.add(name.partition(".")[0])

    def would_differ(self, directory: str) -> bool:
        """Now, and with that directory on the path."""
        suffixes = ("", *importlib.machinery.all_suffixes())
        candidates = {name + suffix for name in self._names for suffix in suffixes}
        changed = {name for _, name, _ in self._on_path ^ _entries_on_path()}
        with contextlib.suppress(OSError):  # Python finds nothing there either.
            changed.update(os.listdir(directory))
        return not candidates.isdisjoint(changed)


def _entries_on_path() -> set[tuple[str, str, int]]:
    entries: set[tuple[str, str, int]] = set()
    for folder in sys.path:
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries.update((folder, each.name, each.stat(follow_symlinks=False).st_mtime_ns) for each in listing)
    return entries
