"""The table of backends that compute self-attention.

A backend imports what it needs when it is first called, and raises if it cannot run.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import eight_bit, survey, tiles
from ..kernels.block_lists import TILE, BlockLists
from ..kernels.cudnn_fp8 import cudnn_fp8_attention
from ..kernels.sdpa import SDPA_KERNELS, AttentionKernel, LseKernel, attend_in_pieces, attend_on
from ..util.errors import WanSprintError
from .context import AttentionContext


class AttentionSpec(NamedTuple):
    """Where attention is to run. A backend is probed and timed once for each."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    needs_lse: bool = False


Attention = Callable[[Tensor, Tensor, Tensor, int, AttentionContext], Tensor]
"""Q, K and V [L, C], the number of heads, and the context -> [L, C]"""


def ignoring_context(kernel: AttentionKernel | LseKernel) -> Attention:
    """All of it but `lse`."""
    return lambda q, k, v, heads, context: kernel(q, k, v, heads, **context.lse_argument(heads))


class Kind(Enum):
    EXACT = "exact"
    EIGHT_BIT = "8bit"
    SPARSE = "sparse"


@dataclass(frozen=True)
class Backend:
    name: str
    kind: Kind
    attend: Callable[..., Tensor]
    """An `AttentionKernel`, or with `takes_context` an `Attention`."""
    on_cuda: bool = True
    elsewhere: bool = False
    kernel: str | None = None
    """Its name in `SDPA_KERNELS`, for one of SDPA's."""
    takes_context: bool = False
    gives_lse: bool = False
    """`attend` is an `LseKernel`."""
    variant: str = ""
    """Tells the timings of kernels with one name apart."""
    arithmetic: eight_bit.Variant | None = None
    """Of our own kernels, which are in Triton."""
    shape: int = 0
    """Which of the card's tile shapes such a kernel takes."""
    block_rows: int = 0
    """If `attend` takes `lists=`: the queries that share one. It then also takes heads that are `unwanted=`."""

    @property
    def grade(self) -> object:
        """Equal for backends that are as accurate."""
        return self.kind if self.kind is Kind.EXACT else self.arithmetic or self.name

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext) -> Tensor:
        if self.takes_context:
            return self.attend(q, k, v, heads, context)
        unwanted = {"unwanted": context.known_to_fail(heads)} if self.block_rows else {}
        return self.attend(q, k, v, heads, **context.lse_argument(heads), **unwanted)

    def runs_on(self, device: torch.device) -> bool:
        if self.arithmetic and self.shape >= len(tiles.attention_tiles(tiles.capability(device), self.arithmetic)):
            return False
        return self.on_cuda if device.type == "cuda" else self.elsewhere


def _sdpa(kernel: str) -> Backend:
    return Backend(f"SDPA's {kernel} kernel", Kind.EXACT, partial(attend_on, kernel), kernel=kernel, gives_lse=True)


def _by_token(function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> AttentionKernel:
    """From a function of [batch, tokens, heads, head size]."""
    return lambda q, k, v, heads: function(*(t.unflatten(-1, (heads, -1))[None] for t in (q, k, v)))[0].flatten(1)


def _xformers(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from xformers.ops import memory_efficient_attention

    try:
        return memory_efficient_attention(q, k, v)
    except NotImplementedError:  # its message is a page long
        cause = f"xformers has no kernel for heads of {q.shape[-1]} in {q.dtype} on {q.device}"
        if not getattr(sys.modules["xformers"], "_has_cpp_library", True):
            cause += ", and was built for another torch or CUDA"
        raise WanSprintError(cause) from None


def _flash_attention(module: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    result = importlib.import_module(module).flash_attn_func(q, k, v)
    return result[0] if isinstance(result, tuple) else result  # early releases of version 3 add the log of the sums


def _sage(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from sageattention import sageattn

    # Version 1 would subtract the mean from the caller's own tensor, which the guard still needs.
    return sageattn(q, k - k.mean(1, keepdim=True), v, tensor_layout="NHD", smooth_k=False)


def _from_kitchen(name: str, device: torch.device) -> Callable[..., Tensor]:
    import comfy_kitchen

    if not hasattr(comfy_kitchen, name):
        raise WanSprintError(f"this comfy-kitchen has no {name}. Update ComfyUI, or comfy-kitchen to 0.2.44 or later")
    # Without a kernel, comfy-kitchen would go on in plain PyTorch, and hold every score at once.
    has_kernel = getattr(comfy_kitchen, f"{name}_is_available", lambda _: True)
    if device.type == "cuda" and not has_kernel(device):
        raise WanSprintError(f"comfy-kitchen has no {name} kernel for this card and this build of torch")
    return getattr(comfy_kitchen, name)


def _kitchen_int8(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _from_kitchen("int8_attention", q.device)(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)


def _kitchen_sparse(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cuda and q.dtype.itemsize != 2:
        raise WanSprintError(f"sol_attn needs fp16 or bf16, not {q.dtype}")
    return _from_kitchen("sol_attn", q.device)(q, k, v)


def _own(name: str, variant: eight_bit.Variant, lowest: int, cards: str, shape: int = 0) -> Backend:
    """`lowest` is a compute capability. Triton may end the process on an older card."""

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        lse: Tensor | None = None,
        lists: BlockLists | None = None,
        unwanted: Sequence[int] = (),
    ) -> Tensor:
        card = tiles.capability(q.device)
        if card < lowest or (variant is eight_bit.HOPPER and card != tiles.HOPPER):
            raise WanSprintError(f"it needs {cards}")
        from ..kernels.triton.prepare import Pooled, prepare

        pooled = lists and Pooled(lists, survey.pools(k, v, lists.key_order[None], lists.key_order[None])[:, 0])
        operands, launch = prepare(q, k, v, heads, variant, pooled, unwanted)
        launch.run(q.device)
        out = q.new_empty(q.shape)
        if variant is eight_bit.HOPPER:
            from ..kernels.triton import hopper

            hopper.launch(operands, out, lists).run(q.device)
        else:
            from ..kernels.triton import portable

            portable.launch(operands, out, variant, tiles.attention_tiles(card, variant)[shape], lists).run(q.device)
        if lse is not None:
            lse.copy_(eight_bit.natural_lse(operands.log_sums.view(heads, -1)[:, : len(q)], q, k))
        return out

    name += " with three stages" * shape
    rows = tiles.HOPPER_ROWS if variant is eight_bit.HOPPER else TILE
    return Backend(name, Kind.EIGHT_BIT, attend, gives_lse=True, arithmetic=variant, shape=shape, block_rows=rows)


_from_rtx_30 = partial(_own, lowest=tiles.AMPERE, cards="an RTX 30 card or newer")
_from_rtx_40 = partial(_own, lowest=tiles.ADA, cards="an RTX 40 card or newer")
SDPA = Backend("SDPA's default kernel", Kind.EXACT, attend_in_pieces, elsewhere=True, gives_lse=True)
XFORMERS = Backend("xformers", Kind.EXACT, _by_token(_xformers), elsewhere=True)
WITHOUT_FP8 = _from_rtx_30("WanSprint's INT8 kernel", eight_bit.WITHOUT_FP8)
KITCHEN_INT8 = Backend("comfy-kitchen's INT8", Kind.EIGHT_BIT, _by_token(_kitchen_int8))
ALL_INT8, ALL_INT8_3_STAGES = (_from_rtx_30("WanSprint's all-INT8 kernel", eight_bit.ALL_INT8, shape=n) for n in (0, 1))
WITH_FP8 = _from_rtx_40("WanSprint's INT8 and FP8 kernel", eight_bit.WITH_FP8)
SHORT_FP8 = _from_rtx_40("WanSprint's INT8 and FP8 kernel with fp16 sums", eight_bit.SHORT_FP8)
HOPPER = _own("WanSprint's Hopper kernel", eight_bit.HOPPER, tiles.HOPPER, "an H100 or H200")
EIGHT_BIT_REFERENCE = Backend(
    "WanSprint's 8-bit code in PyTorch",
    Kind.EIGHT_BIT,
    eight_bit.reference_attention,
    on_cuda=False,
    elsewhere=True,
    gives_lse=True,
    block_rows=TILE,
)
KITCHEN_SPARSE = Backend("comfy-kitchen's sol_attn", Kind.SPARSE, _by_token(_kitchen_sparse), elsewhere=True)

# The more accurate come first, and win a close race.
BACKENDS = [
    *map(_sdpa, SDPA_KERNELS),
    SDPA,
    Backend("FlashAttention 2", Kind.EXACT, _by_token(partial(_flash_attention, "flash_attn"))),
    Backend("FlashAttention 3", Kind.EXACT, _by_token(partial(_flash_attention, "flash_attn_interface"))),
    XFORMERS,
    WITHOUT_FP8,
    KITCHEN_INT8,
    ALL_INT8,
    ALL_INT8_3_STAGES,
    Backend("SageAttention", Kind.EIGHT_BIT, _by_token(_sage)),
    WITH_FP8,
    SHORT_FP8,
    HOPPER,
    EIGHT_BIT_REFERENCE,
    Backend("cuDNN's FP8", Kind.EIGHT_BIT, cudnn_fp8_attention),
    KITCHEN_SPARSE,
]
