"""Extrapolates one velocity in sigma, as the predictor and corrector of an adaptive ODE solver do."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# A forecast takes between this share of the last slope and all of it. A rough path does better with less.
LEAST_DAMPING = 0.5
# A forecast reaches at most this many times as far as the last one that was checked.
MOST_GROWTH = 5.0
# On the small text-to-video Wan, an early error grows into the video with the inverse square of 1 - sigma + this.
SIGNAL_FLOOR = 0.03
# A correction is scaled by gain * (next sigma / sigma) ** fade. An early drift has grown by the time that it is made up
# for. A late one is undone by the denoising itself, and a multistep sampler would overshoot on its correction.
CORRECTION_GAIN = 1.3
CORRECTION_FADE = 8

Agree = Callable[[Tensor], Tensor]
"""Returns the first rank's copy of a small tensor, so that all ranks decide alike."""


class NoiseStep(NamedTuple):
    sigma: float
    next_sigma: float

    @property
    def size(self) -> float:
        return self.sigma - self.next_sigma

    @property
    def weight(self) -> float:
        """What an error in this step's velocity costs the video. The last step's is infinite."""
        if self.next_sigma <= 0:
            return math.inf
        signal = 2 * (1 - self.next_sigma + SIGNAL_FLOOR)  # It is about 1 halfway.
        return self.size / self.next_sigma / signal**2


class Track:
    """Holds the last computed value and its slope. Values are float32 latents, [batch, channels, frames, H, W]."""

    def __init__(self, value: Tensor, step: NoiseStep, agree: Agree) -> None:
        self.value = value
        self.sigma = step.sigma
        self.agree = agree
        self.slope = torch.zeros_like(value)
        self.damping = torch.ones_like(_dot(value, value))
        """The share of the slope that would have been best for the last computed value, for each batch entry."""
        self.error = math.inf
        """How wrong the forecast for that value was, in the worst batch entry."""
        self.checked_reach = 0.0
        """How far in sigma that forecast reached."""
        self.forecast_steps: list[NoiseStep] = []
        """The steps that have been forecast since."""

    def cost(self, step: NoiseStep) -> float:
        """Estimates the loss from all forecasts since the last computed value, if this step is forecast too."""
        if self.sigma - step.sigma > MOST_GROWTH * self.checked_reach:
            return math.inf
        weighted_reach = sum(each.weight * (self.sigma - each.sigma) for each in (*self.forecast_steps, step))
        return self.error * weighted_reach / self.checked_reach

    def forecast(self, step: NoiseStep) -> Tensor:
        self.forecast_steps.append(step)
        return self.value + self.damping * self.slope * (step.sigma - self.sigma)

    def check(self, value: Tensor, step: NoiseStep, output: Tensor) -> Tensor | None:
        """Takes a computed value, and measures the error of its forecast relative to the model's `output`.

        It returns what to add to this step's velocity to make up for the steps that were forecast, or None.
        """
        reach = self.sigma - step.sigma
        change = value - self.value
        line = self.slope * -reach
        miss = change - self.damping * line
        error = (_dot(miss, miss) / _dot(output, output)).sqrt()
        damping = (_dot(change, line) / _dot(line, line)).nan_to_num(0).clamp(LEAST_DAMPING, 1)
        error, self.damping = self.agree(torch.stack([error, damping]))
        # Each forecast was off by about its share of the reach.
        drift = sum(each.size * (self.sigma - each.sigma) / reach for each in self.forecast_steps)
        share = CORRECTION_GAIN * (step.next_sigma / step.sigma) ** CORRECTION_FADE * drift / step.size
        self.value = value
        self.sigma = step.sigma
        self.slope = change / -reach
        self.error = float(error.max())
        self.checked_reach = reach
        self.forecast_steps = []
        return share * miss if share else None


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """Returns the inner product for each batch entry, in a shape that broadcasts."""
    return (first * second).sum(tuple(range(1, first.ndim)), keepdim=True)
