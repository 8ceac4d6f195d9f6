"""The magics: `%load_ext monarch_magics`, then `%monarch?` and `%%remote?`."""

from IPython.core.interactiveshell import InteractiveShell

from monarch_kernel.live import serve_panel
from monarch_magics.magics import MonarchMagics


def load_ipython_extension(shell: InteractiveShell) -> None:
    loaded = shell.magics_manager.registry.get("MonarchMagics")
    shell.register_magics(loaded or MonarchMagics(shell))
    serve_panel(shell)
