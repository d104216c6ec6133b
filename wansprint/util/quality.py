"""How close a result is to its reference. A video is [frames, height, width, C]."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .errors import WanSprintError, shape_text

EQUAL = 100.0
"""The PSNR of equal videos, and the most that any pair gets."""
DIFFERENCE_GAIN = 8
# SSIM's usual window and constants.
WINDOW, SIGMA, C1, C2 = 11, 1.5, 0.01**2, 0.03**2
SAME_TO_THE_EYE, CLOSE, VISIBLE = 40.0, 30.0, 20.0
# By the worst frame's PSNR. The first that it reaches counts.
VERDICTS = (
    (EQUAL, "Identical."),
    (SAME_TO_THE_EYE, "The same to the eye."),
    (CLOSE, "Very close: it takes the wipe to see a difference."),
    (VISIBLE, "They differ visibly. Judge by eye whether it matters."),
    (0.0, "Very different."),
)


@dataclass(frozen=True)
class Scores:
    psnr: float
    """In dB, from the mean squared error of the whole video."""
    ssim: float
    worst_frame: int
    """The one with the lowest PSNR, counted from 0."""
    worst_frame_psnr: float
    worst_frame_ssim: float

    @property
    def is_close(self) -> bool:
        return self._worst_as_shown >= CLOSE

    @property
    def _worst_as_shown(self) -> float:
        return round(self.worst_frame_psnr, 1)

    @property
    def verdict(self) -> str:
        worst = self._worst_as_shown
        if worst < VISIBLE and self.psnr >= CLOSE:
            return "Close, but some frames clearly differ."
        return next(text for least, text in VERDICTS if worst >= least)

    def describe(self) -> list[str]:
        return [
            f"PSNR {self.psnr:.1f} dB, SSIM {self.ssim:.4f}.",
            f"Worst frame ({self.worst_frame}): {self.worst_frame_psnr:.1f} dB, SSIM {self.worst_frame_ssim:.4f}.",
        ]


def score(
    reference: Tensor,
    candidate: Tensor,
    device: torch.device | None = None,
    on_frame: Callable[[], None] = lambda: None,
) -> Scores:
    """One frame at a time goes to `device`. `on_frame` may cancel by raising."""
    _check_sizes(reference, candidate)
    errors, similarities = [], []
    for index, pair in enumerate(zip(reference, candidate, strict=True)):
        on_frame()
        frames = [frame.to(device) for frame in pair]
        for name, frame in zip(("reference", "candidate"), frames, strict=True):
            if not frame.isfinite().all():
                raise WanSprintError(f"Frame {index} of {name} holds NaN or infinity, so there is nothing to compare.")
        x, y = map(_as_shown, frames)
        errors.append(float((x - y).square().mean()))
        similarities.append(_ssim(x, y))
    worst = errors.index(max(errors))
    overall = _psnr(statistics.fmean(errors)), statistics.fmean(similarities)
    return Scores(*overall, worst, _psnr(errors[worst]), similarities[worst])


def side_by_side(reference: Tensor, candidate: Tensor) -> Tensor:
    """Gives one frame three times as wide: the reference, the candidate, and their difference times DIFFERENCE_GAIN."""
    x, y = _as_shown(reference.cpu()), _as_shown(candidate.cpu())
    return torch.cat([x, y, (DIFFERENCE_GAIN * (x - y).abs()).clamp_max(1)], 1)


def _check_sizes(reference: Tensor, candidate: Tensor) -> None:
    for name, video in (("reference", reference), ("candidate", candidate)):
        if video.ndim != 4 or video.shape[3] not in (1, 3, 4) or not video.numel():
            raise WanSprintError(
                f"{name} holds no frames of grey, RGB or RGBA: its shape is {shape_text(video.shape)}."
            )
    if reference.shape[:3] != candidate.shape[:3]:
        raise WanSprintError(
            f"reference is {_size_text(reference)}, and candidate is {_size_text(candidate)}. "
            "Give both the same size and length."
        )


def _size_text(video: Tensor) -> str:
    frames, height, width, _ = video.shape
    return f"{width}×{height} with {frames} frame{'s' * (frames > 1)}"


def _as_shown(frame: Tensor) -> Tensor:
    """RGB from 0 to 1, over black."""
    frame = frame.float().clamp(0, 1)
    return frame[..., :3] * frame[..., 3:] if frame.shape[-1] == 4 else frame.expand(-1, -1, 3)


def _psnr(squared_error: float) -> float:
    return min(EQUAL, abs(10 * math.log10(squared_error))) if squared_error else EQUAL


def _ssim(x: Tensor, y: Tensor) -> float:
    """The mean over the colours and over each place where the whole window fits."""
    mean_x, mean_y, squares, differences = _blurred(_blurred(torch.stack([x, y, x * x + y * y, (x - y) ** 2]), 1), 2)
    means, shift = mean_x**2 + mean_y**2, (mean_x - mean_y) ** 2
    return float(((1 - shift / (means + C1)) * (1 - (differences - shift) / (squares - means + C2))).mean())


def _blurred(maps: Tensor, axis: int) -> Tensor:
    """Not a convolution, which a GPU rounds to TF32: that is too coarse for a variance."""
    size = min(WINDOW, maps.shape[axis])
    weights = [math.exp(-(((tap - (size - 1) / 2) / SIGMA) ** 2) / 2) for tap in range(size)]
    taps = maps.unfold(axis, size, 1).unbind(-1)
    total = maps.new_zeros(taps[0].shape)
    for weight, tap in zip(weights, taps, strict=True):
        total.add_(tap, alpha=weight / sum(weights))
    return total


def relative_error(actual: Tensor, reference: Tensor) -> float:
    """NaN if either holds one, so test it with `error < limit`."""
    reference = reference.float()
    return float((actual.float() - reference).norm() / reference.norm())
