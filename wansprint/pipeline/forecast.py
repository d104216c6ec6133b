"""Puts the engine's forecast in front of a transformer's forward pass, and drops the negative call at cfg 1."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from types import MethodType
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..engine.ulysses import Ranks
from ..forecast.forecaster import Branches, Forecaster
from ..forecast.plan import SHORT_JOB, SHORT_JOB_STEPS, ForecastPlan, ForecastStats, why_not_this_schedule
from .target import has_another_forward
from .transformer import ranks_of

# These pipelines call the model with the positive prompt, then with the negative one, and then step their scheduler.
PIPELINES = "diffusers.pipelines.wan."
PROMPTS = ("prompt_embeds", "negative_prompt_embeds")
# Any other code between a pipeline and its model may call the model in another way.
IN_BETWEEN = ("torch.", "accelerate.", "diffusers.hooks.", __name__)
OTHER_LOOP = "the model is not called directly by one of diffusers' Wan pipelines"
OTHER_CACHE = "another cache, or a patched forward pass, may skip steps instead"


class Loop(NamedTuple):
    """Where a pipeline's denoising loop stands."""

    pipe: Any
    cfg: float | None
    """The running expert's, or None if the pipeline makes no negative call."""
    prompts: tuple[Tensor | None, ...]

    @staticmethod
    def of_caller() -> "Loop | None":
        """Looks up the stack. diffusers tells a model neither its schedule nor its cfg, and pipelines share models."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith(IN_BETWEEN):
            frame = frame.f_back
        if frame is None or not frame.f_globals.get("__name__", "").startswith(PIPELINES):
            return None
        known = frame.f_locals
        if not {"self", *PROMPTS} <= known.keys():
            return None
        pipe = known["self"]
        cfg = known.get("current_guidance_scale", pipe.guidance_scale) if pipe.do_classifier_free_guidance else None
        return Loop(pipe, cfg, tuple(known[name] for name in PROMPTS))

    @property
    def step_index(self) -> int:
        scheduler = self.pipe.scheduler
        first = len(scheduler.timesteps) - self.pipe.num_timesteps
        return first if getattr(scheduler, "step_index", None) is None else scheduler.step_index

    def why_no_forecast(self) -> str | None:
        if self.pipe.num_timesteps <= SHORT_JOB_STEPS:
            return SHORT_JOB
        if not hasattr(self.pipe.scheduler, "step_index") or not hasattr(self.pipe.scheduler, "sigmas"):
            return f"{type(self.pipe.scheduler).__name__} has no sigmas"
        return why_not_this_schedule(self.pipe.scheduler.sigmas.tolist())


@dataclass
class Sampling:
    """Holds what one run of a loop needs between its calls."""

    forecaster: Forecaster | None
    prompts: tuple[Tensor, ...] = ()
    prompt_changes: int = 0
    """A step's callback may change the prompts, which starts a new history."""
    positive: Tensor | None = None
    """The positive prompt's result, while the negative call of its step is still to come."""
    branches: Branches | None = None

    def note_prompts(self, prompts: tuple[Tensor | None, ...]) -> None:
        given = [each for each in prompts if each is not None]
        if len(given) != len(self.prompts) or not all(map(torch.equal, given, self.prompts)):
            self.prompts = tuple(each.clone() for each in given)
            self.prompt_changes += 1


@dataclass
class CallSaver:
    """Serves all experts of a pipeline. Without a plan it only drops negative calls at cfg 1, which changes nothing."""

    plan: ForecastPlan | None
    stats: ForecastStats
    samplings: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary)
    """A scheduler makes its timesteps anew for each sampling, so they are the key."""

    def attach(self, model: torch.nn.Module) -> None:
        """Replaces the model's forward pass. It refers to the model weakly, so that no cycle keeps that alive."""
        # accelerate's offload keeps the forward pass under this name, and puts it back after each video.
        name = "_old_forward" if hasattr(model, "_old_forward") else "forward"
        if has_another_forward(model, name):
            self._leave_alone(OTHER_CACHE)
            return

        @torch.compiler.disable  # Dynamo cannot trace a weak proxy, and our blocks are compiled already.
        @wraps(type(model).forward)
        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            stock = model.__class__.forward
            loop = self._loop(model)
            if loop is None:
                return stock(model, *args, **kwargs)
            wants_dict = kwargs.pop("return_dict", True)
            compute = partial(stock, model, *args, **kwargs, return_dict=False)
            velocity = self._velocity(loop, model, kwargs["hidden_states"], lambda: compute()[0])
            return Transformer2DModelOutput(sample=velocity) if wants_dict else (velocity,)

        setattr(model, name, MethodType(forward, weakref.proxy(model)))

    def _loop(self, model: Any) -> Loop | None:
        """Returns the calling loop, unless its calls are to be left as they are."""
        is_patched = model.is_cache_enabled or not model.__class__.forward.__module__.startswith("diffusers.")
        loop = None if is_patched else Loop.of_caller()
        if loop is None:
            self._leave_alone(OTHER_CACHE if is_patched else OTHER_LOOP)
        return loop if loop and (self.plan or loop.cfg == 1) else None

    def _leave_alone(self, cause: str) -> None:
        if self.plan:
            self.stats.obstacle = cause

    def _velocity(self, loop: Loop, model: Any, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        timesteps = loop.pipe.scheduler.timesteps
        if timesteps not in self.samplings:
            self.samplings[timesteps] = Sampling(self._forecaster(loop, ranks_of(model)))
        sampling = self.samplings[timesteps]
        if sampling.positive is None:
            velocity = self._positive(sampling, loop, model, x[:, : model.config.out_channels], compute).to(x.dtype)
            sampling.positive = None if loop.cfg is None else velocity
        else:
            velocity = self._negative(sampling, loop, compute).to(x.dtype)
            sampling.positive = None
        if sampling.positive is None and loop.step_index == len(timesteps) - 1:
            del self.samplings[timesteps]
        return velocity

    def _forecaster(self, loop: Loop, ranks: Ranks | None) -> Forecaster | None:
        if self.plan is None:
            return None
        self.stats.obstacle = loop.why_no_forecast()
        if self.stats.obstacle:
            return None
        forecaster = Forecaster(self.plan, loop.pipe.scheduler.sigmas.tolist(), self.stats)
        if ranks:
            forecaster.agree = lambda own: ranks.gather(own[None], ranks.size)[0]
        return forecaster

    def _positive(self, sampling: Sampling, loop: Loop, model: Any, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        if sampling.forecaster is None:
            self.stats.count(is_computed=True)
            return compute()
        sampling.note_prompts(loop.prompts)
        key = (id(model), sampling.prompt_changes)
        sampling.branches = sampling.forecaster.begin(key, loop.step_index, x, None if loop.cfg == 1 else loop.cfg)
        return sampling.branches.positive(compute() if sampling.branches.computes_positive else None)

    def _negative(self, sampling: Sampling, loop: Loop, compute: Callable[[], Tensor]) -> Tensor:
        assert sampling.positive is not None
        if loop.cfg == 1:  # Guidance then gives the positive prompt's result, whatever this one is.
            self.stats.count(is_computed=False)
            return sampling.positive
        if sampling.branches is None:
            self.stats.count(is_computed=True)
            return compute()
        return sampling.branches.negative(compute() if sampling.branches.computes_negative else None)
