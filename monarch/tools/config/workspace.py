"""The folders for `HostMesh.sync_workspace`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

_Place = str | os.PathLike[str]


class Workspace:
    """`dirs` is a list of folders, each of which keeps its name, or maps each folder to its place in the workspace."""

    def __init__(self, dirs: Iterable[_Place] | Mapping[_Place, str] | None = None, env: object = None) -> None:
        if isinstance(dirs, str | os.PathLike):
            raise TypeError(f"dirs must be a list of folders, as in [{os.fspath(dirs)!r}].")
        self.env = env
        self.dirs: dict[Path, str] = {}
        for each in dirs or ():
            source = Path(os.path.abspath(os.path.expanduser(each)))
            place = os.path.normpath(dirs[each] if isinstance(dirs, Mapping) else source.name)
            if not source.is_dir():
                raise ValueError(f"{source} is not a folder.")
            if os.path.isabs(place) or ".." in Path(place).parts:
                raise ValueError(f"{place!r} is outside the workspace. Give a relative path without '..'.")
            if place in self.dirs.values():
                raise ValueError(f"Two folders would go to {place!r}. Pass a dict that gives each its own place.")
            self.dirs[source] = place
