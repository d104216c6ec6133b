"""What `optimize` cannot honour. Each is refused by name, with the way out, before anything is changed."""

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock

from ..util.errors import WanSprintError
from ..wan.config import WanConfig
from ..wan.names import to_diffusers
from .block import SprintBlock

PLAIN_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
AFTER = "Do that after optimize."


def check_transformer(model: torch.nn.Module, name: str) -> None:
    if any(isinstance(module, SprintBlock) for module in model.modules()):
        raise WanSprintError(f"{name} is optimized already. For other LoRAs or settings, load it again.")
    if hasattr(model, "_orig_mod") or any(module._compiled_call_impl for module in model.modules()):
        raise WanSprintError(f"{name} has been through torch.compile. Leave that out: optimize compiles it.")
    if type(model) is not WanTransformer3DModel:
        raise WanSprintError(f"WanSprint optimizes WanTransformer3DModel, and {name} is {type(model).__name__}.")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise WanSprintError(
            f"{name} has LoRAs from load_lora_weights. Give their files to optimize as loras, or first call "
            "fuse_lora() and unload_lora_weights()."
        )
    if getattr(model, "_parallel_config", None) is not None:
        raise WanSprintError(f"enable_parallelism has been called on {name}. {AFTER}")
    check_weights(model, name)


def check_weights(model: torch.nn.Module, name: str) -> None:
    for path, module in model.named_modules(prefix=name):
        if hooks := getattr(getattr(module, "_diffusers_hook", None), "hooks", None):
            raise WanSprintError(f"{path} has diffusers' hook {next(iter(hooks))}. {AFTER}")
    for path, weight in model.named_parameters(prefix=name):
        if type(weight.data) is not torch.Tensor or weight.dtype not in PLAIN_DTYPES:
            raise WanSprintError(f"{path} is quantized already. Load it in bfloat16, and let optimize quantize it.")


def check_present(model: torch.nn.Module, name: str) -> None:
    """Once a pipeline's sequential offload is undone."""
    for path, module in model.named_modules(prefix=name):
        if module is not model and hasattr(module, "_hf_hook"):
            raise WanSprintError(f"{path} is placed by a device_map or an offload of its own. {AFTER}")
    for path, weight in model.named_parameters(prefix=name):
        if weight.is_meta:
            raise WanSprintError(f"{path} is on the meta device. Load the weights first.")


def check_blocks(model: WanTransformer3DModel, name: str, config: WanConfig) -> None:
    """For a model whose blocks are to be replaced."""
    expected = {to_diffusers(f"blocks.0.{key}").removeprefix("blocks.0.") for key in config.block_shapes}
    if len(model.blocks) != config.blocks:
        raise WanSprintError(f"{name} has {len(model.blocks)} blocks, and its config says {config.blocks}.")
    for index, block in enumerate(model.blocks):
        path = f"{name}.blocks.{index}"
        if type(block) is not WanTransformerBlock:
            raise WanSprintError(f"{path} is {type(block).__name__}, for which WanSprint has no graph.")
        if odd := expected.symmetric_difference(dict(block.named_parameters())):
            way_out = (
                "Call unfuse_qkv_projections()." if block.attn1.fused_projections else "WanSprint has no graph for it."
            )
            raise WanSprintError(f"{path} differs from Wan's block in {min(odd)}. {way_out}")
        for attention in (block.attn1, block.attn2):
            if type(attention.processor) is not WanAttnProcessor:
                raise WanSprintError(
                    f"{path} has the attention processor {type(attention.processor).__name__}, which WanSprint's "
                    "blocks would not call. Take it out, or optimize with nothing but LoRAs."
                )
        for inner, module in block.named_modules(prefix=path):
            if module._forward_hooks or module._forward_pre_hooks or _has_another_forward(module):
                raise WanSprintError(f"{inner} has a hook or a patched forward, which would be lost. {AFTER}")


def _has_another_forward(module: torch.nn.Module) -> bool:
    """accelerate undoes its hook by storing the class's own method on the instance."""
    return getattr(module.forward, "__func__", None) is not type(module).forward
