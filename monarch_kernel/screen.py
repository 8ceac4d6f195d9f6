"""Showing output, results and progress: as rich output under a Jupyter kernel, and as text elsewhere."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from monarch.logs.terminal import draw_status, kernel_shell, write
from monarch.runtime.selector import label_of
from monarch_kernel.protocol import Bundle, Progress


def with_label(ranks: Sequence[int], text: str, remark: str = "") -> str:
    """Further lines are indented, which keeps the columns of a tensor or table aligned."""
    label = f"[{label_of(ranks)}] {remark}"
    return label + textwrap.indent(text, " " * len(label))[len(label) if text.partition("\n")[0].strip() else 0 :]


def group_equal(bundles: Iterable[tuple[int, Bundle]]) -> list[tuple[list[int], Bundle]]:
    groups: list[tuple[list[int], Bundle]] = []
    for rank, bundle in bundles:
        if same := next((ranks for ranks, other in groups if other == bundle), None):
            same.append(rank)
        else:
            groups.append(([rank], bundle))
    return groups


def outputs_for(ranks: Sequence[int], bundle: Bundle, remark: str = "") -> list[Bundle]:
    """A rich form stays as it is, for the front end's own renderer, so its label is an output above it."""
    data, metadata = bundle
    labelled = ({**data, "text/plain": with_label(ranks, data["text/plain"], remark)}, metadata)
    heading: Bundle = ({"text/plain": with_label(ranks, "", remark).rstrip()}, {})
    return [heading, labelled] if len(data) > 1 else [labelled]


def show_result(ranks: Sequence[int], bundle: Bundle) -> None:
    if shell := kernel_shell():
        for output in outputs_for(ranks, bundle):
            shell.display_pub.publish(*output)
    else:
        write(1, with_label(ranks, bundle[0]["text/plain"]) + "\n")


class LiveArea:
    """Progress bars, and which ranks are still running. It is updated in place, and left empty."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._bars: list[str] = []
        self._running: list[str] = []
        self._heard = self._said = ""

    def show_bars(self, rows: list[str]) -> None:
        self._bars = rows
        self._draw()

    def show_progress(self, progress: Progress) -> None:
        if kernel_shell():
            self._running = [f"{progress.text} ({progress.seconds} s)"]
            self._draw()
        elif progress.is_uneven:
            # A terminal hears only of stragglers, and not of ranks that end a moment after the others.
            headline = progress.text.partition(";")[0]
            if headline == self._heard != self._said:
                self._said = headline
                write(2, f"{progress.text}.\n")
            self._heard = headline

    def clear(self) -> None:
        if self._bars or self._running:
            self._bars, self._running = [], []
            self._draw()
        self._handle = None

    def _draw(self) -> None:
        if not kernel_shell():
            draw_status(self._bars)
            return
        from IPython.display import display

        data = {"text/plain": "\n".join(self._bars + self._running)}
        if self._handle:
            self._handle.update(data, raw=True)
        else:
            self._handle = display(data, raw=True, display_id=True)
