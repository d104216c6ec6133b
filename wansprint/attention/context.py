"""Describes a self-attention call beyond its Q, K and V: the token layout, block, timestep and failed heads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..util.devices import Awaited

CLEAN_SHARE = 0.25  # A frame whose timestep is below this share of the largest one is a conditioning frame.
MASK_CHANNELS = 4
VACE_MASK_CHANNELS = 64
SMALLEST_VARIANCE = 1e-30


class TokenLayout(NamedTuple):
    """Locates the video in the token sequence. All other tokens, such as a reference image's, are conditioning."""

    grid: tuple[int, int, int] | None = None  # Without (frames, rows, columns), all tokens form one row of the video.
    first: int = 0  # This many tokens come before the video's.
    conditioning_frames: tuple[int, ...] = ()  # These frames are inputs, such as a start image, and are not generated.

    def generated(self, tokens: int) -> int:
        """Returns how many of `tokens` are generated and not conditioning, or 0 if the video is not among them."""
        frames, rows, columns = self.grid or (1, 1, tokens)
        if self.first + frames * rows * columns > tokens:
            return 0
        return (frames - len(self.conditioning_frames)) * rows * columns

    def all_conditioning(self) -> "TokenLayout":
        return self._replace(conditioning_frames=tuple(range(self.grid[0] if self.grid else 1)))


NO_LAYOUT = TokenLayout()


def conditioning_frames(x: Tensor, timestep: Tensor, latents: int, control: Tensor | None = None) -> tuple[int, ...]:
    """Returns the indices of the frames that are wholly an input to the model, in any sample of the batch.

    x [B, channels, frames, H, W] starts with `latents` channels of noise. VACE's `control` ends in the same axes.
    """
    channels, frames = x.shape[1:3]
    found = [torch.zeros(1, frames, dtype=torch.bool, device=x.device)]
    if timestep.ndim > 1 and timestep[0].numel() % frames == 0:  # Each frame or token has its own timestep.
        by_frame = timestep.reshape(len(timestep), frames, -1).amax(2)
        found.append((by_frame < CLEAN_SHARE * by_frame.max()).to(x.device))
    # The mask's channels come before those of the conditioning image, if there is one.
    if channels > latents and channels % latents == MASK_CHANNELS:
        start = max(latents, channels - latents - MASK_CHANNELS)
        found.append(x[:, start : start + MASK_CHANNELS].amin((3, 4)).view(-1, frames) > 0.5)
    if control is not None and control.shape[-3] == frames:
        mask = control[..., -VACE_MASK_CHANNELS:, :, :, :]
        found.append((mask.amax((-4, -2, -1)).view(-1, frames) < 0.5).to(x.device))
    return tuple(torch.cat(found).any(0).nonzero()[:, 0].tolist())


class OutputLayer(NamedTuple):
    """Describes how the heads' outputs reach the residual stream through the output projection."""

    matrix: Tensor
    """This is the projection's weight times the block's gate, in fp32 [heads, head size, sampled stream channels]."""
    negligible: Tensor  # A head that adds less variance than this hardly matters, and is measured against this floor.

    @property
    def channel_norms(self) -> Tensor:
        """Returns how strongly each output channel reaches the residual stream, as [heads, head size]."""
        return torch.linalg.vector_norm(self.matrix, dim=2)


@dataclass
class FailedHeads:
    """Records which heads of one block have failed the guard in this sampling.

    A failure counts from the next step on, so the order of a step's calls, which depends on free memory, has no effect.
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
            # Where most heads fail, the others probably passed by luck, and trying them would save little.
            self.earlier = frozenset(self._seen if 2 * len(self._failed) > len(self._seen) else self._failed)


@dataclass(frozen=True)
class AttentionContext:
    """Describes one call. Nothing in it depends on an earlier sampling, so a seed always gives the same video."""

    layout: TokenLayout = NO_LAYOUT
    timestep: float = 0.0  # It falls from 1000 (pure noise) to 0. If frames have their own, this is the largest.
    block: int = 0  # VACE's blocks are numbered after the model's own.
    first_head: int = 0  # This is the model-wide index of Q's first head, when heads are split into groups or ranks.
    lse: Tensor | None = None  # If set, this [heads or more, L] buffer receives each query's log-sum-exp.
    output_layer: Callable[[], OutputLayer] | None = None  # It covers all heads. Without it, all channels count alike.
    failed: FailedHeads = field(default_factory=FailedHeads)
    while_waiting: Callable[[Awaited], object] = lambda _: None
    """The guard calls this before it waits for its check, so that the CPU can launch other work during attention."""

    def output_of(self, result: Tensor, heads: int) -> OutputLayer:
        """Returns the output layer of this call's heads. `result` is any tensor shaped like their output."""
        if self.output_layer is None:
            identity = torch.eye(result.shape[1] // heads, dtype=torch.float32, device=result.device)
            return OutputLayer(identity.expand(heads, -1, -1), identity.new_full((), SMALLEST_VARIANCE))
        matrix, negligible = self.output_layer()
        return OutputLayer(matrix[self.first_head : self.first_head + heads], negligible.clamp_min(SMALLEST_VARIANCE))

    def known_to_fail(self, heads: int) -> list[int]:
        """Returns those of this call's heads that failed earlier, and so go straight to exact attention."""
        return [head for head in range(heads) if self.first_head + head in self.failed.earlier]

    def from_head(self, head: int) -> "AttentionContext":
        """Returns the context for a call that leaves out this call's heads before `head`."""
        return replace(self, first_head=self.first_head + head, lse=None if self.lse is None else self.lse[head:])

    def lse_argument(self, heads: int) -> dict[str, Tensor]:
        return {} if self.lse is None else {"lse": self.lse[:heads]}
