"""WanSprint's 8-bit attention in plain PyTorch: the reference for the kernels, and the CPU's path.

Subtracting the mean of K, moving a scale between a channel of Q and of K, and rotating both by one orthogonal matrix
leave the softmax as it is. Together they spread outliers over all channels, which is what lets INT8 carry QKᵀ.
The mean of V is subtracted and added back.
Each tile of keys has its own scales, and its probabilities are taken against its own maximum, so that 8 bits have to
span only one tile. With `BlockLists`, the means of the keys and values that are skipped follow as more tiles.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..util.devices import lasting
from ..util.errors import WanSprintError
from ..util.switches import multiplies_to_fp32
from .block_lists import POOL, TILE, BlockLists, key_tiles
from .quantize import FP8, FP8_MAX, INT8_MAX

HEAD_SIZE = 128
SMALLEST_PEAK = 2.0**-16
"""Keeps the scale of a tile of zeros from being zero."""
# The rotation's entries are ±1, so it makes each product HEAD_SIZE times too large. Logits are in octaves, for exp2.
LOGIT_SCALE = math.log2(math.e) / HEAD_SIZE**1.5
SCORES_AT_ONCE = 1 << 24
# So many tokens tell the sizes of the channels. A rare token may be far larger, so a factor stays within 2^±4.
BALANCED_TOKENS, MOST_BALANCE = 128, 4


@dataclass(frozen=True)
class Variant:
    values: torch.dtype
    """Of P and V."""
    largest_probability: float = FP8_MAX
    largest_value: float = FP8_MAX
    short_sums: bool = False
    """A tile's P @ V is summed in fp16, which GeForce cards do twice as fast. The largest of each let it fit."""
    linear_exp: bool = False
    """Takes 8x, rounded, as the FP8 code of 2^x. That is exact at whole numbers, and linear between them."""
    by_channel: bool = True
    """Each channel of V is divided by its spread."""


WITHOUT_FP8 = Variant(torch.float16, 1, short_sums=True)
ALL_INT8 = Variant(torch.int8, INT8_MAX, INT8_MAX)
WITH_FP8 = Variant(FP8)
SHORT_FP8 = Variant(FP8, 112, 4.5, short_sums=True)
HOPPER = Variant(FP8, linear_exp=True, by_channel=False)


def check_head_size(width: int, heads: int) -> None:
    if width != heads * HEAD_SIZE:
        raise WanSprintError(f"it needs heads of {HEAD_SIZE}, not {width // heads}")


@functools.cache
def rotation(device: torch.device) -> Tensor:
    """A Hadamard matrix. Its rows have fixed random signs, or a constant vector would land on one channel."""
    matrix = torch.ones(1, 1)
    while len(matrix) < HEAD_SIZE:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    signs = torch.randint(2, (HEAD_SIZE, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return lasting((matrix * signs).bfloat16(), device)


def spread_of(v: Tensor, mean: Tensor) -> Tensor:
    """Each channel's deviation, in one pass. The floor is above what rounding leaves of a constant channel's."""
    squares = torch.linalg.vector_norm(v, dim=0, dtype=torch.float32).square_().div_(len(v))
    return squares.addcmul_(mean, mean, value=-0.9999).sqrt_().clamp_min_(SMALLEST_PEAK)


def balance(q: Tensor, k: Tensor) -> Tensor:
    """Gives the powers of two [C] that make each channel of Q, times them, as large as that of K, divided by them."""
    q, k = (x[:: len(x) // BALANCED_TOKENS | 1].float() for x in (q, k))
    sizes = torch.stack([k.var(0, correction=0), q.square().mean(0)]).clamp_min_(SMALLEST_PEAK**2).log2_()
    exponents = (sizes[0] - sizes[1]).div_(4).view(-1, HEAD_SIZE)
    exponents -= exponents.mean(1, keepdim=True)
    return exponents.nan_to_num_(0).clamp_(-MOST_BALANCE, MOST_BALANCE).round_().exp2_().flatten()


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    variant: Variant = WITH_FP8,
    lse: Tensor | None = None,
    run: int = TILE,
    lists: BlockLists | None = None,
    unwanted: Sequence[int] = (),
) -> Tensor:
    """q [L, C], k and v [S, C] -> [L, C]. The heads that are `unwanted` are not computed.

    A kernel may take probabilities against the maximum of a shorter `run`.
    """
    check_head_size(q.shape[1], heads)
    by_head = enumerate(zip(*(t.split(HEAD_SIZE, dim=-1) for t in (q, k, v, balance(q, k))), strict=True))
    nothing = q.new_zeros(len(q), HEAD_SIZE), q.new_zeros(len(q))
    results = (nothing if head in unwanted else _head(variant, run, lists, head, *qkv) for head, qkv in by_head)
    outs, log_sums = zip(*results, strict=True)
    if lse is not None:
        lse.copy_(natural_lse(torch.stack(log_sums), q, k))
    return torch.cat(outs, dim=1).to(q.dtype)


def natural_lse(log_sums: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """From a kernel's [heads, L], which are in octaves and lack the mean of K."""
    by_head, mean = q.unflatten(1, (-1, HEAD_SIZE)).transpose(0, 1), k.mean(0).view(-1, HEAD_SIZE, 1)
    is_narrow = q.is_cuda and multiplies_to_fp32(q.dtype)
    offsets = torch.bmm(by_head, mean, out_dtype=torch.float32) if is_narrow else by_head.float() @ mean.float()
    return log_sums * math.log(2) + offsets[..., 0] * HEAD_SIZE**-0.5


def _head(
    variant: Variant, run: int, lists: BlockLists | None, head: int, q: Tensor, k: Tensor, v: Tensor, factors: Tensor
) -> tuple[Tensor, Tensor]:
    order, v_mean = None if lists is None else lists.key_order[head], v.float().mean(0)
    spread = spread_of(v, v_mean) if variant.by_channel else 1
    if lists is None:
        octaves = F.pad(v_mean.new_zeros(1, len(k)), (0, -len(k) % TILE), value=-math.inf)
        blocks = torch.zeros(len(q), dtype=torch.long, device=q.device)
    else:
        octaves, blocks = lists.octaves(head), lists.query_order[head].argsort() // lists.rows
    q, q_scale = _scaled(_rotated(q * factors), INT8_MAX)
    k, k_scale = _scaled(_rotated(_centred_tiles(k, order) / factors), INT8_MAX)
    v, v_scale = _scaled(_centred_tiles(v, order) / spread, variant.largest_value)
    q, k, v = q.round(), k.round().view(-1, run, HEAD_SIZE), _rounded(v, variant).view(-1, run, HEAD_SIZE)
    k_scale, v_scale = (scale.repeat_interleave(TILE // run, 0) for scale in (k_scale, v_scale))
    octaves = octaves.unflatten(1, (-1, run)).transpose(0, 1)
    rows, results, log_sums = max(1, SCORES_AT_ONCE // (len(k) * run)), [], []
    for codes, scale, block in zip(q.split(rows), q_scale.split(rows), blocks.split(rows), strict=True):
        logits = (codes @ k.mT * (scale * LOGIT_SCALE * k_scale)).add_(octaves[:, block])  # [runs, rows, run]
        peaks = logits.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
        p, weights = _probabilities(logits - peaks, variant), (peaks - peaks.amax(0)).exp2()
        total, products = (p * weights).sum((0, 2)), _rounded(p, variant) @ v
        products = products.half() if variant.short_sums else products
        results.append((products * (weights * v_scale)).sum(0) / total[:, None])
        log_sums.append((total / variant.largest_probability).log2() + peaks.amax(0)[:, 0])
    return torch.cat(results) * spread + v_mean, torch.cat(log_sums)


def _centred_tiles(x: Tensor, order: Tensor | None) -> Tensor:
    """With an order, the pools of all tiles but the last follow."""
    mean = x.float().mean(0)
    if order is None:
        return _tiles(x - mean)
    x, pools = x[order], torch.zeros(key_tiles(len(x)) * TILE // POOL, HEAD_SIZE, device=x.device)
    whole = x[: (key_tiles(len(x)) - 1) * TILE].float().view(-1, POOL, HEAD_SIZE)
    pools[: len(whole)] = whole.mean(1).to(x.dtype) - mean
    return torch.cat([_tiles(x - mean), _tiles(pools)])


def _probabilities(octaves: Tensor, variant: Variant) -> Tensor:
    if not variant.linear_exp:
        return variant.largest_probability * octaves.exp2()
    return (126 + 8 * octaves).round().clamp_min(0).to(torch.uint8).view(FP8).float()  # 126 is the code of FP8_MAX


def _rounded(x: Tensor, variant: Variant) -> Tensor:
    return x.round() if variant.values == torch.int8 else x.to(variant.values).float()


def _rotated(x: Tensor) -> Tensor:
    return x.bfloat16().float() @ rotation(x.device).float()


def _tiles(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, -len(x) % TILE)).view(-1, TILE, HEAD_SIZE)


def _scaled(x: Tensor, most: float) -> tuple[Tensor, Tensor]:
    """One scale for each entry of the first axis."""
    scale = x.abs().amax(tuple(range(1, x.ndim)), keepdim=True).clamp_min(SMALLEST_PEAK) / most
    return x / scale, scale
