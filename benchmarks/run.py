"""Time Monarch Notebook beside its peers. Markdown goes to stdout, and progress to stderr."""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks import actors, cells, clusters, logs, machine, plot, report, safety, scaling, tensors, values, widget
from benchmarks.model import BenchmarkError, Figures, Section
from benchmarks.workspace import Interpreter

SECTIONS = {
    "cells": cells.section,
    "actors": actors.section,
    "tensors": tensors.section,
    "clusters": clusters.section,
    "values": values.section,
    "scaling": scaling.section,
    "safety": safety.section,
    "logs": logs.section,
    "widget": widget.section,
}
BESIDE_TORCHMONARCH = ("actors", "tensors", "clusters")


def main() -> None:
    options = _parse_arguments()
    if sys.platform != "linux":
        sys.exit("The benchmarks need Linux, where proportional memory use can be measured.")
    facts = machine.describe(options.peers, options.torchmonarch)
    print(report.bullets([*facts, f"Rounds: {options.rounds}, medians shown"]))
    results = []
    for name in [options.only] if options.only else SECTIONS:
        section = SECTIONS[name](options.torchmonarch if name in BESIDE_TORCHMONARCH else options.peers)
        rounds = measure_rounds(name, section, min(options.rounds, section.most_rounds or options.rounds))
        print(f"\n{report.render(section, rounds)}", flush=True)
        results.append((section, rounds))
    if options.plot and options.peers and options.torchmonarch and not options.only:
        plot.draw(results, options.plot)
        print(f"The plot is in {options.plot}", file=sys.stderr)


def measure_rounds(name: str, section: Section, count: int) -> report.RoundsBySubject:
    """Interleave the subjects, so that a slow spell of the machine falls on all of them."""
    rounds: dict[str, list[Figures]] = {subject.name: [] for subject in section.subjects}
    for number in range(1, count + 1):
        for subject in section.subjects:
            print(f"{name}, round {number} of {count}: {subject.name}", file=sys.stderr)
            try:
                rounds[subject.name].append(subject.measure())
            except BenchmarkError as error:
                sys.exit(f"{subject.name} failed: {error}")
    return rounds


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument(
        "--peers",
        type=_interpreter,
        metavar="PYTHON",
        help="an interpreter that has torch and benchmarks/peers.txt; without it, those peers are not timed",
    )
    parser.add_argument("--torchmonarch", type=_interpreter, metavar="PYTHON", help="the same, for torchmonarch")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="rounds per subject (default: 3)")
    parser.add_argument("--only", choices=list(SECTIONS), help="time one section")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="where a whole run with peers draws its plot")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def _interpreter(command: str) -> Interpreter:
    executable = shutil.which(command)
    if executable is None:
        raise argparse.ArgumentTypeError(f"{command} is not an executable")
    # Not resolve(): following the link would lead out of the virtual environment.
    return Interpreter(Path(executable).absolute())


if __name__ == "__main__":
    main()
