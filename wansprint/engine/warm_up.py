"""Runs each of a block's kernels once, so that Triton builds it now and not in a video's first step."""

from contextlib import suppress
from itertools import product

import torch

from ..attention.choice import MIN_TOKENS
from ..attention.context import TokenLayout
from ..attention.guard import GuardStats
from ..kernels.quantize import FP8
from ..lora.delta import Delta
from ..quant.format import CHANNEL_DTYPE
from ..quant.spec import WeightSpec
from ..weights.centres import is_centred
from ..weights.convert import convert
from .block import Weights
from .block_check import OutOfLine
from .builder import Engine
from .random_block import random_inputs
from .recipe import BlockKind
from .reporter import Reporter
from .runner import ModelCall
from .sampling import SamplingState

# Triton builds a kernel once for sizes that 16 divides, and once for all others.
GRIDS = ((1, 64, MIN_TOKENS // 64), (1, 65, MIN_TOKENS // 64 + 8))
ROWS = 128
RANK = 16


def rehearse(engine: Engine, kind: BlockKind, weights: Weights, needs_lse: bool = False) -> None:
    """Runs a block with these weights on random tokens, uncompiled, with all its checks. It changes no result."""
    quiet = Engine(engine.recipe, engine.config, engine.device, engine.dtype, Reporter(), engine.host, GuardStats())
    runner = quiet.runner(quiet.specs(kind), split=False, needs_lse=needs_lse, is_compiled=False)
    config = engine.config
    has_image = "cross_attn.k_img.weight" in weights
    for grid in GRIDS:
        call = ModelCall(TokenLayout(grid), sampling=SamplingState())
        inputs = random_inputs(call.tokens, config.width, config.heads, has_image, engine.device, engine.dtype)
        with suppress(OutOfLine):
            runner.run(call, 0, lambda: weights, *inputs)


def rehearse_conversions(engine: Engine) -> None:
    """Converts a few rows of each width of layer, from each dtype of file, with and without a LoRA."""
    if engine.recipe.quantization is None:
        return
    format = engine.recipe.quantization.format
    layers = {name: shape[1] for name, shape in engine.config.block_shapes.items() if len(shape) == 2}
    for columns, centred in {(columns, is_centred(name, format)) for name, columns in layers.items()}:
        ones = torch.ones(ROWS, columns, device=engine.device, dtype=CHANNEL_DTYPE)
        lora = Delta((ones[:, :RANK].contiguous(), ones[:RANK]))
        for dtype, deltas in product((FP8, torch.float16, torch.bfloat16), ((), (lora,))):
            convert(WeightSpec("", ones.to(dtype), deltas=deltas, centre=ones[0] if centred else None), format)
