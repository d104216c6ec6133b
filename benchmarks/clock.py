"""Times work on the GPU."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

ROUNDS, CALLS = 3, 5
HEAD_START_CYCLES = 8_000_000
"""About 4 ms, which is less than Q, K and V take at 480p."""


def milliseconds(run: Callable[[], object], calls: int = CALLS) -> float:
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / calls


def milliseconds_in_a_step(run: Callable[[], object], calls: int = CALLS) -> float:
    """For work that ends by waiting for the card. Each call starts behind other work, as attention does in a block."""
    run()
    total = 0.0
    for _ in range(calls):
        torch.cuda._sleep(HEAD_START_CYCLES)
        start = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        run()
        end = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        end.synchronize()
        total += start.elapsed_time(end)
    return total / calls


def in_turns(
    runs: Mapping[str, Callable[[], object]], calls: int = CALLS, clock: Callable[..., float] = milliseconds
) -> dict[str, float]:
    """The median milliseconds of each. In turns, since a card slows down as it warms up."""
    rounds = [{name: clock(run, calls) for name, run in runs.items()} for _ in range(ROUNDS)]
    return {name: round(statistics.median(times[name] for times in rounds), 2) for name in runs}
