"""Decides which calls of the model are computed in one sampling, and answers the others.

A host calls `Forecaster.begin` in each step. It then computes what the returned branches ask for, and passes first the
positive prompt's velocity through them and then the negative one's.
"""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from .plan import ForecastPlan, ForecastStats
from .track import Agree, NoiseStep, Track

# Two steps along an ODE's path point much the same way. With added noise, the cosine between them is near 0.
LEAST_COSINE = 0.3
NOT_ONE_CALL = "this sampler does not call the model once a step"
ADDS_NOISE = "this sampler adds noise, or the video changes too much in each step"


class Branches:
    """Follows the positive prompt's velocity, and the negative one's difference from it, on one part of the video."""

    def __init__(self, plan: ForecastPlan, sigmas: Sequence[float], stats: ForecastStats, agree: Agree) -> None:
        self.plan = plan
        self.sigmas = sigmas
        self.stats = stats
        self.agree = agree
        self.index = -1
        self.computes_positive = True
        self.computes_negative = True
        self._inputs: list[Tensor] = []
        """The latents of the last two steps."""
        self._tracks: dict[str, Track] = {}
        self._computed: Tensor | None = None
        """This step's positive velocity, as the model gave it."""
        self._positive: Tensor | None = None
        """The same with its correction, or else its forecast."""

    @property
    def step(self) -> NoiseStep:
        return NoiseStep(*self.sigmas[self.index : self.index + 2])

    def begin(self, index: int, latents: Tensor, cfg: float | None) -> None:
        self.index = index
        x = latents.to(torch.float32, copy=True)
        if self._has_left_its_path(x):
            self.stats.obstacle = ADDS_NOISE
            self._tracks = {}
        self._inputs = [*self._inputs[-1:], x]
        # The guided velocity is the positive one less (cfg - 1) times the difference.
        self.computes_negative = cfg is not None and self._is_due("difference", max(cfg - 1, 1))
        self.computes_positive = self.computes_negative or self._is_due("positive", 1)

    def positive(self, computed: Tensor | None) -> Tensor:
        """Returns the velocity for the sampler. It is `computed` itself where there is nothing to correct."""
        self.stats.count(computed is not None)
        if computed is None:
            self._positive = self._tracks["positive"].forecast(self.step)
            return self._positive
        self._computed = self._positive = computed.to(torch.float32, copy=True)
        correction = self._check("positive", self._computed)
        if correction is None:
            return computed
        self._positive = self._computed + correction
        return self._positive

    def negative(self, computed: Tensor | None) -> Tensor:
        """Does the same for the negative prompt."""
        assert self._computed is not None and self._positive is not None
        self.stats.count(computed is not None)
        if computed is None:
            return self._positive + self._tracks["difference"].forecast(self.step)
        difference = computed - self._computed
        correction = self._check("difference", difference)
        if correction is None:  # The positive velocity is computed whenever this one is, so it had none either.
            return computed
        return self._positive + difference + correction

    def _is_due(self, name: str, gain: float) -> bool:
        """Tells whether a value has to be computed. So it has if its error is NaN."""
        is_cheap = name in self._tracks and gain * self._tracks[name].cost(self.step) <= self.plan.tolerance
        return not is_cheap

    def _check(self, name: str, value: Tensor) -> Tensor | None:
        assert self._computed is not None
        if name not in self._tracks:
            self._tracks[name] = Track(value, self.step, self.agree)
            return None
        track = self._tracks[name]
        was_forecast = bool(track.forecast_steps)
        correction = track.check(value, self.step, self._computed)
        if was_forecast and math.isfinite(track.error):
            self.stats.worst_error = max(self.stats.worst_error, track.error)
        return correction

    def _has_left_its_path(self, x: Tensor) -> bool:
        """Tells whether any batch entry has moved in quite another direction than in the step before."""
        if len(self._inputs) < 2:
            return False
        first, second = self._inputs
        cosines = torch.cosine_similarity((second - first).flatten(1), (x - second).flatten(1))
        return bool(self.agree(cosines).min() < LEAST_COSINE)


class Forecaster:
    def __init__(
        self, plan: ForecastPlan, sigmas: Sequence[float], stats: ForecastStats, agree: Agree = lambda own: own
    ) -> None:
        self.plan = plan
        self.sigmas = sigmas
        self.stats = stats
        self.agree = agree
        self._branches: dict[Hashable, Branches] = {}

    def begin(self, key: Hashable, index: int, latents: Tensor, cfg: float | None) -> Branches:
        """Starts step `index` for the calls that `key` tells from all others. `cfg` is None with no negative prompt.

        Only calls that follow each other step by step share a history.
        """
        self._branches = {name: each for name, each in self._branches.items() if each.index >= index - 1}
        key = (key, latents.shape, cfg is None)
        if key in self._branches and self._branches[key].index >= index:
            self.start_over(NOT_ONE_CALL)
        branches = self._branches.setdefault(key, Branches(self.plan, self.sigmas, self.stats, self.agree))
        branches.begin(index, latents, cfg)
        return branches

    def start_over(self, cause: str) -> None:
        """Drops every history, so that the next two steps are computed."""
        self.stats.obstacle = cause
        self._branches = {}
