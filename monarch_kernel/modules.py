"""The user's own modules: noticing that the ranks run an older version than the file holds, and reloading."""

import contextlib
import importlib.machinery
import os
import sys
from collections.abc import Mapping, Sequence
from types import CodeType, ModuleType

from monarch.hosts import mirror, reloading
from monarch.runtime.frames import is_users
from monarch.runtime.selector import name_ranks

Version = tuple[int, int]

_MOST_NAMED = 4

_loaded: dict[str, Version] = {}
_unreported: dict[str, Version] = {}
_names: dict[str, str] = {}


def version_of(path: str) -> Version | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None


def watch_imports() -> None:
    """For a rank: note the version of each of the user's files as it is imported."""
    get_code = importlib.machinery.SourceFileLoader.get_code

    def get_code_and_note(loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
        version = version_of(loader.path) if is_users(loader.path) else None
        code = get_code(loader, name)
        if version:
            _names[loader.path] = name
            _note(loader.path, version)
        return code

    importlib.machinery.SourceFileLoader.get_code = get_code_and_note  # type: ignore[method-assign, assignment]
    for path in filter(is_users, reloading.imported()):  # On a user's own procs, actors may have come first.
        if version := version_of(path):
            _note(path, version)


def report_again() -> None:
    """For a new mesh on procs that have had one."""
    _unreported.update(_loaded)


def take_news() -> dict[str, Version | None]:
    """What has been loaded since the last call. None for a file whose import failed, or that is not a module."""
    if not _unreported:
        return {}
    news = {path: _unreported.pop(path) for path in list(_unreported)}
    # A look at every module takes 15 ms, and unshares 13 MB with the fork server.
    imported = news if all(map(_is_under_its_name, news)) else reloading.imported()
    return {mirror.original_of(path): version if path in imported else None for path, version in news.items()}


def reload() -> None:
    """On a rank: run edited modules again, and update their functions, classes and instances in place."""
    importlib.invalidate_caches()
    edited = {
        path: module
        for path, module in reloading.imported().items()
        if path in _loaded and _is_edited(path, _loaded[path])
    }
    for path, module in edited.items():
        before = _loaded[path]
        try:
            reloading.reload(module)
        except BaseException:
            _note(path, before)
            raise
    print(
        f"Reloaded {', '.join(module.__name__ for module in edited.values())}."
        if edited
        else "No module has been edited."
    )


def _note(path: str, version: Version) -> None:
    _loaded[path] = _unreported[path] = version


def _is_under_its_name(path: str) -> bool:
    name = _names.get(path, "__main__")
    module = sys.modules.get(name)
    return name != "__main__" and type(module) is ModuleType and vars(module).get("__file__") == path


def _is_edited(path: str, loaded: Version) -> bool:
    return version_of(path) not in (loaded, None)


class Versions:
    """In the coordinator: which version of each file each rank has loaded."""

    def __init__(self) -> None:
        self._by_path: dict[str, dict[int, Version]] = {}

    def take(self, rank: int, news: Mapping[str, Version | None]) -> None:
        for path, version in news.items():
            if version:
                self._by_path.setdefault(path, {})[rank] = version
            else:
                self._by_path.get(path, {}).pop(rank, None)

    def forget(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            self.take(rank, dict.fromkeys(self._by_path))

    def warning(self, ranks: Sequence[int]) -> str | None:
        names, behind = [], set[int]()
        for path, loaded in self._by_path.items():
            now = version_of(path)
            if now and (stale := {rank for rank in ranks if loaded.get(rank, now) != now}):
                folder, name = os.path.split(path)
                names.append(f"{os.path.basename(folder)}/{name}" if name == "__init__.py" else name)
                behind |= stale
        if not names:
            return None
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        return (
            f"{', '.join(names[:_MOST_NAMED])}{more} changed after being imported, so {name_ranks(behind)} will run "
            "the old code. `%monarch reload` loads the new code, and keeps your variables."
        )
