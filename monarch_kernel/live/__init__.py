"""The kernel's side of the log widget and of the JupyterLab panel. The browser's side is in labextension/.

Both show a mesh while a cell blocks the kernel, so both work from threads. The widget can only push: what a
browser sends to a widget waits for the cell, so the browser does the filtering. The panel asks over the control
channel, which is never blocked. Nothing more is imported until one of them is opened.
"""

from collections.abc import Sequence
from typing import Any

lazy from IPython.display import display

from monarch_kernel.live import control
lazy from monarch.logs.catalog import Log
lazy from monarch_kernel.live import panel
lazy from monarch_kernel.live.tail import Filter
lazy from monarch_kernel.live.widget import LogWidget
lazy from monarch_kernel.mesh import Mesh

__all__ = ["serve_panel", "show_logs"]


def show_logs(
    log: Log,
    mesh: Mesh | None,
    *,
    ranks: Sequence[int] | None,
    level: int,
    cell: int | None,
    pattern: str | None,
) -> None:
    """Display the log widget, with these as its first filters. `mesh` is None if it has ended."""
    chosen = Filter(None if ranks is None else sorted(ranks), level, None, cell, pattern or "", bool(pattern))
    display(LogWidget(log, mesh, chosen))


def serve_panel(shell: Any) -> None:
    """Make the kernel answer the panel. A terminal's shell has no kernel, and is left as it is."""
    if hasattr(shell, "kernel"):
        control.serve(shell.kernel, _answer_panel)


def _answer_panel(action: str, parameters: dict[str, Any]) -> object:
    return panel.answer(action, parameters)
