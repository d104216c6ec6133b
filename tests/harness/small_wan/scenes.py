"""The scenes that the small Wan is trained on and measured against.

The camera pans over a textured ground, as the prompt says. Warm striped balls rise and cool dotted tiles sink. So the
first frame and the prompt decide the whole clip, but for the ground that comes into view.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PROMPTS = ("the camera pans left", "the camera pans right")
NEGATIVE = "the camera pans"
"""It says nothing of a scene. Only the text-to-video Wan is trained on it, in place of some captions."""
FIRST_TRAINING_SEED = 1000
"""The scenes below it are never trained on."""
Colours = tuple[tuple[float, float, float], tuple[float, float, float]]
# Light and dark, for the ground, the balls and the tiles.
GROUND = ((0.72, 0.74, 0.50), (0.24, 0.44, 0.30))
BALL = ((0.98, 0.72, 0.25), (0.85, 0.22, 0.15))
TILE = ((0.55, 0.75, 0.98), (0.22, 0.22, 0.72))
EVENING_LIGHT, FRAMES_TO_EVENING = (1.1, 0.66, 0.62), 12


class Style(NamedTuple):
    speed: int = 2
    """Pixels a frame, of all that moves."""
    pixels_per_thing: int = 24_000
    radii: tuple[int, int] = (24, 38)
    cells: tuple[int, int] = (37, 13)
    """The sizes of the ground's patches."""
    colours: tuple[Colours, Colours, Colours] = (GROUND, BALL, TILE)


STYLES = {
    "usual": Style(),
    # About one token each, as a face in a wide shot.
    "small": Style(pixels_per_thing=48_000, radii=(6, 12)),
    # The second Wan's.
    "crowded": Style(3, 7000, (8, 30), (71, 9), (TILE, GROUND, BALL)),
}


class Clip(NamedTuple):
    width: int
    height: int
    length: int

    @property
    def tokens(self) -> int:
        return (self.width // 16) * (self.height // 16) * (self.length // 4 + 1)


CPU_CLIP, GPU_CLIP = Clip(256, 192, 17), Clip(704, 400, 33)


@dataclass(frozen=True)
class Scene:
    seed: int
    clip: Clip
    style: str = "usual"

    @property
    def prompt(self) -> str:
        return PROMPTS[self.seed % len(PROMPTS)]

    @property
    def caption(self) -> str:
        """The text-to-video Wan's prompt. It has no first frame to tell it the style."""
        return f"{self.style} {self.prompt}"

    def frames(self, device: torch.device | str = "cpu") -> Tensor:
        """[frames, height, width, 3], from 0 to 1. A seed gives the same scene on every device."""
        width, height, length = self.clip
        generator = torch.Generator().manual_seed(self.seed)
        style = STYLES[self.style]
        travel = style.speed * (length - 1)
        ground = _ground(generator, style, height, width + travel, device)
        ground = ground.unfold(1, width, style.speed).permute(1, 0, 3, 2)
        video = ground.flip(0) if self.prompt.endswith("left") else ground
        for rising in (False, True):
            layer = F.pad(_things(generator, style, height, width, rising, device), (0, 0, 0, 0, travel, travel))
            windows = layer.unfold(0, height, style.speed).permute(0, 3, 1, 2)
            moving = windows[length - 1 :] if rising else windows[:length].flip(0)
            video = moving[..., :3] + video * (1 - moving[..., 3:])
        return video.clamp(0, 1)


def at_evening(frames: Tensor) -> Tensor:
    """What the LoRA does: the light turns red in the first frames."""
    progress = (torch.arange(len(frames), device=frames.device) / FRAMES_TO_EVENING).clamp_max(1).view(-1, 1, 1, 1)
    return (frames * (1 + progress * (frames.new_tensor(EVENING_LIGHT) - 1))).clamp(0, 1)


def _ground(generator: torch.Generator, style: Style, height: int, width: int, device: torch.device | str) -> Tensor:
    def noise(cell: int, channels: int) -> Tensor:
        values = torch.randn(1, channels, height // cell + 2, width // cell + 2, generator=generator).to(device)
        return F.interpolate(values, scale_factor=cell, mode="bicubic")[0, :, :height, :width].permute(1, 2, 0)

    light, dark = _colours(generator, style.colours[0], device)
    patches = torch.sigmoid(1.6 * noise(style.cells[0], 1) + 1.1 * noise(style.cells[1], 1))
    return torch.lerp(dark, light, patches) + 0.04 * noise(59, 3)


def _things(
    generator: torch.Generator, style: Style, height: int, width: int, balls: bool, device: torch.device | str
) -> Tensor:
    """[height, width, 4]: the colour times the opacity, and the opacity. Each thing lies whole in the frame."""
    layer = torch.zeros(height, width, 4, device=device)
    for _ in range(max(1, round(height * width / style.pixels_per_thing / 2))):
        size, across, down, angle, phase = torch.rand(5, generator=generator).tolist()
        radius = int(style.radii[0] + (style.radii[1] - style.radii[0]) * size)
        steps = torch.arange(-radius, radius, device=device) + 0.5
        y, x = steps[:, None, None], steps[None, :, None]
        sine, cosine = math.sin(math.pi * angle), math.cos(math.pi * angle)
        wave = torch.sin(0.2 * (x * cosine + y * sine) + 2 * math.pi * phase)
        pattern = wave if balls else wave * torch.sin(0.2 * (y * cosine - x * sine))
        power = 2 if balls else 4
        opacity = ((radius - (x**power + y**power) ** (1 / power)) / 3).clamp(0, 1)
        light, dark = _colours(generator, style.colours[1 if balls else 2], device)
        colour = F.pad(torch.lerp(dark, light, 0.5 + 0.5 * pattern), (0, 1), value=1.0)
        top, left = int(down * (height - 2 * radius)), int(across * (width - 2 * radius))
        layer[top : top + 2 * radius, left : left + 2 * radius].lerp_(colour, opacity)
    return layer


def _colours(generator: torch.Generator, usual: Colours, device: torch.device | str) -> Tensor:
    return (torch.tensor(usual) + 0.05 * torch.randn(2, 3, generator=generator)).to(device)
