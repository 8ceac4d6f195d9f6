"""The verdicts of the benchmark, from made-up figures."""

from pathlib import Path

from benchmarks import report
from benchmarks.model import Role, Row, Section, Subject
from tests.support import run_script

SIZES = Section(
    "Sizes",
    [Row("linear", "linear", curve="linear"), Row("square", "square"), Row("idle", "idle", unit="fraction", goal=0.01)],
    [Subject(str(ranks), Role.OURS, dict, ranks) for ranks in (2, 16, 256)],
    [],
)
BY_SIZE = {str(n): [{"linear": n / 1e3, "square": n**2 / 1e6, "idle": 0.02 if n == 16 else 0.0}] for n in (2, 16, 256)}
PEERS = Section(
    "Peers",
    [Row("met", "met", target=3), Row("near", "near", target=3), Row("free", "free")],
    [Subject("ours", Role.OURS, dict), Subject("peer", Role.PEER, dict), Subject("limit", Role.LIMIT, dict)],
    [],
)
BY_SUBJECT = {
    "ours": [{"met": 1, "near": 1, "free": 1}],
    "peer": [{"met": 3, "near": 2.99, "free": 0.5}],
    "limit": [{"met": 0.1}],
}


def verdicts(section, rounds):
    lines = [line for line in report.render(section, rounds).splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[-4:-1]] for line in lines[2:]]


def test_growth_is_judged_between_the_largest_sizes_and_a_goal_at_every_size():
    assert verdicts(SIZES, BY_SIZE) == [
        ["16x", "under 20x", "yes"],
        ["256x", "under 20x", "NO"],
        ["-", "under 1.0%", "NO"],
    ]


def test_a_near_miss_is_a_miss():
    assert verdicts(PEERS, BY_SUBJECT) == [["3.0x", "3x", "yes"], ["2.9x", "3x", "NO"], ["0.5x", "-", "-"]]


def test_the_plot_names_the_misses(tmp_path):
    script = f"""
        from benchmarks import plot
        from {__name__} import *
        plot.draw([(PEERS, BY_SUBJECT), (SIZES, BY_SIZE)], "{tmp_path}/plot.svg")
        """
    run_script(script, cwd=Path(__file__).parents[1], check=True)  # matplotlib keeps its fonts open.
    drawn = (tmp_path / "plot.svg").read_text()
    assert drawn.count("short of") == drawn.count("2.9x, short of 3x") == 1
