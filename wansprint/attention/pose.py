"""Animate 2's self-attention: each frame attends to the whole video, and to its own frame of the pose video.

Frame by frame, an 8-bit kernel would quantize the video's keys again for each. So they go through it once, the pose's
few keys are exact, and the two results are mixed by their shares of the softmax.
"""

import torch
from torch import Tensor

from ..kernels.sdpa import LseKernel, attention_and_lse


def attend_with_pose(
    attend: LseKernel, heads: int, frame: int, q: Tensor, k: Tensor, v: Tensor, k_pose: Tensor, v_pose: Tensor
) -> Tensor:
    """All are [tokens, C], with `frame` tokens a frame. The video's first frame is the reference, and has no pose."""
    lse = q.new_empty(heads, len(q), dtype=torch.float32)
    out = attend(q, k, v, heads, lse=lse).contiguous()

    def by_frame(tokens: Tensor) -> Tensor:
        return tokens.unflatten(0, (-1, frame)).unflatten(-1, (heads, -1)).transpose(1, 2)

    if len(k_pose):
        posed, pose_lse = attention_and_lse(*(by_frame(t.to(q.dtype)) for t in (q[frame:], k_pose, v_pose)))
        share = (pose_lse - lse[:, frame:].unflatten(1, (-1, frame)).transpose(0, 1)).sigmoid()
        by_frame(out[frame:]).lerp_(posed, share[..., None].to(out.dtype))
    return out
