"""Takes clips through the text encoder, the experts and the VAE, in the order that moves the fewest weights."""

import math
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..engine.builder import build
from ..engine.recipe import report_fusion
from ..engine.renderer import CardShare, Clip, ModelSource, Rendered, Renderer
from ..engine.report import Report
from ..engine.reporter import OnProgress, Reporter
from ..forecast.forecaster import Forecaster
from ..forecast.plan import ForecastStats, why_not_this_schedule
from ..lora.request import Fusion
from ..util.devices import file_dtype
from ..weights.model_file import EXPERTS, StoredModel
from ..weights.source import Patches
from .guidance import Guidance
from .latents import Conditioning, Vae
from .memory import CardMemory
from .samplers import SAMPLERS, schedule
from .transformer import FileExpert
from .umt5 import Umt5, padded

# Where the experts take turns on the card, each takes so many clips in its turn. A change may read a whole file.
CLIPS_PER_TURN = 6


@dataclass
class Work:
    """A clip on its way. Its tensors wait in RAM."""

    result: Rendered
    latents: Tensor = field(init=False)
    conditioning: Conditioning = field(init=False)


class FileRenderer(Renderer):
    def __init__(
        self,
        source: ModelSource,
        models: Mapping[str | None, StoredModel],
        umt5: Umt5,
        vae: Vae,
        place: CardShare,
        on_progress: OnProgress,
    ) -> None:
        self._source = source
        self._models = models
        self._umt5 = umt5
        self._vae = vae
        self._memory = CardMemory(place)
        self._reporter = Reporter(on_progress)
        self._forecast = source.setup.settings.forecast_plan()
        self._calls = ForecastStats()
        self._embeddings: dict[str, Tensor] = {}
        self._fusions: dict[str | None, tuple[object, Fusion]] = {}
        """What each expert has been given last, and the LoRAs that it came from."""

    @torch.inference_mode()
    def prepare(self, first: Clip, largest: Clip) -> None:
        started = time.perf_counter()
        setup = self._source.setup
        config = self._source.config
        device = self._memory.device
        dtype = getattr(torch, setup.dtype) if setup.dtype else file_dtype(device)
        recipe = setup.settings.recipe(config, device, dtype, self._reporter)
        recipe = replace(recipe, attention=setup.settings.attention_plan(by_quality=not setup.is_attention_named))
        self._engine = build(recipe, config, device, dtype, reporter=self._reporter, host=self._memory)
        self._vae.choose_kernels(device, self._reporter)
        self._experts = {expert: FileExpert(model, self._engine) for expert, model in self._models.items()}
        need = max(self._need(largest, expert) for expert in self._experts)
        if not self._memory.holds_all([each.store for each in self._experts.values()], need):
            self.offload = "sequential"
            self.group_size = CLIPS_PER_TURN if len(self._experts) > 1 else 1
        self._of_setup = self._reporter.messages
        self._said = Reporter()
        self._said.messages = list(self._of_setup)
        self._seconds = time.perf_counter() - started

    def render(self, clips: Sequence[Clip], upcoming: Sequence[Clip] = ()) -> Iterator[Rendered]:
        works = [Work(Rendered(clip)) for clip in clips]
        for work in works:
            with self._stage(work):
                self._begin(work, [*clips, *upcoming])
        *earlier, last = self._experts
        for expert in earlier:
            for work in (work for work in works if work.result.error is None):
                with self._stage(work):
                    self._sample(work, expert)
        while works:
            work = works.pop(0)
            if work.result.error is None:
                with self._stage(work):
                    self._sample(work, last)
                    work.result.frames = self._vae.decode(work.latents, self._memory, self._reporter)
            yield work.result

    def report(self) -> Report:
        engine = self._engine
        plans = [expert.store.plan for expert in self._experts.values()]
        return Report(
            device=str(engine.device),
            loras={
                name: [(str(lora.name), lora.strength) for lora in self._fusions[expert][1].loras]
                for name, expert in zip(EXPERTS, self._experts, strict=False)
                if expert in self._fusions
            },
            **engine.choices(),
            text_encoder="int8" if self._source.setup.text_encoder == "int8" else None,
            ranks=1,
            bytes_before=sum(info.file_size for plan in plans for info in plan.tensors.values()),
            bytes_after=sum(plan.size for plan in plans),
            seconds=self._seconds,
            lines=self._said.lines,
            warnings=self._said.warnings,
            guard=engine.stats,
            vae=True,
            forecast=self._calls if self._forecast else None,
        )

    @contextmanager
    def _stage(self, work: Work) -> Iterator[None]:
        """Counts the time and the warnings of some work for this clip. An error fails this clip alone."""
        result = work.result
        started = time.perf_counter()
        self._reporter.messages = list(self._of_setup)
        try:
            with torch.inference_mode():
                yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold tensors on the card.
            result.error = error
        finally:
            for expert in self._experts.values():
                expert.store.restream()
        result.seconds += time.perf_counter() - started
        result.warnings = list(dict.fromkeys([*result.warnings, *self._reporter.warnings]))
        for message in self._reporter.messages:
            self._said.say(*message)

    def _begin(self, work: Work, known: Sequence[Clip]) -> None:
        clip = work.result.clip
        if not self._embeddings.keys() >= {clip.prompt, clip.negative_prompt}:
            self._encode_prompts(known)
        work.conditioning = self._vae.conditioning(clip, self._memory, self._reporter)
        frames, rows, columns = clip.grid(self._source.config)
        shape = (1, self._source.config.latents, frames, 2 * rows, 2 * columns)
        work.latents = torch.randn(shape, generator=torch.Generator().manual_seed(clip.seed))

    def _encode_prompts(self, clips: Sequence[Clip]) -> None:
        texts = [text for clip in clips for text in (clip.prompt, clip.negative_prompt)]
        in_int8 = self._source.setup.text_encoder == "int8"
        self._embeddings = self._umt5.encode(
            texts, self._memory, in_int8, lambda done: self._reporter.on_progress("Encoding the prompts", done, "")
        )

    def _sample(self, work: Work, expert: str | None) -> None:
        clip = work.result.clip
        assert clip.sampler and clip.shift
        steps = _steps_of(clip, expert)
        if not steps:
            return
        model = self._experts[expert]
        device = self._memory.device
        self._fuse(clip, expert)
        self._memory.load(model.store, self._need(clip, expert))
        sigmas = schedule(clip.sampler, clip.steps, clip.shift)[steps.start : steps.stop + 1]
        prompts = [padded(self._embeddings[text].to(device)) for text in _prompts_of(clip, expert)]
        conditioning = Conditioning(*(each if each is None else each.to(device) for each in work.conditioning))

        def on_step(step: int) -> None:
            done = steps.start + step
            self._reporter.on_progress("Sampling", done / clip.steps, f"{done} of {clip.steps} steps")

        cfg = _cfg_of(clip, expert)
        guidance = Guidance(model, sigmas, prompts, cfg, conditioning, self._forecaster(sigmas), self._calls, on_step)
        work.latents = SAMPLERS[clip.sampler](guidance, work.latents.to(device), sigmas).cpu()
        on_step(len(steps))

    def _forecaster(self, sigmas: Sequence[float]) -> Forecaster | None:
        obstacle = why_not_this_schedule(sigmas)
        self._calls.obstacle = obstacle or self._calls.obstacle
        return Forecaster(self._forecast, sigmas, self._calls) if self._forecast and not obstacle else None

    def _fuse(self, clip: Clip, expert: str | None) -> None:
        wanted = [(lora.source, lora.strength_for(expert)) for lora in clip.lora if lora.strength_for(expert)]
        if expert not in self._fusions or self._fusions[expert][0] != wanted:
            self._fusions[expert] = wanted, self._source.fusion(clip.lora, expert)
        fusion = report_fusion(self._fusions[expert][1], self._reporter)
        store = self._experts[expert].store
        if store.patches.changes is not fusion.deltas:
            store.update(Patches(fusion.deltas), lazily=True)

    def _need(self, clip: Clip, expert: str | None) -> int:
        return self._experts[expert].need(len(_prompts_of(clip, expert)), math.prod(clip.grid(self._source.config)))


def _steps_of(clip: Clip, expert: str | None) -> range:
    if expert is None:
        return range(clip.steps)
    switch = max(1, clip.steps // 2) if clip.switch_step is None else clip.switch_step
    return range(switch) if expert == "high" else range(switch, clip.steps)


def _cfg_of(clip: Clip, expert: str | None) -> float:
    return clip.cfg_low if expert == "low" else clip.cfg


def _prompts_of(clip: Clip, expert: str | None) -> list[str]:
    return [clip.prompt] if _cfg_of(clip, expert) == 1 else [clip.prompt, clip.negative_prompt]
