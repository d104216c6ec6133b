"""What `wansprint generate` asks of a model, whether that is ComfyUI's single files or a diffusers pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..lora.file import LoraFile
from ..lora.layer import Shapes
from ..lora.request import Fusion, Lora, fusion_for
from ..lora.stack import is_lightx2v
from ..util.errors import WanSprintError
from ..wan.config import WanConfig
from .metadata import Origin
from .recipe import Settings
from .report import Report
from .reporter import OnProgress
from .specs import MOST_TOKENS

FRAMES_PER_LATENT = 4


@dataclass(frozen=True)
class Setup:
    """What all clips of a run share. Each field is a flag of the command, and None leaves the choice to the model."""

    model: str
    model_low: str | None = None
    umt5: str | None = None
    vae: str | None = None
    quality: str = "balanced"
    settings: Settings = field(default_factory=Settings)
    """The quality's settings, with those that flags override."""
    is_attention_named: bool = False
    text_encoder: str = "none"
    dtype: str | None = None
    offload: str = "auto"
    tile_vae: bool = False
    is_quiet: bool = False


@dataclass(frozen=True)
class Clip:
    """The settings of one video. Each field is a flag of the command."""

    name: str
    prompt: str
    steps: int
    cfg: float
    cfg_low: float
    fps: int
    negative_prompt: str = ""
    image: Path | None = None
    last_image: Path | None = None
    size: tuple[int, int] = (832, 480)
    frames: int = 81
    seed: int = 0
    shift: float | None = None
    sampler: str | None = None
    switch_step: int | None = None
    """The number of steps that the high-noise expert takes."""
    lora: tuple[Lora, ...] = ()

    @property
    def images(self) -> list[Path]:
        return [path for path in (self.image, self.last_image) if path]

    def grid(self, config: WanConfig) -> tuple[int, int, int]:
        """Returns the frames, rows and columns of its tokens."""
        width, height = (side // config.pixels_per_token for side in self.size)
        return self.frames // FRAMES_PER_LATENT + 1, height, width


@dataclass
class Rendered:
    clip: Clip
    frames: Any = None
    """An array of bytes [frames, height, width, 3]."""
    error: Exception | None = None
    seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)


class SamplerDefaults(NamedTuple):
    """The sampler's settings that a model gets if no flag says otherwise."""

    steps: int
    cfg: float
    shift: float | None = None
    sampler: str | None = None


class CardShare(NamedTuple):
    """Where a renderer runs."""

    device: torch.device
    share: float = 1.0
    """Its share of the card's memory."""
    is_shared_by_ranks: bool = False


class Renderer(ABC):
    """Makes videos on one device. `prepare` comes first."""

    group_size = 1
    """It is fastest when `render` gets so many clips at once."""
    offload = "none"

    @abstractmethod
    def prepare(self, first: Clip, largest: Clip) -> None:
        """Chooses every kernel and compiles."""

    @abstractmethod
    def render(self, clips: Sequence[Clip], upcoming: Sequence[Clip] = ()) -> Iterator[Rendered]:
        """Yields each clip when it is done or has failed. `upcoming` are those that may be asked for next."""

    @abstractmethod
    def report(self) -> Report: ...


class ExpertHeader(NamedTuple):
    origin: Origin
    shapes: Shapes


class ModelSource(ABC):
    """A model as its headers describe it. It checks clips without a card, and without reading a weight."""

    def __init__(self, setup: Setup, config: WanConfig, experts: Mapping[str | None, ExpertHeader]) -> None:
        """The keys of `experts` are `high` and `low`, or None for a model that has no experts."""
        self.setup = setup
        self.config = config
        self.experts = experts
        self.warnings: list[str] = []
        self._loras: dict[Lora, LoraFile] = {}
        self._lora_warnings: dict[tuple[Lora, ...], list[str]] = {}

    @abstractmethod
    def usual_sampling(self) -> SamplerDefaults: ...

    @abstractmethod
    def renderer(self, place: CardShare, on_progress: OnProgress) -> Renderer: ...

    def lightx2v_in(self, loras: Sequence[Lora]) -> str | None:
        """Names the LoRA or the model that is distilled to 4 steps, if there is one."""
        active = [lora for lora in loras if any(map(lora.strength_for, self.experts))]
        names = [self.lora_file(lora).name for lora in active]
        for origin, _ in self.experts.values():
            names += [origin.file, *(lora.name or "" for lora in origin.baked)]
        return next(filter(is_lightx2v, names), None)

    def lora_file(self, lora: Lora) -> LoraFile:
        key = replace(lora, strength=1.0)
        if key not in self._loras:
            self._loras[key] = lora.read()
        return self._loras[key]

    def fusion(self, loras: Sequence[Lora], expert: str | None) -> Fusion:
        origin, shapes = self.experts[expert]
        files = [(lora, self.lora_file(lora)) for lora in loras]
        fusion = fusion_for(files, shapes, expert, origin.baked, origin.file)
        fusion.check_no_control(shapes)
        return fusion

    def check_loras(self, loras: tuple[Lora, ...]) -> list[str]:
        """Refuses LoRAs that do not fit every expert, and returns the warnings. Each set is matched once."""
        if loras not in self._lora_warnings:
            texts = (text for expert in self.experts for _, text in self.fusion(loras, expert).warnings)
            self._lora_warnings[loras] = list(dict.fromkeys(texts))
        return self._lora_warnings[loras]

    def check(self, clip: Clip) -> None:
        """Refuses a clip that this model cannot make."""
        name = Path(self.setup.model).name
        config = self.config
        step = config.pixels_per_token
        frames, rows, columns = clip.grid(config)
        needs_image = config.channels > config.latents
        if clip.frames % FRAMES_PER_LATENT != 1:
            raise WanSprintError(f"--frames has to be 4n + 1, such as {4 * frames - 3}, not {clip.frames}.")
        if any(side % step for side in clip.size):
            nearest = "x".join(str(max(1, round(side / step)) * step) for side in clip.size)
            raise WanSprintError(f"This model needs a width and a height in steps of {step}, such as {nearest}.")
        if frames * rows * columns > MOST_TOKENS:
            raise WanSprintError(
                f"This video has {frames * rows * columns:,} tokens, and WanSprint's limit is {MOST_TOKENS:,}. "
                "Choose a smaller size or fewer frames."
            )
        if needs_image and not clip.image:
            raise WanSprintError(f"{name} makes video from an image. Give one with --image.")
        if clip.image and not self.takes_image:
            raise WanSprintError(f"{name} makes video from text alone. Leave --image out.")
        if clip.last_image and not (needs_image and frames > 1):
            raise WanSprintError("--last-image needs a 14B image-to-video model, and at least 5 frames.")
        if len(self.experts) == 1 and (clip.switch_step is not None or clip.cfg_low != clip.cfg):
            raise WanSprintError(f"--cfg-low and --switch-step need two experts, and {name} is one model.")
        if (clip.switch_step or 0) > clip.steps:
            raise WanSprintError(f"--switch-step is {clip.switch_step}, and there are only {clip.steps} steps.")

    @property
    def takes_image(self) -> bool:
        return self.config.channels > self.config.latents or self.config.is_5b
