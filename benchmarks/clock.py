"""Times work on the GPU."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

ROUNDS, CALLS = 3, 5


def milliseconds(run: Callable[[], object], calls: int = CALLS) -> float:
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / calls


def in_turns(runs: Mapping[str, Callable[[], object]], calls: int = CALLS) -> dict[str, float]:
    """The median milliseconds of each. In turns, since a card slows down as it warms up."""
    rounds = [{name: milliseconds(run, calls) for name, run in runs.items()} for _ in range(ROUNDS)]
    return {name: round(statistics.median(times[name] for times in rounds), 2) for name in runs}
