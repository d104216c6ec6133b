"""Tells a difference between two times from noise, by the spread of the steps that they are made of."""

import math
from collections.abc import Sequence

# However even the steps are, the spread is at least this share over the root of their number.
NOISE_OF_A_STEP = 0.2
LEAST_SECONDS = 0.1
# Forecast steps take no time, so they spread by design. That counts only up to this share.
MOST_WITH_FORECAST = 0.25


def spread_of(steps: Sequence[tuple[float, float]], has_forecast: bool = False) -> float:
    """Takes two times for each step. Returns how far the steps disagree about the share of the time that is saved."""
    saved = [(first - second) / max(first, second) for first, second in steps]
    spread = max(saved, default=0) - min(saved, default=0)
    if has_forecast:
        spread = min(spread, MOST_WITH_FORECAST)
    return max(spread, NOISE_OF_A_STEP / math.sqrt(len(steps) or 1))


def differ(first: float, second: float, spread: float, noise: float = 0.0) -> bool:
    """Tells whether two times differ by more than their spread, and by `noise` seconds more."""
    return abs(first - second) > max(LEAST_SECONDS, spread * max(first, second)) + noise
