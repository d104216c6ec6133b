"""Measures how close a result is to its reference. Videos are [frames, height, width, channels]."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from .errors import WanSprintError, shape_text

DIFFERENCE_GAIN = 8
# SSIM uses its usual Gaussian window and constants.
WINDOW = 11
SIGMA = 1.5
C1 = 0.01**2
C2 = 0.03**2
MAX_PSNR = 100.0  # Equal videos get this in place of infinity.
CLOSE = 30.0
VISIBLE = 20.0
# A difference is like that of two seeds unless theirs is this many times as large.
AS_ANOTHER_SEED = 1.25
# A video gets the first verdict whose PSNR its worst frame reaches.
VERDICTS = (
    (MAX_PSNR, "Identical."),
    (40.0, "The same to the eye."),
    (CLOSE, "Very close: it takes the wipe to see a difference."),
    (VISIBLE, "They differ visibly. Judge by eye whether it matters."),
    (0.0, "Very different."),
)


@dataclass(frozen=True)
class Scores:
    psnr: float  # This is in dB, from the mean squared error of the whole video.
    ssim: float
    worst_frame: int  # This is the index of the frame with the lowest PSNR.
    worst_frame_psnr: float
    worst_frame_ssim: float

    @property
    def is_close(self) -> bool:
        return round(self.worst_frame_psnr, 1) >= CLOSE  # The judgement must agree with the figure that is shown.

    @property
    def verdict(self) -> str:
        worst = round(self.worst_frame_psnr, 1)
        if worst < VISIBLE and self.psnr >= CLOSE:
            return "Close, but some frames clearly differ."
        return next(text for least, text in VERDICTS if worst >= least)

    def describe(self, other_seed_psnr: float | None = None) -> list[str]:
        """Gives the figures, and what they mean beside the PSNR of a video from another seed."""
        meaning = [] if other_seed_psnr is None else [self._beside(other_seed_psnr)]
        if not self.is_close:
            meaning.append("On a large model any rounding moves details, so a difference need not be a loss.")
        return [
            f"PSNR {self.psnr:.1f} dB, SSIM {self.ssim:.4f}.",
            f"Worst frame ({self.worst_frame}): {self.worst_frame_psnr:.1f} dB, SSIM {self.worst_frame_ssim:.4f}.",
            *meaning,
        ]

    def _beside(self, other_seed_psnr: float) -> str:
        if other_seed_psnr == MAX_PSNR:
            return "Another seed gives the same video as the reference."
        if self.psnr == MAX_PSNR:
            return f"Another seed scores {other_seed_psnr:.1f} dB."
        times = 10 ** ((self.psnr - other_seed_psnr) / 20)
        if times < AS_ANOTHER_SEED:
            return f"They differ about as much as two seeds do, or more: another seed scores {other_seed_psnr:.1f} dB."
        return f"Another seed changes the video {times:.1f} times as much, and scores {other_seed_psnr:.1f} dB."


def score(
    reference: Tensor,
    candidate: Tensor,
    device: torch.device | None = None,
    on_frame: Callable[[], None] = lambda: None,
    name: str = "candidate",
) -> Scores:
    """Computes PSNR and SSIM, with one frame at a time on `device`. `on_frame` may cancel by raising.

    An error calls the second video by `name`.
    """
    _check_sizes(reference, candidate, name)
    errors = []
    similarities = []
    for index, pair in enumerate(zip(reference, candidate, strict=True)):
        on_frame()
        frames = [frame.to(device) for frame in pair]
        for video, frame in zip(("reference", name), frames, strict=True):
            if not frame.isfinite().all():
                raise WanSprintError(f"Frame {index} of {video} holds NaN or infinity, so there is nothing to compare.")
        x, y = map(_as_shown, frames)
        errors.append(float((x - y).square().mean()))
        similarities.append(_ssim(x, y))
    worst = errors.index(max(errors))
    return Scores(_psnr(fmean(errors)), fmean(similarities), worst, _psnr(errors[worst]), similarities[worst])


def side_by_side(reference: Tensor, candidate: Tensor) -> Tensor:
    """Joins two frames and their difference times DIFFERENCE_GAIN into one frame [height, 3 * width, 3]."""
    x = _as_shown(reference.cpu())
    y = _as_shown(candidate.cpu())
    return torch.cat([x, y, (DIFFERENCE_GAIN * (x - y).abs()).clamp_max(1)], 1)


def _check_sizes(reference: Tensor, candidate: Tensor, candidates_name: str) -> None:
    for name, video in (("reference", reference), (candidates_name, candidate)):
        if video.ndim != 4 or video.shape[3] not in (1, 3, 4) or not video.numel():
            raise WanSprintError(
                f"{name} holds no frames of grey, RGB or RGBA: its shape is {shape_text(video.shape)}."
            )
    if reference.shape[:3] != candidate.shape[:3]:
        raise WanSprintError(
            f"reference is {_size_text(reference)}, and {candidates_name} is {_size_text(candidate)}. "
            "Give both the same size and length."
        )


def _size_text(video: Tensor) -> str:
    frames, height, width, _ = video.shape
    return f"{width}×{height} with {frames} {'frames' if frames > 1 else 'frame'}"


def _as_shown(frame: Tensor) -> Tensor:
    """Converts a grey, RGB or RGBA frame to RGB from 0 to 1, over a black background."""
    frame = frame.float().clamp(0, 1)
    return frame[..., :3] * frame[..., 3:] if frame.shape[-1] == 4 else frame.expand(-1, -1, 3)


def _psnr(squared_error: float) -> float:
    return min(MAX_PSNR, abs(10 * math.log10(squared_error))) if squared_error else MAX_PSNR


def _ssim(x: Tensor, y: Tensor) -> float:
    """Returns the SSIM of two frames, averaged over the colours and over each position where the whole window fits."""
    moments = torch.stack([x, y, x * x + y * y, (x - y) ** 2])
    mean_x, mean_y, squares, differences = _blurred(_blurred(moments, 1), 2)
    means = mean_x**2 + mean_y**2
    shift = (mean_x - mean_y) ** 2
    return float(((1 - shift / (means + C1)) * (1 - (differences - shift) / (squares - means + C2))).mean())


def _blurred(maps: Tensor, axis: int) -> Tensor:
    """Blurs one axis with the window. A GPU would round a convolution to TF32, which is too coarse for a variance."""
    size = min(WINDOW, maps.shape[axis])
    weights = [math.exp(-(((tap - (size - 1) / 2) / SIGMA) ** 2) / 2) for tap in range(size)]
    taps = maps.unfold(axis, size, 1).unbind(-1)
    total = maps.new_zeros(taps[0].shape)
    for weight, tap in zip(weights, taps, strict=True):
        total.add_(tap, alpha=weight / sum(weights))
    return total


def relative_error(actual: Tensor, reference: Tensor) -> float:
    """Returns the relative L2 error. It is NaN if either tensor holds a NaN, so test it with `error < limit`."""
    reference = reference.float()
    return float((actual.float() - reference).norm() / reference.norm())
