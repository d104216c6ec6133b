"""Makes `wansprint generate`'s videos with a diffusers pipeline, on that pipeline's own scheduler."""

import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch

from ..engine.metadata import Origin
from ..engine.renderer import CardShare, Clip, ExpertHeader, ModelSource, Rendered, Renderer, SamplerDefaults, Setup
from ..engine.report import Report
from ..engine.reporter import OnProgress
from ..lora.match import EXPERTS
from ..util.devices import default_dtype
from ..util.errors import WanSprintError
from ..util.hub import local_model
from ..util.libraries import required
from ..util.video import as_bytes, read_first_frame
from ..wan.config import WanConfig
from ..weights import model_file
from . import loading
from .adapters import set_loras
from .optimize import BY_QUALITY, optimize
from .source import parameters_of

# diffusers guides neither expert unless the first one's cfg is above 1.
BARELY_GUIDED = 1 + 1e-6


class PipelineFolder(ModelSource):
    """What a pipeline's small files say, before its weights are fetched."""

    def __init__(self, setup: Setup) -> None:
        model = setup.model
        folder = local_model(model, model_file.CONFIGS)
        self._index = model_file.read_index(folder, model)
        if self._index.get("_class_name") not in loading.PIPELINES:
            found = f"is {self._index['_class_name']}" if "_class_name" in self._index else "has no model_index.json"
            raise WanSprintError(f"{model} {found}. generate needs the folder of a {' or a '.join(loading.PIPELINES)}.")
        configs = model_file.read_configs(folder, model)
        experts: dict[str | None, ExpertHeader] = {}
        for expert, config in zip(EXPERTS if len(configs) > 1 else [None], configs, strict=True):
            with torch.device("meta"):
                weights = parameters_of(diffusers.WanTransformer3DModel.from_config(config))
            experts[expert] = ExpertHeader(
                Origin(Path(model).name), {name: each.shape for name, each in weights.items()}
            )
        if setup.is_quiet:
            loading.hide_progress_bars()
        super().__init__(setup, WanConfig.of_config(configs[0]), experts)

    @property
    def takes_image(self) -> bool:
        return self.config.channels > self.config.latents or bool(self._index.get("expand_timesteps"))

    def usual_sampling(self) -> SamplerDefaults:
        return SamplerDefaults(50, 5.0)

    def check(self, clip: Clip) -> None:
        super().check(clip)
        if clip.sampler:
            raise WanSprintError("A diffusers folder has its own scheduler. Leave --sampler out.")
        if clip.image:
            required("ftfy")  # diffusers' image pipeline calls it without checking that it is installed.

    def renderer(self, place: CardShare, on_progress: OnProgress) -> Renderer:
        if self.setup.offload not in ("auto", "none") and place.device.type == "cpu":
            raise WanSprintError("--offload needs a card to run on.")
        return PipelineRenderer(self, place, on_progress)


class PipelineRenderer(Renderer):
    def __init__(self, source: ModelSource, place: CardShare, on_progress: OnProgress) -> None:
        self._source = source
        self._place = place
        self._on_progress = on_progress
        self._pipe: Any = None
        self._loaded_for: Clip | None = None

    def prepare(self, first: Clip, largest: Clip) -> None:
        setup = self._source.setup
        device = self._place.device
        self._loaded_for = None
        self._pipe = None
        dtype = getattr(torch, setup.dtype) if setup.dtype else default_dtype(device)
        pipe = loading.load_pipeline(setup.model, first.image is not None, dtype)
        quantized = set(model_file.EXPERTS if setup.settings.quantize else ())
        if setup.text_encoder == "int8":
            quantized.add("text_encoder")
        is_auto = setup.offload == "auto"
        self.offload = loading.fitting_offload(pipe, self._place, quantized) if is_auto else setup.offload
        loading.enable_offload(pipe, device, self.offload)
        settings: dict[str, Any] = vars(setup.settings) | (
            {} if setup.is_attention_named else {"attention": BY_QUALITY}
        )
        self._report = optimize(
            pipe,
            first.lora,
            text_encoder=setup.text_encoder,
            device=device,
            parallel=self._place.is_shared_by_ranks,
            on_progress=self._on_progress,
            quality=setup.quality,
            **settings,
        )
        if setup.tile_vae:  # This matters only for a VAE that stays on diffusers' code.
            pipe.vae.enable_tiling()
        pipe.set_progress_bar_config(disable=True)
        self._scheduler = pipe.scheduler
        self._boundary = pipe.config.boundary_ratio
        self._of_setup = [text for text in self._report.warnings if text not in self._source.check_loras(first.lora)]
        self._pipe = pipe
        self._loaded_for = first

    def render(self, clips: Sequence[Clip], upcoming: Sequence[Clip] = ()) -> Iterator[Rendered]:
        for clip in clips:
            result = Rendered(clip)
            started = time.perf_counter()
            try:
                self._change_to(clip)
                result.warnings = [*self._of_setup, *self._source.check_loras(clip.lora)]
                result.frames = self._sample(clip)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)
                result.error = error
            result.seconds = time.perf_counter() - started
            yield result

    def report(self) -> Report:
        return self._report

    def _change_to(self, clip: Clip) -> None:
        """The 5B model has one class of pipeline for clips with an image, and another for those without."""
        last = self._loaded_for
        if last is None or (last.image is None) != (clip.image is None):
            self.prepare(clip, clip)
        elif last.lora != clip.lora:
            set_loras(self._pipe, clip.lora)
        self._loaded_for = clip

    def _sample(self, clip: Clip) -> Any:
        """Returns the frames. Under torchrun, only rank 0 decodes them."""

        def on_step(_: object, step: int, __: object, tensors: dict[str, object]) -> dict[str, object]:
            self._on_progress("Sampling", (step + 1) / clip.steps, f"{step + 1} of {clip.steps} steps")
            if step + 1 == clip.steps:
                self._on_progress("Decoding", 0, "")
            return tensors

        self._set_schedule(clip)
        images = zip(("image", "last_image"), clip.images, strict=False)
        has_two_scales = clip.cfg_low != clip.cfg
        decodes = not self._place.is_shared_by_ranks or torch.distributed.get_rank() == 0
        self._on_progress("Sampling", 0, "")
        [frames] = self._pipe(
            **{name: read_first_frame(path, clip.size) for name, path in images},
            prompt=clip.prompt,
            negative_prompt=clip.negative_prompt,
            width=clip.size[0],
            height=clip.size[1],
            num_frames=clip.frames,
            num_inference_steps=clip.steps,
            guidance_scale=max(clip.cfg, BARELY_GUIDED) if clip.cfg_low > 1 else clip.cfg,
            guidance_scale_2=clip.cfg_low if has_two_scales else None,
            generator=torch.Generator().manual_seed(clip.seed),
            output_type="np" if decodes else "latent",
            callback_on_step_end=on_step,
        ).frames
        self._on_progress("Decoding", 1, "")
        return [as_bytes(frame) for frame in frames] if decodes else None

    def _set_schedule(self, clip: Clip) -> None:
        config = self._scheduler.config
        shift = {} if clip.shift is None else {"flow_shift" if "flow_shift" in config else "shift": clip.shift}
        scheduler = self._pipe.scheduler = type(self._scheduler).from_config(config, **shift)
        boundary = self._boundary
        if clip.switch_step is not None:
            scheduler.set_timesteps(clip.steps)
            bounds = [2 * config.num_train_timesteps, *scheduler.timesteps.tolist(), -config.num_train_timesteps]
            boundary = (bounds[clip.switch_step] + bounds[clip.switch_step + 1]) / 2 / config.num_train_timesteps
        self._pipe.register_to_config(boundary_ratio=boundary)
