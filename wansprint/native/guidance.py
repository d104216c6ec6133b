"""Turns one expert's calls into a sampler's predictions: it adds the images, applies cfg, and forecasts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..engine.runner import ModelCall
from ..forecast.forecaster import Forecaster
from ..forecast.plan import ForecastStats
from .latents import Conditioning
from .samplers import TIMESTEPS
from .transformer import FileExpert


@dataclass
class Guidance:
    """Serves one expert's steps of one clip. All tensors are on the device."""

    model: FileExpert
    sigmas: Sequence[float]
    prompts: Sequence[Tensor]
    """The positive prompt, and the negative one unless cfg is 1."""
    cfg: float
    conditioning: Conditioning
    forecaster: Forecaster | None
    stats: ForecastStats
    on_step: Callable[[int], None]
    call: ModelCall = field(init=False)

    def __post_init__(self) -> None:
        self.call = self.model.begin_sampling()

    def __call__(self, x: Tensor, step: int) -> Tensor:
        self.on_step(step)
        x = self._with_first_frame(x)
        if self.forecaster:
            positive, *negative = self._forecast(self.forecaster, x, step)
        else:
            positive, *negative = self._computed(x, step, self.prompts)
            for _ in self.prompts:
                self.stats.count(is_computed=True)
        velocity = torch.lerp(negative[0], positive, self.cfg) if negative else positive
        return self._with_first_frame(x - self.sigmas[step] * velocity)

    def _forecast(self, forecaster: Forecaster, x: Tensor, step: int) -> list[Tensor]:
        branches = forecaster.begin(None, step, x, self.cfg if len(self.prompts) > 1 else None)
        count = branches.computes_positive + branches.computes_negative
        computed: list[Tensor | None] = [*self._computed(x, step, self.prompts[:count]), None, None]
        sides = (branches.positive, branches.negative)[: len(self.prompts)]
        return [side(velocity) for side, velocity in zip(sides, computed, strict=False)]

    def _computed(self, x: Tensor, step: int, prompts: Sequence[Tensor]) -> list[Tensor]:
        """Returns each prompt's velocity. Prompts of one length share a call, so that weights are streamed once."""
        channels, first_frame = self.conditioning
        video = x if channels is None else torch.cat([x, channels], 1)
        timesteps = torch.tensor([self.sigmas[step]]) * TIMESTEPS
        if first_frame is not None:
            timesteps = timesteps * (torch.arange(x.shape[2]) > 0)
        batches = [prompts] if len({len(prompt) for prompt in prompts}) == 1 else [[prompt] for prompt in prompts]
        return [velocity for batch in batches for velocity in self.model(self.call, video, timesteps, batch).split(1)]

    def _with_first_frame(self, x: Tensor) -> Tensor:
        first_frame = self.conditioning.first_frame
        return x if first_frame is None else torch.cat([first_frame, x[:, :, 1:]], 2)
