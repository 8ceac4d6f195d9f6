"""Turn rounds of figures into Markdown."""

import math
from collections.abc import Mapping
from statistics import median

from benchmarks.model import LINEAR_ALLOWANCE, Figures, Role, Row, Section

RoundsBySubject = Mapping[str, list[Figures]]


def bullets(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def render(section: Section, rounds: RoundsBySubject) -> str:
    compared = any(subject.role is Role.PEER for subject in section.subjects)
    has_goals = any(row.goal is not None for row in section.rows)
    header = ["Work", *(subject.name for subject in section.subjects)]
    if section.compares_sizes:
        header += [f"Growth from {section.subjects[-2].ranks} to {section.subjects[-1].ranks}", "Goal", "Met"]
    elif compared:
        header += ["Best peer / ours", "Target", "Met"]
    elif has_goals:
        header += ["Goal", "Met"]
    body = []
    for row in section.rows:
        figures = medians(section, row, rounds)
        cells = [row.work, *(_quantity(row, figure) for figure in figures)]
        ours = _best(section, figures, Role.OURS)
        if section.compares_sizes:
            cells += _against_size(section, row, figures)
        elif compared:
            cells += _against_peer(row, ours, ratio_to_peer(section, row, rounds))
        elif has_goals:
            cells += _against_goal(row, ours)
        body.append(cells)
    return "\n\n".join([f"## {section.title}", table(header, body), bullets(section.notes)])


def medians(section: Section, row: Row, rounds: RoundsBySubject) -> list[float | None]:
    """Of each subject, in the section's order."""
    found = ([each[row.key] for each in rounds[subject.name] if row.key in each] for subject in section.subjects)
    return [median(values) if values else None for values in found]


def ratio_to_peer(section: Section, row: Row, rounds: RoundsBySubject) -> float | None:
    """The best peer's figure divided by ours."""
    ours, peer = (_best(section, medians(section, row, rounds), role) for role in (Role.OURS, Role.PEER))
    return peer / ours if ours and peer and row.unit in ("seconds", "bytes") else None


def times(ratio: float) -> str:
    """Rounded down, so that a near miss never prints as the target itself."""
    return f"{math.floor(ratio * 10) / 10:.1f}x"


def _best(section: Section, figures: list[float | None], role: Role) -> float | None:
    theirs = (figure for subject, figure in zip(section.subjects, figures, strict=True) if subject.role is role)
    return min((figure for figure in theirs if figure is not None), default=None)


def _against_size(section: Section, row: Row, figures: list[float | None]) -> list[str]:
    """A goal holds for every size. Other rows may grow as the ranks do, between the two largest sizes."""
    if row.goal is not None:
        return ["-", *_against_goal(row, max((each for each in figures if each is not None), default=None))]
    (small, large), (few, many) = figures[-2:], (subject.ranks for subject in section.subjects[-2:])
    if not (small and large and few and many):
        return ["-", "-", "-"]
    growth = Row(row.key, row.work, unit="ratio", goal=LINEAR_ALLOWANCE * many / few)
    return [_quantity(growth, large / small), *_against_goal(growth, large / small)]


def _against_goal(row: Row, ours: float | None) -> list[str]:
    if row.goal is None or ours is None:
        return ["-", "-"]
    return [f"under {_quantity(row, row.goal)}", "yes" if ours < row.goal else "NO"]


def _against_peer(row: Row, ours: float | None, ratio: float | None) -> list[str]:
    shown = "-" if ratio is None else times(ratio)
    if row.target is None:
        return [shown, *_against_goal(row, ours)]
    return [shown, f"{row.target:g}x", "-" if ratio is None else "yes" if ratio >= row.target else "NO"]


def _quantity(row: Row, value: float | None) -> str:
    if value is None:
        return "-"
    if row.unit == "bytes":
        return f"{value / 2**20:.0f} MB"
    if row.unit == "fraction":
        return f"{value:.1%}"
    if row.unit == "ratio":
        return f"{value:.3g}x"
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
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)
