"""Tables as plain text."""

from collections.abc import Callable, Iterable


def align(rows: Iterable[Iterable[object]], justify: Callable[[str, int], str] = str.ljust) -> str:
    lines = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(justify, line, widths, strict=True)).rstrip() for line in lines)
