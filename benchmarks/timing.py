"""For the scripts that torchmonarch's interpreter runs too."""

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


def median_seconds(
    work: Callable[[int], list[Any]],
    expected: Callable[[int], list[Any]],
    *,
    warm_ups: int,
    samples: int,
    prepare: Callable[[int], object] = lambda step: None,
) -> float:
    """Time only `work`. Each call gets a new step number, so that a stale answer is a wrong one."""
    seconds = []
    for step in range(1, warm_ups + samples + 1):
        prepare(step)
        started = time.perf_counter()
        answers = work(step)
        seconds.append(time.perf_counter() - started)
        check(answers, expected(step))
        if sum(seconds[warm_ups:]) > SAMPLING_SECONDS:
            break
    return median(seconds[warm_ups:])
