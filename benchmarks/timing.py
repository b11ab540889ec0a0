"""How every benchmark here takes its times.

A shared machine's speed drifts from minute to minute. So every round times every contender, and
a figure is the median of the rounds' ratios.
"""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

PAUSE = 0.2  # seconds, in which the last contender's idle threads stop spinning
TURN = 0.2  # seconds for which a contender runs in each round
BRIEF_TURN = 0.05


def timed(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def turn(run: Callable[[], Any]) -> float:
    time.sleep(PAUSE)
    run()
    return _median_time(run, TURN, least_runs=3)


def brief_turn(run: Callable[[], Any], pause: float) -> float:
    """For a benchmark of many cases, in some of which one run may take seconds."""
    time.sleep(pause)
    return _median_time(run, BRIEF_TURN, least_runs=1)


def _median_time(run: Callable[[], Any], seconds: float, least_runs: int) -> float:
    times: list[float] = []
    while sum(times) < seconds or len(times) < least_runs:
        times.append(timed(run))
    return statistics.median(times)


def in_new_process(threads: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """PoCL reads its thread count once in a process. These are its old and new names for it."""
    os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = str(threads)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
