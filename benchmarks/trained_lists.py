"""Attention at full size as the small trained Wan has it, for timings that random weights cannot give."""

import types
from collections.abc import Iterable
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from harness.small_wan.files import WEIGHTS
from harness.small_wan.scenes import Clip, Scene
from harness.small_wan.text import embedding
from harness.small_wan.training import transformer
from harness.small_wan.training.__main__ import DEVICE, daylight, encoded
from harness.small_wan.training.vae import Vae
from wansprint.attention.backends import AttentionSpec
from wansprint.attention.choice import AttentionPlan, choose_attention, guarded
from wansprint.attention.context import AttentionContext, TokenLayout
from wansprint.attention.guard import Guard, GuardStats
from wansprint.attention.measure import sample_rows
from wansprint.attention.sparse import choose_block_indices
from wansprint.kernels.block_indices import BlockIndices

HEADS, DENSITY = 40, 0.25
SPEC = AttentionSpec(torch.device("cuda", 0), torch.bfloat16, 128)
NOISE = 5 / 6
"""Of the third of four steps."""


def context_of(clip: Clip) -> AttentionContext:
    return AttentionContext(TokenLayout((clip.length // 4 + 1, clip.height // 16, clip.width // 16), 0, (0,)))


@torch.no_grad()
def trained_heads(clip: Clip) -> Tensor:
    """Q, K and V in bf16, stacked: the twelve heads of its six blocks, over and over."""
    vae, weights = (load_file(WEIGHTS / f"{name}.safetensors", str(DEVICE)) for name in ("vae", "transformer"))
    scene, found = Scene(0, clip), []
    latents, image = encoded(Vae.from_hosts({name: t.float() for name, t in vae.items()}), [scene], daylight)
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def attend(*qkv: Tensor) -> Tensor:
        found.append(torch.cat(qkv).bfloat16())
        return F.scaled_dot_product_attention(*found[-1].split(1)).float()

    functions = types.SimpleNamespace(**vars(F) | {"scaled_dot_product_attention": attend})
    prompt = embedding(scene.prompt)[None, : transformer.PROMPT_TOKENS].to(DEVICE)
    inputs = latents.float().lerp(noise, NOISE), image.float(), torch.tensor([NOISE], device=DEVICE), prompt
    with patch.object(transformer, "F", functions):
        transformer.velocity({name: t.float() for name, t in weights.items()}, *inputs)
    every = torch.cat(found, 1)
    return every[:, torch.arange(HEADS) % every.shape[1]].transpose(1, 2).flatten(2).contiguous()


def density(lists: BlockIndices) -> float:
    """The share of the tiles that are attended to. The stand-ins come on top."""
    return float(lists.counts.float().mean()) / lists.tiles.shape[-1]


def lists_at_density(
    qkv: Tensor, clip: Clip, guard: Guard, rows: int, wanted: float = DENSITY
) -> tuple[float, BlockIndices]:
    """Gives the largest budget that leaves at least the `wanted` density, and its lists."""
    (q, k, v), context, (low, high) = qkv, context_of(clip), (1e-3, 1.0)
    exact = guard.exact_rows(q, k, v, HEADS, sample_rows(len(q), q.device, context), with_lse=True)
    for _ in range(12):
        budget = (low * high) ** 0.5
        is_dense_enough = density(choose_block_indices(q, k, v, exact, context, rows, budget)) >= wanted
        low, high = (budget, high) if is_dense_enough else (low, budget)
    return low, choose_block_indices(q, k, v, exact, context, rows, low)


def write_lists(folder: Path, sizes: Iterable[tuple[int, int, int]], wanted: float = DENSITY) -> None:
    """Writes lists for the kernel that mode sparse takes here: those of that density, and the same with every tile."""
    sparse, whole = {}, {}
    for clip in map(Clip._make, sizes):
        backend = choose_attention(AttentionPlan.of("sparse"), SPEC, GuardStats()).backend
        guard = guarded(backend, SPEC, 1.0, GuardStats())
        _, lists = lists_at_density(trained_heads(clip), clip, guard, backend.block_rows, wanted)
        sparse[clip.tokens] = tuple(lists)
        whole[clip.tokens] = tuple(lists._replace(counts=torch.full_like(lists.counts, lists.tiles.shape[-1])))
    torch.save(sparse, folder / "sparse_lists.pt")
    torch.save(whole, folder / "whole_lists.pt")
