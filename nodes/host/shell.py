"""A private, weightless copy of a loaded model's structure. The loader's own module is only ever read."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from comfy.ldm.wan.model import WanModel, WanSelfAttention
from comfy.model_base import BaseModel

from .attention import SelfAttention
from .blocks import Block, Stem, why_stock
from .linear import Linear, Operations
from .runtime import Runtime
from .source import Source

# A block's peak in tensors of [tokens, width]: 11 on stock code, which a patch may call for, and fewer on the graphs.
ACTIVATIONS = 11
# Room for one block whose weights did not fit, and for the fp32 sum of its largest layer, in bytes of [width, width].
STREAMING = 48


def make_shell(source: Source) -> BaseModel:
    original = source.patcher.model.model_config
    config = object.__new__(type(original))  # copy.copy fails, since its __getattr__ answers None to every name
    vars(config).update(vars(original))
    # From the config, since the module may wear another branch's dtype.
    dtype = original.manual_cast_dtype or original.unet_config["dtype"]
    config.unet_config = {**original.unet_config, "dtype": dtype}
    config.custom_operations, config.quant_config, config.manual_cast_dtype = Operations, None, None
    shell = config.get_model({}, "", device=torch.device("meta"))
    shell.device = None
    shell.runtime = runtime = Runtime(source, source.patcher.load_device, dtype)

    net = shell.diffusion_model
    shell.linears = []
    for name, module in net.named_modules():
        if isinstance(module, Linear):
            module.runtime, module.name, module.source_is_fp8 = runtime, name, source.is_fp8(name)
            shell.linears.append(module)
        elif type(module) is WanSelfAttention:
            module.__class__, module.runtime = SelfAttention, runtime
    for block in net.blocks:
        if why_stock(block) is None:
            Block.take_over(block, runtime)
    if tuple(net.patch_size) == (1, 2, 2):
        net.patch_embedding.__class__ = Stem
    if type(net) is WanModel and not shell.memory_usage_factor_conds:
        shell.memory_required = partial(_memory_required, runtime, net.dim)
    shell.small_tensors = list(_small_tensors(net))
    return shell


def _small_tensors(net: torch.nn.Module) -> Iterator[tuple[str, dict[str, torch.Tensor], str]]:
    """All but the linear weights: the full name, the module's table that holds it, and its name there."""
    for path, module in net.named_modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and not (isinstance(module, Linear) and name == "weight"):
                    yield f"{path}.{name}".lstrip("."), table, name


def _memory_required(runtime: Runtime, width: int, input_shape: Sequence[int], cond_shapes: object = None) -> int:
    """In place of the stock estimate, 14 GB at 720p, by which ComfyUI would push weights out for nothing."""
    tokens = input_shape[0] * math.prod(input_shape[2:]) // 4
    return ACTIVATIONS * tokens * width * runtime.dtype.itemsize + STREAMING * width * width
