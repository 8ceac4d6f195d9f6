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
    has_goals = any(row.goal is not None for row in section.rows)
    header = ["Work", *(subject.name for subject in section.subjects)]
    if compared:
        header += ["Best peer / ours", "Target", "Met"]
    elif has_goals:
        header += ["Goal", "Met"]
    body = []
    for row in section.rows:
        medians = {name: _median(row, figures) for name, figures in rounds.items()}
        cells = [row.work, *(_quantity(row, medians[subject.name]) for subject in section.subjects)]
        ours, peer = (_best(section, medians, role) for role in (Role.OURS, Role.PEER))
        if compared:
            cells += _against_peer(row, ours, peer)
        elif has_goals:
            cells += _against_goal(row, ours)
        body.append(cells)
    return "\n\n".join([f"## {section.title}", table(header, body), bullets(section.notes)])


def _median(row: Row, rounds: list[Figures]) -> float | None:
    values = [figures[row.key] for figures in rounds if row.key in figures]
    return median(values) if values else None


def _best(section: Section, medians: Mapping[str, float | None], role: Role) -> float | None:
    figures = (medians[subject.name] for subject in section.subjects if subject.role is role)
    return min((figure for figure in figures if figure is not None), default=None)


def _against_goal(row: Row, ours: float | None) -> list[str]:
    if row.goal is None or ours is None:
        return ["-", "-"]
    return [f"under {_quantity(row, row.goal)}", "yes" if ours < row.goal else "NO"]


def _against_peer(row: Row, ours: float | None, peer: float | None) -> list[str]:
    if row.target is None:
        return ["-", *_against_goal(row, ours)]
    target = f"{row.target:g}x"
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
    if row.unit == "fraction":
        return f"{value:.1%}"
    if value >= 1:
        return f"{value:.2f} s"
    if value >= 0.1:
        return f"{value * 1e3:.0f} ms"
    if value >= 1e-3:
        return f"{value * 1e3:.3g} ms"
    return f"{value * 1e6:.0f} us"


def table(header: list[str], body: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
