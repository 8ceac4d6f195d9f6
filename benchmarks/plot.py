"""Draw a run's figures: each ratio against its target, and time against ranks."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks import report
from benchmarks.model import Section

Results = Sequence[tuple[Section, report.RoundsBySubject]]

MET, MISSED = "#8fb8d8", "#d1495b"


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(14, 8), layout="constrained")
    ratios, curves = (half.subplots() for half in figure.subfigures(1, 2, width_ratios=[1.6, 1]))
    _draw_ratios(ratios, results)
    _draw_curves(curves, *next(result for result in results if result[0].compares_sizes))
    for axes in (ratios, curves):
        axes.spines[["top", "right"]].set_visible(False)
        axes.minorticks_off()
        axes.set_axisbelow(True)
    figure.savefig(path, dpi=110)


def _draw_ratios(axes: Axes, results: Results) -> None:
    labels: list[tuple[str, str]] = []
    for section, rounds in results:
        judged = [(row, report.ratio_to_peer(section, row, rounds)) for row in section.rows]
        if rows := [(row.work, ratio, row.target) for row, ratio in judged if ratio and row.target]:
            labels.append((section.title.partition(",")[0], "bold"))
        for work, ratio, target in rows:
            place, is_met = len(labels), ratio >= target
            labels.append((work, "normal"))
            axes.barh(place, ratio - 1, left=1, height=0.7, color=MET if is_met else MISSED)
            axes.vlines(target, place - 0.45, place + 0.45, color="black", linewidth=2)
            text = report.times(ratio) + ("" if is_met else f", short of {target:g}x")
            axes.text(max(ratio, target) * 1.06, place, text, va="center", color="black" if is_met else MISSED)
    axes.set_yticks(range(len(labels)), [text.replace("`", "") for text, _ in labels])
    for label, (_, weight) in zip(axes.get_yticklabels(), labels, strict=True):
        label.set_fontweight(weight)
    axes.tick_params(axis="y", length=0)
    axes.set_xscale("log")
    least, most = min(1, axes.dataLim.x0), axes.dataLim.x1 * 2
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set(xlim=(least, most), ylim=(len(labels) - 0.3, -0.7), xlabel="The best peer's figure divided by ours")
    axes.set_title("Against the best peer (longer is better)", fontweight="bold")
    axes.grid(axis="x", color="0.92")
    target_mark = Line2D([], [], color="black", marker="|", markersize=12, markeredgewidth=2, linestyle="none")
    axes.legend([Patch(color=MET), Patch(color=MISSED), target_mark], ["Met", "Missed", "Target"], loc="upper right")


def _draw_curves(axes: Axes, section: Section, rounds: report.RoundsBySubject) -> None:
    ranks = [subject.ranks or 0 for subject in section.subjects]
    for row in section.rows:
        if row.curve:
            axes.loglog(ranks, report.medians(section, row, rounds), marker="o", label=row.curve)
    axes.loglog(ranks, [count / 10 for count in ranks], "--", color="0.5", label="linear slope")
    limits = axes.get_ylim()
    axes.set_xticks(ranks, map(str, ranks))
    axes.set_yticks([1e-3, 1e-2, 0.1, 1, 10], ["1 ms", "10 ms", "100 ms", "1 s", "10 s"])
    axes.set(ylim=limits, xlabel="Ranks, all on one machine")
    axes.set_title("Time against ranks, through the magics", fontweight="bold")
    axes.grid(color="0.92")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.07), ncols=3, frameon=False)
