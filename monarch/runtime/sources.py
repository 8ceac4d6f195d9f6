"""The text of cells, which has no file. It stays in `linecache` for as long as any code that came from it is alive.

Functions, methods, generators and tracebacks all hold their code. The latest texts stay in any case, for the likes of
a `StackSummary`, which holds only a name.
"""

import linecache
from types import CodeType
from weakref import WeakValueDictionary

_LATEST = 64

_users: dict[str, WeakValueDictionary[int, CodeType]] = {}
"""By `id`, since code from different cells can be equal."""
_sweep_at = 2 * _LATEST


def register(filename: str, text: str) -> None:
    """For as long as the caller likes. With no modification time, `linecache` does not look for a file."""
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
    linecache.cache[filename] = (len(text), None, lines, filename)


def lines_of(code: CodeType) -> list[str] | None:
    """None unless it is from a cell, be that one of ours or IPython's."""
    entry: tuple[object, ...] = linecache.cache.get(code.co_filename, ())
    return linecache.getlines(code.co_filename) if len(entry) == 4 and entry[1] is None else None


def lend(filename: str, text: str) -> None:
    """Register a text until it is no longer needed. One that somebody else has registered is left to them."""
    if filename not in linecache.cache:
        if len(_users) >= _sweep_at:
            _sweep()
        _users.setdefault(filename, WeakValueDictionary())
        register(filename, text)


def keep_for(code: CodeType) -> None:
    if (users := _users.get(code.co_filename)) is not None:
        users[id(code)] = code
        for constant in code.co_consts:
            if type(constant) is CodeType:
                keep_for(constant)


def lent() -> frozenset[str]:
    return frozenset(_users)


def _sweep() -> None:
    """Not from a finaliser, which could run while `linecache` goes through its entries."""
    global _sweep_at
    for filename, users in list(_users.items())[:-_LATEST]:
        if not users:
            _users.pop(filename, None)
            linecache.cache.pop(filename, None)
    _sweep_at = len(_users) + max(_LATEST, len(_users) // 4)
