"""Turn rounds of figures into Markdown."""

import math
from collections.abc import Mapping
from statistics import median

from benchmarks.model import Figures, Role, Row, Section

RoundsBySubject = Mapping[str, list[Figures]]


def bullets(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def render(section: Section, rounds: RoundsBySubject) -> str:
    compared = any(subject.role is Role.PEER for subject in section.subjects)
    header = ["Work", *(subject.name for subject in section.subjects)]
    if compared:
        header += ["Best peer / ours", "Target", "Met"]
    body = []
    for row in section.rows:
        medians = {name: _median(row, figures) for name, figures in rounds.items()}
        cells = [row.work, *(_quantity(row, medians[subject.name]) for subject in section.subjects)]
        body.append(cells + _verdict(section, row, medians) if compared else cells)
    return "\n\n".join([f"## {section.title}", _table(header, body), bullets(section.notes)])


def _median(row: Row, rounds: list[Figures]) -> float | None:
    values = [figures[row.key] for figures in rounds if row.key in figures]
    return median(values) if values else None


def _verdict(section: Section, row: Row, medians: Mapping[str, float | None]) -> list[str]:
    def best(role: Role) -> float | None:
        figures = (medians[subject.name] for subject in section.subjects if subject.role is role)
        return min((figure for figure in figures if figure is not None), default=None)

    ours, peer, target = best(Role.OURS), best(Role.PEER), f"{row.target:g}x"
    if ours is None or peer is None:
        return ["-", target, "-"]
    ratio = peer / ours
    # Rounded down, so that a near miss never prints as the target itself.
    return [f"{math.floor(ratio * 10) / 10:.1f}x", target, "yes" if ratio >= row.target else "NO"]


def _quantity(row: Row, value: float | None) -> str:
    if value is None:
        return "-"
    if row.unit == "bytes":
        return f"{value / 2**20:.0f} MB"
    if value >= 1:
        return f"{value:.2f} s"
    if value >= 0.1:
        return f"{value * 1e3:.0f} ms"
    if value >= 1e-3:
        return f"{value * 1e3:.3g} ms"
    return f"{value * 1e6:.0f} us"


def _table(header: list[str], body: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
