"""Finding IPython's shell, without importing IPython."""

import sys
from typing import Any


def interactive_shell() -> Any:
    # The module may be half imported, by another thread.
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()
