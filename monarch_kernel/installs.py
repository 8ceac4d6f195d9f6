"""`%pip install` and the like on the ranks. Installers that run at once in one environment spoil each other's files.

So one rank of each host runs the command while the others wait, and hosts take turns, since they may share a disk.
"""

import importlib
import itertools
import os
import re
import shlex
import socket
import time
from collections import Counter
from collections.abc import Callable

import torch.distributed as dist

from monarch.collectives.work import Waits

_INSTALLER = re.compile(
    r"(python[\d.]* -m )?(pip[\d.]*|uv( pip)?|conda|mamba|micromamba)( -\S+)* (install|uninstall|remove|update)\b"
)
_SEPARATORS = {";", "&&", "||", "&"}
_POLL_SECONDS = 0.05


def is_install(command: str) -> bool:
    """Whether a command does nothing but change the environment, and does the same on every rank."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        parts = [list(part) for is_gap, part in itertools.groupby(lexer, _SEPARATORS.__contains__) if not is_gap]
    except ValueError:  # The shell will say what is wrong with it.
        return False
    programs = [" ".join([os.path.basename(first), *rest]) for first, *rest in parts if first != "cd"]
    return bool(programs) and all(map(_INSTALLER.match, programs)) and not re.search(r"\$\{?\w*RANK", command)


class Installs:
    """Those of one cell."""

    def __init__(self, get_store: Callable[[], dist.Store], run: int, waits: Waits) -> None:
        self._get_store, self._run, self._waits = get_store, run, waits
        self._was_released = waits.release_reason is not None
        """As since an earlier cell lost a rank. The others can still install."""
        self._seen: Counter[str] = Counter()

    def run(self, command: str, execute: Callable[[str], int]) -> int:
        """Returns the exit code of whichever rank of this host ran it."""
        store = dist.PrefixStore(f"installs/{self._run}", self._get_store())
        self._seen[command] += 1
        job = f"{socket.gethostname()}/{self._seen[command]}/{command}"
        if store.add(f"came/{job}", 1) == 1:
            turn, code = store.add("turns", 1), 1
            try:
                if turn > 1:
                    self._await(store, f"turn/{turn - 1}")
                code = execute(command)
            finally:
                store.set(f"code/{job}", str(code))
                store.set(f"turn/{turn}", "over")
            if code == 0:
                print("Ranks keep what they have already imported until `%monarch restart`.")
        code = int(self._await(store, f"code/{job}"))
        importlib.invalidate_caches()
        return code

    def _await(self, store: dist.Store, key: str) -> bytes:
        while not store.check([key]):  # Neither Stop nor the installing rank's death could end the store's own wait.
            if not self._was_released:
                self._waits.check("an install")
            time.sleep(_POLL_SECONDS)
        return store.get(key)
