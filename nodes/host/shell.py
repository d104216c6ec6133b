"""A private, weightless copy of a loaded model's structure. The loader's own module is only ever read."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from comfy.ldm.wan.model import WanModel, WanSelfAttention
from comfy.model_base import BaseModel

from ...wansprint.quantize.plan import Form
from .attention import SelfAttention
from .blocks import Stem, take_over
from .linear import Operations
from .prompt_embedding import PromptEmbedding
from .runtime import Runtime
from .shell_patcher import equip
from .source import Source

# A block's peak in tensors of [tokens, width]: 11 on stock code, which a patch may call for, and fewer on the graphs.
ACTIVATIONS = 11
# Room for one block whose weights are not ready, and for the fp32 sum of its largest layer, in bytes of [width, width].
STREAMING = 48
# With the temporaries of decoding.
STREAMING_PACKED = 72


def make_shell(source: Source) -> BaseModel:
    original = source.patcher.model.model_config
    config = object.__new__(type(original))  # copy.copy fails, since its __getattr__ answers None to every name
    vars(config).update(vars(original))
    # From the config, since the module may wear another branch's dtype.
    dtype = original.manual_cast_dtype or original.unet_config["dtype"]
    config.unet_config = {**original.unet_config, "dtype": dtype}
    config.custom_operations, config.quant_config, config.manual_cast_dtype = Operations, None, None
    shell = config.get_model({}, "", device=torch.device("meta"))
    net, runtime = shell.diffusion_model, Runtime(source, source.patcher.load_device, dtype)
    equip(shell, net, runtime)

    for module in net.modules():
        if type(module) is WanSelfAttention:
            module.__class__, module.runtime = SelfAttention, runtime
    shell.blocks = [*net.blocks, *getattr(net, "vace_blocks", ())]
    for block in shell.blocks:
        take_over(block, runtime)
    if tuple(net.patch_size) == (1, 2, 2):
        net.patch_embedding.__class__ = Stem
    PromptEmbedding.take_over(net, runtime)
    if type(net) is WanModel and not shell.memory_usage_factor_conds:
        packed = any(layer.in_file is Form.PACKED for layer in shell.linears)
        shell.memory_required = partial(_memory_required, runtime, net.dim, STREAMING_PACKED if packed else STREAMING)
    return shell


def _memory_required(
    runtime: Runtime, width: int, streaming: int, input_shape: Sequence[int], cond_shapes: object = None
) -> int:
    """In place of the stock estimate, 14 GB at 720p, by which ComfyUI would push weights out for nothing."""
    tokens = input_shape[0] * math.prod(input_shape[2:]) // 4
    return ACTIVATIONS * tokens * width * runtime.dtype.itemsize + streaming * width * width
