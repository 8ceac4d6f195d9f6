"""After a name or a magic was not found: what to type, if it exists on the other side."""

import contextlib
import re
from types import ModuleType
from typing import Any

from monarch.logs.terminal import write
from monarch.runtime.selector import label_of, name_ranks
from monarch_kernel import session
from monarch_kernel.errors import MonarchError, RemoteError

_UNDEFINED = re.compile(r"^(?:\[[\d,-]+\] )?NameError: name '(\w+)' is not defined", re.MULTILINE)
_OUR_MAGIC = re.compile(r"UsageError: \w+ magic (?:function )?`(%+(?:monarch|remote|local))` not found")


def add_to_remote_error(error: RemoteError, shell: Any, mesh_name: str | None) -> None:
    option = f" --mesh {mesh_name}" if mesh_name else ""
    for name in dict.fromkeys(_UNDEFINED.findall(error.report)):
        if name in shell.user_ns and shell.user_ns[name] is not shell.user_ns_hidden.get(name, error):
            value = shell.user_ns[name]
            if isinstance(value, ModuleType):
                line = f"%remote{option} import {value.__name__}" + f" as {name}" * (name != value.__name__)
            else:
                line = f"%monarch push {name}{option}"
            error.report += f"\n`{name}` is defined in the kernel. To have it on the ranks: {line}"
    if magic := _OUR_MAGIC.search(error.report):
        error.report += f"\n{magic[1]} works only in the kernel. Put it in a cell of its own."


def after_local_cell(result: Any) -> None:
    error, mesh = result and result.error_in_exec, session.current_or_none()
    if mesh and isinstance(error, NameError) and error.name:
        with contextlib.suppress(MonarchError):
            if ranks := mesh.ranks_with(error.name):
                option = f" --ranks {label_of(ranks)}" * (len(ranks) < mesh.extent.nelements)
                write(
                    2,
                    f"`{error.name}` is defined on {name_ranks(ranks)}. Begin the cell with %%remote to run it there, "
                    f"or copy it here: %monarch pull {error.name}{option}\n",
                )
