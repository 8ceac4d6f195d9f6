"""Sampling. The peers' interpreter imports this too, so it needs only the standard library."""

import math
import reprlib
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

SAMPLING_SECONDS = 1.5  # slow work gets fewer samples, which keeps the whole run short


def check(answers: list[Any], expected: list[Any]) -> None:
    if len(answers) != len(expected) or not all(
        math.isclose(answer, wanted, rel_tol=1e-5) for answer, wanted in zip(answers, expected, strict=True)
    ):
        sys.exit(f"wrong answer: {reprlib.repr(answers)} instead of {reprlib.repr(expected)}")


def median_of(
    timed: Callable[[int], float], *, warm_ups: int, samples: int, seconds: float = SAMPLING_SECONDS
) -> float:
    """`timed` returns its own time. Each call gets a new step number, so that a stale answer is a wrong one."""
    times = []
    for step in range(1, warm_ups + samples + 1):
        times.append(timed(step))
        if sum(times[warm_ups:]) > seconds:
            break
    return median(times[warm_ups:])


def median_seconds(
    work: Callable[[int], list[Any]],
    expected: Callable[[int], list[Any]],
    *,
    warm_ups: int,
    samples: int,
    prepare: Callable[[int], object] = lambda step: None,
) -> float:
    def timed(step: int) -> float:
        prepare(step)
        started = time.perf_counter()
        answers = work(step)
        seconds = time.perf_counter() - started
        check(answers, expected(step))
        return seconds

    return median_of(timed, warm_ups=warm_ups, samples=samples)


def time_call(echoes: Any, size: int, *, samples: int) -> float:
    """Of a mesh whose `add_rank` does as it says."""
    return median_seconds(
        lambda step: list(echoes.add_rank.call(step).get().values()),
        lambda step: [step + rank for rank in range(size)],
        warm_ups=samples // 5,
        samples=samples,
    )
