"""Copying the user's files to hosts that do not share their disk. As with rsync, size and time tell what changed."""

import contextlib
import importlib
import json
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from monarch.hosts import environment, reloading
from monarch.runtime import actor_mesh, addresses
from monarch.runtime.actor import Actor, endpoint
from monarch.runtime.node import local_node

Listing = dict[str, tuple[int, int, int]]
"""The time, size and mode of each file, by its path within a folder."""

_RECORD = ".monarch-copied.json"
_LEFT_OUT = {".git", ".ipynb_checkpoints", ".monarch", "__pycache__", _RECORD}
_BYTES_AT_ONCE = 32 << 20
_MOST_ENTRIES = 200_000


class Mirror(Actor):
    """One for each host. Folders are within its workspace, or are the copies of the user's own absolute ones."""

    @endpoint
    def sees(self, path: str) -> bool:
        return os.path.exists(path)

    @endpoint
    def compare(self, folder: str, listing: Listing) -> list[str]:
        """Returns the files to send. Of those that the user no longer has, it deletes only its own copies."""
        root, record = _root(folder), _root(folder) / _RECORD
        for name in set(json.loads(record.read_text()) if record.exists() else ()).difference(listing):
            (root / name).unlink(missing_ok=True)
        wanted = [name for name, stamp in listing.items() if _stamp(root / name) != stamp]
        if wanted or record.exists():
            _replace(record, json.dumps(list(listing)).encode())
        return wanted

    @endpoint
    def write(self, folder: str, files: Mapping[str, tuple[bytes, tuple[int, int, int]]]) -> list[str]:
        paths = [_root(folder) / name for name in files]
        for path, (data, (written_at, _, mode)) in zip(paths, files.values(), strict=True):
            _replace(path, data, mode)
            os.utime(path, ns=(written_at, written_at))
            if path.suffix == ".py":
                reloading.drop_bytecode(str(path))
        return list(map(str, paths))

    @endpoint
    def reload(self, paths: Collection[str]) -> None:
        """In a proc of the user's: run the modules again that came from these files."""
        importlib.invalidate_caches()
        for path, module in reloading.imported().items():
            if os.path.abspath(path) in paths:
                reloading.reload(module)


def copy(mirrors: Mirror, source: Path, folder: str, listing: Listing) -> set[str]:
    """Make `folder` on each host hold the listed files. Returns the paths that were written there. It blocks."""
    wanted = mirrors.compare.call(folder, listing).get().values()
    written: set[str] = set()
    if behind := [at for at, names in enumerate(wanted) if names]:
        for names in _batches(sorted(set().union(*wanted)), listing):
            files = {name: ((source / name).read_bytes(), listing[name]) for name in names}
            written.update(*actor_mesh.take(mirrors, behind).write.call(folder, files).get().values())
    return written


def list_files(source: Path, modules_only: bool = False) -> Listing:
    """Without environments and caches. With `modules_only`, it has only what `import` could find."""
    listing, entries = {}, 0
    for folder, folders, names in os.walk(source, followlinks=True):
        if (entries := entries + len(folders) + len(names)) > _MOST_ENTRIES:
            raise ValueError(
                f"{source} has more than {_MOST_ENTRIES:,} files, which is too many to copy to other hosts. "
                "Work in a folder that holds only your code."
            )
        folders[:] = [
            name
            for name in folders
            if name not in _LEFT_OUT and (name.isidentifier() or not modules_only) and _is_plain(Path(folder, name))
        ]
        for name in set(names) - _LEFT_OUT:
            if (name.endswith(".py") or not modules_only) and (stamp := _stamp(path := Path(folder, name))):
                listing[str(path.relative_to(source))] = stamp
    return listing


def hosts_without(mirrors: Mirror, folder: Path) -> list[int]:
    """The positions of those that do not share a folder. Another with the same path may well be an old copy."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".monarch-") as sign:
            return [at for at, sees in enumerate(mirrors.sees.call(sign.name).get().values()) if not sees]
    except OSError:  # It is read-only, so nobody is editing it either.
        return [at for at, sees in enumerate(mirrors.sees.call(str(folder)).get().values()) if not sees]


def original_of(path: str) -> str:
    """In a proc: the user's own path for a file that may be a copy."""
    return path.removeprefix(_copies())


def _copies() -> str:
    return environment.copies_folder(os.path.dirname(addresses.path_of(local_node().address)))


def _root(folder: str) -> Path:
    return Path(_copies() + folder) if os.path.isabs(folder) else Path(os.environ["WORKSPACE_DIR"], folder).absolute()


def _is_plain(folder: Path) -> bool:
    """Not an environment, and not a link that leads in a circle."""
    is_circular = folder.is_symlink() and any(each.resolve() == folder.resolve() for each in folder.parents)
    return not (is_circular or os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta"))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        if path.is_file():
            status = path.stat()
            return status.st_mtime_ns, status.st_size, status.st_mode & 0o777
    return None


def _replace(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Hosts may share the folder, and a running program may be reading the file."""
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(0o700, exist_ok=True)  # The original may be private only because its folder is.
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".monarch-", delete=False) as draft:
        draft.write(data)
    os.chmod(draft.name, mode)
    os.replace(draft.name, path)


def _batches(names: Sequence[str], listing: Listing) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for name in names:
        batch.append(name)
        if (size := size + listing[name][1]) > _BYTES_AT_ONCE or name == names[-1]:
            yield batch
            batch, size = [], 0
