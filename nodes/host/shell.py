"""A private, weightless copy of a loaded model's structure. The loader's own module is only ever read."""

import torch
from comfy.ldm.wan.model import WanSelfAttention
from comfy.model_base import BaseModel

from .attention import SelfAttention
from .blocks import Stem, take_over
from .linear import Operations
from .prompt_embedding import PromptEmbedding
from .runtime import Runtime
from .shell_patcher import equip
from .source import Source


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
    return shell
