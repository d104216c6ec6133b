"""Goes between pixels and the latents that Wan samples: it encodes a clip's images, and decodes its video."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.context import MASK_CHANNELS
from ..engine.renderer import FRAMES_PER_LATENT, Clip
from ..engine.reporter import Reporter, Topic
from ..kernels.convolution_choice import choose_convolutions
from ..util.errors import WanSprintError
from ..util.libraries import required
from ..util.tensor_file import read_tensors
from ..util.video import HOLDS_NAN, read_image
from ..vae import network
from ..vae.layers import Layer, Pointwise
from ..vae.run import VaeRun
from ..wan.config import WanConfig
from ..wan.latent_statistics import MEANS, STANDARD_DEVIATIONS
from .memory import CardMemory

CPU = torch.device("cpu")


class Conditioning(NamedTuple):
    """What a clip's images give the model."""

    channels: Tensor | None = None
    """For the 14B model, these are a mask and the latents of the given frames, [1, 20, F, H, W]."""
    first_frame: Tensor | None = None
    """For the 5B model, this takes the place of the first latent frame."""


class Vae:
    def __init__(self, path: Path, config: WanConfig) -> None:
        self._config = config
        self._tensors = read_tensors(path, path.name)[0]
        wanted = "wan2.2_vae.safetensors" if config.is_5b else "wan_2.1_vae.safetensors"
        try:
            self._convs = [
                conv
                for make in (network.encoder, network.decoder)
                for layer in make(self._tensors)
                for conv in layer.convs
            ]
        except KeyError as missing:
            raise WanSprintError(
                f"{path.name} has no {missing}, so it is not Wan's VAE. Give --vae {wanted}."
            ) from None
        if len(self._tensors["conv2.weight"]) != config.latents or config.latents not in MEANS:
            raise WanSprintError(f"{path.name} is the VAE of another Wan. This model needs {wanted}.")
        self._mean = torch.tensor(MEANS[config.latents])
        self._deviation = torch.tensor(STANDARD_DEVIATIONS[config.latents])

    def choose_kernels(self, device: torch.device, reporter: Reporter) -> None:
        with reporter.trying(Topic.VAE, "VAE") as check:
            choose_convolutions(((conv.channels, conv.outputs) for conv in self._convs), device, _dtype(device), check)

    def conditioning(self, clip: Clip, memory: CardMemory, reporter: Reporter) -> Conditioning:
        if clip.image is None:
            return Conditioning()
        width, height = clip.size
        frames = 1 if self._config.is_5b else clip.frames
        dtype = _dtype(memory.device)
        memory.unload_for(memory.device, 3 * frames * height * width * dtype.itemsize)
        video = torch.zeros(frames, height, width, 3, dtype=dtype, device=memory.device)
        video[0] = _fitted(clip.image, clip.size, memory.device)
        if clip.last_image:
            video[-1] = _fitted(clip.last_image, clip.size, memory.device)
        encoded = self._run(network.encoder(self._tensors), video, torch.float32, memory, reporter, "Encoding")
        latents = ((encoded[..., : self._config.latents] - self._mean) / self._deviation).movedim(-1, 0)[None]
        if self._config.is_5b:
            return Conditioning(first_frame=latents)
        # Each of the mask's channels stands for one of a latent frame's four frames. The first frame has all four.
        mask = torch.zeros(1, MASK_CHANNELS, frames // FRAMES_PER_LATENT + 1, *latents.shape[3:])
        mask[:, :, 0] = 1
        if clip.last_image:
            mask[:, -1, -1] = 1
        return Conditioning(channels=torch.cat([mask, latents], 1))

    def decode(self, latents: Tensor, memory: CardMemory, reporter: Reporter) -> Any:
        """Turns latents [1, channels, F, H, W] into an array of bytes [frames, height, width, 3]."""
        checksum = torch.zeros((), device=memory.device)

        def as_bytes(frame: Tensor) -> Tensor:
            pixels = frame.float().add(1).mul_(255 / 2)
            checksum.add_(pixels.sum())
            return pixels.clamp_(0, 255).round_().byte()

        video = (latents[0].movedim(0, -1).cpu() * self._deviation + self._mean).to(_dtype(memory.device))
        layers = [*network.decoder(self._tensors), Pointwise(as_bytes)]
        frames = self._run(layers, video, torch.uint8, memory, reporter, "Decoding")
        if not math.isfinite(checksum):
            raise WanSprintError(HOLDS_NAN)
        return frames.numpy()

    def _run(
        self, layers: list[Layer], video: Tensor, dtype: torch.dtype, memory: CardMemory, reporter: Reporter, stage: str
    ) -> Tensor:
        run = VaeRun(layers, memory.device, _dtype(memory.device), memory)
        return run(video[None], CPU, dtype, reporter, stage).videos[0]


def _dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype that ComfyUI runs Wan's VAE in."""
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def _fitted(path: Path, size: tuple[int, int], device: torch.device) -> Tensor:
    """Crops an image's centre and scales it as ComfyUI's Wan nodes do. It returns [height, width, 3] from -1 to 1."""
    pixels = torch.from_numpy(required("numpy").array(read_image(path))).to(device)
    width, height = size
    rows, columns, _ = pixels.shape
    top = min(max(0, round((rows - columns * height / width) / 2)), (rows - 1) // 2)
    left = min(max(0, round((columns - rows * width / height) / 2)), (columns - 1) // 2)
    cropped = pixels[top : rows - top, left : columns - left].movedim(-1, 0)[None] / 255
    return F.interpolate(cropped, (height, width), mode="bilinear")[0].movedim(0, -1) * 2 - 1
