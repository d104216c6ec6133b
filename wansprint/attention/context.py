"""What self-attention is told about its call."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

CLEAN_SHARE = 0.25
"""A frame whose timestep is under this share of the largest is given."""
MASK_CHANNELS, VACE_MASK_CHANNELS = 4, 64
SMALLEST_VARIANCE = 1e-30


class TokenLayout(NamedTuple):
    """Where the video's tokens are. All others, such as a reference image's or a pose video's, condition it."""

    grid: tuple[int, int, int] | None = None
    """Frames, rows and columns. Without it, all tokens count as one row of the video."""
    first: int = 0
    """The tokens before the video's."""
    given_frames: tuple[int, ...] = ()
    """The frames of the grid that condition the others, such as a start image's."""

    def generated(self, tokens: int) -> int:
        """How many of so many tokens condition nothing. If the video is not among them, none."""
        frames, rows, columns = self.grid or (1, 1, tokens)
        fits = self.first + frames * rows * columns <= tokens
        return (frames - len(self.given_frames)) * rows * columns * fits

    def all_given(self) -> "TokenLayout":
        return self._replace(given_frames=tuple(range(self.grid[0] if self.grid else 1)))


NO_LAYOUT = TokenLayout()


def given_frames(x: Tensor, timestep: Tensor, latents: int, control: Tensor | None = None) -> tuple[int, ...]:
    """Those that a model is handed whole, in any sample of the batch.

    x [B, channels, frames, H, W] starts with `latents` channels of noise. VACE's `control` ends in the same axes.
    """
    channels, frames = x.shape[1:3]
    given = [torch.zeros(1, frames, dtype=torch.bool, device=x.device)]
    if timestep.ndim > 1 and timestep[0].numel() % frames == 0:  # for each frame, or each token
        by_frame = timestep.reshape(len(timestep), frames, -1).amax(2)
        given.append((by_frame < CLEAN_SHARE * by_frame.max()).to(x.device))
    # The mask comes before the image, where there is one.
    if channels > latents and channels % latents == MASK_CHANNELS:
        start = max(latents, channels - latents - MASK_CHANNELS)
        given.append(x[:, start : start + MASK_CHANNELS].amin((3, 4)).view(-1, frames) > 0.5)
    if control is not None and control.shape[-3] == frames:
        mask = control[..., -VACE_MASK_CHANNELS:, :, :, :]
        given.append((mask.amax((-4, -2, -1)).view(-1, frames) < 0.5).to(x.device))
    return tuple(torch.cat(given).any(0).nonzero()[:, 0].tolist())


class OutputLayer(NamedTuple):
    """How the heads' results reach the residual stream."""

    matrix: Tensor
    """fp32 [heads, head size, some of the stream's channels]: the output layer's weight times the block's gate."""
    negligible: Tensor
    """A head that adds less than this variance to those channels hardly matters, and is measured against this."""

    @property
    def lengths(self) -> Tensor:
        """[heads, head size]: how much each channel of a result counts."""
        return torch.linalg.vector_norm(self.matrix, dim=2)


@dataclass
class FailedHeads:
    """The heads of one block that have failed the guard in this sampling.

    They count from the next step on, so that the order of a step's calls, which depends on free memory, has no say.
    """

    earlier: frozenset[int] = frozenset()
    _timestep: float | None = None
    _seen: set[int] = field(default_factory=set)
    _failed: set[int] = field(default_factory=set)

    def note(self, head: int, has_failed: bool) -> None:
        self._seen.add(head)
        if has_failed:
            self._failed.add(head)

    def begin_call(self, timestep: float) -> None:
        if timestep != self._timestep:
            self._timestep = timestep
            # Where most heads fail, the others have probably passed by luck, and would save little.
            self.earlier = frozenset(self._seen if 2 * len(self._failed) > len(self._seen) else self._failed)


@dataclass(frozen=True)
class AttentionContext:
    """Which call this is. It depends on nothing that ran before this sampling, so a seed gives the same video."""

    layout: TokenLayout = NO_LAYOUT
    timestep: float = 0.0
    """The sampler's step, from 1000 for pure noise down to 0. The largest, where frames have their own."""
    block: int = 0
    """VACE's blocks count on after the model's own."""
    first_head: int = 0
    """The place of Q's first head among the model's, where heads are split into groups or over ranks."""
    lse: Tensor | None = None
    """[heads or more, L]. It is to get the log-sum-exp of each query's logits, with which more keys can be added."""
    output_layer: Callable[[], OutputLayer] | None = None
    """For all of the model's heads. Where the block is not known, every channel of a result counts alike."""
    failed: FailedHeads = field(default_factory=FailedHeads)
    before_waiting: Callable[[], object] = lambda: None
    """The guard calls it when attention is queued on the card, so that the CPU can launch other work meanwhile."""

    def output_of(self, result: Tensor, heads: int) -> OutputLayer:
        """Gives the output layer for this call's heads. `result` is shaped like theirs."""
        if self.output_layer is None:
            identity = torch.eye(result.shape[1] // heads, dtype=torch.float32, device=result.device)
            return OutputLayer(identity.expand(heads, -1, -1), identity.new_full((), SMALLEST_VARIANCE))
        matrix, negligible = self.output_layer()
        return OutputLayer(matrix[self.first_head : self.first_head + heads], negligible.clamp_min(SMALLEST_VARIANCE))

    def known_to_fail(self, heads: int) -> list[int]:
        """Gives those of this call's heads that get exact attention at once."""
        return [head for head in range(heads) if self.first_head + head in self.failed.earlier]

    def skipping(self, heads: int) -> "AttentionContext":
        return replace(self, first_head=self.first_head + heads, lse=None if self.lse is None else self.lse[heads:])

    def lse_argument(self, heads: int) -> dict[str, Tensor]:
        return {} if self.lse is None else {"lse": self.lse[:heads]}
