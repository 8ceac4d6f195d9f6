"""Showing output, results and progress: as rich output under a Jupyter kernel, and as text elsewhere."""

import textwrap
from collections.abc import Sequence
from typing import Any

from monarch.debugger.program import interactive_shell
from monarch.logs.printer import write
from monarch.runtime.selector import label_of
from monarch_kernel.protocol import Bundle, Progress


def kernel_shell() -> Any:
    """The shell, if this process is a Jupyter kernel."""
    shell = interactive_shell()
    return shell if hasattr(shell, "kernel") else None


def with_label(ranks: Sequence[int], text: str) -> str:
    """Further lines are indented, which keeps the columns of a tensor or table aligned."""
    label = f"[{label_of(ranks)}] "
    return label + textwrap.indent(text, " " * len(label))[len(label) if text.partition("\n")[0].strip() else 0 :]


def show_result(ranks: Sequence[int], bundle: Bundle) -> None:
    data, metadata = bundle
    text = with_label(ranks, data.get("text/plain", ""))
    if shell := kernel_shell():
        if data.keys() - {"text/plain"}:
            shell.display_pub.publish({"text/plain": f"[{label_of(ranks)}]"})
        shell.display_pub.publish({**data, "text/plain": text}, metadata)
    else:
        write(1, text + "\n")


class ProgressLine:
    """Which ranks are still running. A notebook updates it in place, and a terminal hears only of stragglers."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._said = ""

    def update(self, progress: Progress) -> None:
        if kernel_shell():
            from IPython.display import display

            data = {"text/plain": f"{progress.text} ({progress.seconds} s)"}
            if self._handle:
                self._handle.update(data, raw=True)
            else:
                self._handle = display(data, raw=True, display_id=True)
        elif progress.is_uneven and (headline := progress.text.partition(";")[0]) != self._said:
            self._said = headline
            write(2, f"{progress.text}.\n")

    def clear(self) -> None:
        if self._handle:
            self._handle.update({"text/plain": ""}, raw=True)
            self._handle = None
