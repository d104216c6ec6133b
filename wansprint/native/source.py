"""Reads and checks the single files: one or two experts, the text encoder and the VAE."""

from pathlib import Path

from ..attention.context import MASK_CHANNELS
from ..engine.metadata import Origin
from ..engine.renderer import CardShare, Clip, ExpertHeader, ModelSource, Renderer, SamplerDefaults, Setup
from ..engine.reporter import OnProgress
from ..lora.match import EXPERTS
from ..util.errors import WanSprintError
from ..weights.model_file import StoredModel, read_models
from .latents import Vae
from .renderer import FileRenderer
from .umt5 import Umt5

# These are the settings of ComfyUI's official workflows.
TWO_EXPERTS = SamplerDefaults(20, 3.5, 5.0, "euler")
WAN_5B = SamplerDefaults(20, 5.0, 8.0, "uni_pc")
WAN_21 = SamplerDefaults(30, 6.0, 8.0, "uni_pc")


class SingleFiles(ModelSource):
    def __init__(self, setup: Setup) -> None:
        if not (setup.umt5 and setup.vae):
            raise WanSprintError(f"{Path(setup.model).name} is a single file, so it needs --umt5 and --vae too.")
        if setup.offload != "auto":
            raise WanSprintError("Single files keep on the card what fits, and stream the rest. Leave --offload out.")
        paths = (
            dict(zip(EXPERTS, (setup.model, setup.model_low), strict=True)) if setup.model_low else {None: setup.model}
        )
        self.models = {expert: _read_expert(str(path)) for expert, path in paths.items()}
        experts = {
            expert: ExpertHeader(Origin.of(model.name, model.metadata), {k: s.shape for k, s in model.specs.items()})
            for expert, model in self.models.items()
        }
        first, *others = self.models.values()
        super().__init__(setup, first.config, experts)
        if any(model.config != first.config for model in others):
            raise WanSprintError(f"{first.name} and {others[0].name} are not the two experts of one model.")
        self._check_experts()
        self.umt5 = Umt5(Path(setup.umt5))
        self.vae = Vae(Path(setup.vae), first.config)

    def usual_sampling(self) -> SamplerDefaults:
        if self.config.is_5b:
            return WAN_5B
        return TWO_EXPERTS if len(self.experts) > 1 else WAN_21

    def check(self, clip: Clip) -> None:
        super().check(clip)
        for text in (clip.prompt, clip.negative_prompt):
            self.umt5.tokenize(text)

    def renderer(self, place: CardShare, on_progress: OnProgress) -> Renderer:
        if place.is_shared_by_ranks:
            raise WanSprintError("Under torchrun, generate needs a diffusers folder. For single files, use --workers.")
        return FileRenderer(self, self.models, self.umt5, self.vae, place, on_progress)

    def _check_experts(self) -> None:
        for expert, (origin, _) in self.experts.items():
            if origin.expert in (None, expert):
                continue
            text = f"{origin.file} is named for the {origin.expert}-noise expert"
            advice = "Give the high-noise file first, and the low-noise one with --model-low."
            if expert and self.setup.model != self.setup.model_low:
                raise WanSprintError(f"{text}, and is given as the {expert}-noise one. {advice}")
            self.warnings = [f"{text}, and takes every step. {advice}"]


def _read_expert(path: str) -> StoredModel:
    """Refuses the Wans that need inputs which the command lacks."""
    model, *_ = read_models(path)
    config = model.config
    other_parts = sorted(model.specs.keys() - config.shapes.keys())
    cause = None
    if config.image_layers:
        cause = "needs CLIP vision"
    elif config.vace_blocks or config.channels not in (config.latents, 2 * config.latents + MASK_CHANNELS):
        cause = "needs a control video"
    elif other_parts or model.settings.get("model_type", "t2v") not in ("t2v", "i2v"):
        cause = f"is a variant of Wan with {next(iter(other_parts), 'inputs of its own')}"
    if cause:
        raise WanSprintError(f"{model.name} {cause}, which generate cannot give a single file. Use it in ComfyUI.")
    if config.missing_blocks:
        raise WanSprintError(f"{model.name} has {config.missing_blocks} that a Wan of its width has. Get a good copy.")
    return model
