"""A pipeline or a bare transformer as `optimize` sees it: its parts, where they run, and what is refused.

Each refusal names its cause and the way out, and comes before anything is changed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import WanAnimateTransformer3DModel, WanTransformer3DModel, WanVACETransformer3DModel
from diffusers.models.transformers import transformer_wan, transformer_wan_animate, transformer_wan_vace

from ..quant.sources import check_not_codes
from ..quant.spec import WeightSpec
from ..util.devices import device_named
from ..util.errors import WanSprintError
from ..wan.config import WanConfig
from ..wan.names import from_diffusers, to_diffusers
from ..weights.model_file import EXPERTS
from .transformer import our_blocks

PLAIN_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
AFTER = "Do that after optimize."
MODELS = (WanTransformer3DModel, WanVACETransformer3DModel, WanAnimateTransformer3DModel)
# Animate has copies of Wan's classes.
BLOCKS = {
    "blocks": (transformer_wan.WanTransformerBlock, transformer_wan_animate.WanTransformerBlock),
    "vace_blocks": (transformer_wan_vace.WanVACETransformerBlock,),
}
PROCESSORS = (transformer_wan.WanAttnProcessor, transformer_wan_animate.WanAttnProcessor)
VACE_LAYERS = ("proj_in.", "proj_out.")


class PipelineTarget:
    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.is_bare = isinstance(pipe, torch.nn.Module)
        found = {EXPERTS[0]: pipe} if self.is_bare else {name: getattr(pipe, name, None) for name in EXPERTS}
        self.transformers = {name: model for name, model in found.items() if model is not None}
        if not self.transformers:
            raise WanSprintError(f"optimize needs a Wan pipeline or transformer. This {type(pipe).__name__} has none.")
        if found.get(EXPERTS[1]) is found[EXPERTS[0]]:
            raise WanSprintError("transformer and transformer_2 are one object. Give optimize that transformer itself.")
        self.text_encoder: Any = None if self.is_bare else getattr(pipe, "text_encoder", None)
        self.vae: Any = None if self.is_bare else getattr(pipe, "vae", None)

    def expert(self, name: str) -> str | None:
        """Returns `high` or `low`, where the pipeline is made for two."""
        if name == EXPERTS[1]:
            return "low"
        has_two = len(self.transformers) > 1 or (
            not self.is_bare and self.pipe.config.get("boundary_ratio") is not None
        )
        return "high" if has_two else None

    @property
    def offload_hook(self) -> Any:
        """The hook of accelerate's offload, or None."""
        modules = next(iter(self.transformers.values())).modules()
        return next(
            (module._hf_hook for module in modules if hasattr(getattr(module, "_hf_hook", None), "execution_device")),
            None,
        )

    def device(self, named: str | int | torch.device | None) -> torch.device:
        """Returns the device to optimize for. A model that is still on the CPU is on its way to the card."""
        offloaded_to = getattr(self.offload_hook, "execution_device", None)
        if offloaded_to is not None:
            if named is not None and device_named(named) != device_named(offloaded_to):
                raise WanSprintError(
                    f"The pipeline is offloaded for {offloaded_to}, not for {named}. Leave device out."
                )
            return device_named(offloaded_to)
        now = next(next(iter(self.transformers.values())).parameters()).device
        if named is None and now.type not in ("cpu", "meta"):
            return device_named(now)
        return device_named(named)

    @property
    def size(self) -> int:
        models = [*self.transformers.values(), *filter(None, [self.text_encoder])]
        return sum(weight.nbytes for model in models for weight in model.parameters())

    def size_still_to_move(self, device: torch.device) -> int:
        """Returns the bytes of the pipeline's other models that are not on the device."""
        parts = () if self.is_bare else self.pipe.components.items()
        models = [model for name, model in parts if isinstance(model, torch.nn.Module) and name not in EXPERTS]
        return sum(weight.nbytes for model in models for weight in model.parameters() if weight.device != device)

    @contextmanager
    def weights_present(self, device: torch.device) -> Iterator[None]:
        """Undoes sequential offload for this time, since that keeps the weights out of the modules."""
        modules = (module for model in self.transformers.values() for module in model.modules())
        is_sequential = any(getattr(getattr(module, "_hf_hook", None), "offload", False) for module in modules)
        if not is_sequential or self.is_bare or getattr(self.pipe, "hf_device_map", None):
            yield
            return
        self.pipe.remove_all_hooks()
        try:
            yield
        finally:
            self.pipe.enable_sequential_cpu_offload(device=device)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Makes the models refuse to run if this is cut short, since a half changed one would make a wrong video."""
        handles = [model.register_forward_pre_hook(_refuse_half_changed) for model in self.transformers.values()]
        yield
        for handle in handles:
            handle.remove()

    def check_whole(self) -> None:
        if any(_refuse_half_changed in model._forward_pre_hooks.values() for model in self.transformers.values()):
            _refuse_half_changed()


def _refuse_half_changed(*_: object) -> None:
    raise WanSprintError("optimize was cut short while it changed this model's weights. Load the model again.")


def check_transformer(model: torch.nn.Module, name: str) -> None:
    if our_blocks(model):
        raise WanSprintError(
            f"{name} is optimized already. wansprint.set_loras changes its LoRAs. For other settings, load it again."
        )
    if hasattr(model, "_orig_mod") or any(module._compiled_call_impl for module in model.modules()):
        raise WanSprintError(f"{name} has been through torch.compile. Leave that out: optimize compiles it.")
    if type(model) not in MODELS:
        kinds = ", ".join(kind.__name__ for kind in MODELS)
        raise WanSprintError(f"WanSprint optimizes {kinds}, and {name} is {type(model).__name__}.")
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
        hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", None)
        if hooks:
            raise WanSprintError(f"{path} has diffusers' hook {next(iter(hooks))}. {AFTER}")
    for path, weight in model.named_parameters(prefix=name):
        if type(weight.data) is not torch.Tensor or weight.dtype not in PLAIN_DTYPES:
            raise WanSprintError(f"{path} is quantized already. Load it in bfloat16, and let optimize quantize it.")


def check_present(model: torch.nn.Module, name: str) -> None:
    """Refuses weights that are elsewhere. Call it once a pipeline's sequential offload is undone."""
    for path, module in model.named_modules(prefix=name):
        if module is not model and hasattr(module, "_hf_hook"):
            raise WanSprintError(f"{path} is placed by a device_map or an offload of its own. {AFTER}")
    for path, weight in model.named_parameters(prefix=name):
        if weight.is_meta:
            raise WanSprintError(f"{path} is on the meta device. Load the weights first.")


def check_scaled(model: torch.nn.Module, name: str) -> None:
    way_out = (
        "from_single_file drops the scales of an fp8_scaled file, so diffusers' own video is wrong too. Give optimize "
        "that file as source, and it reads them from there."
    )
    for path, weight in model.named_parameters():
        check_not_codes(WeightSpec(from_diffusers(path), weight.detach()), name, way_out)


def block_paths(model: torch.nn.Module) -> list[str]:
    """Lists the blocks in the engine's order."""
    return [f"{group}.{index}" for group in BLOCKS for index in range(len(getattr(model, group, ())))]


def check_blocks(model: WanTransformer3DModel, name: str, config: WanConfig) -> None:
    """Refuses blocks that ours cannot replace without a loss."""
    expected = {to_diffusers(f"blocks.0.{key}").removeprefix("blocks.0.") for key in config.block_shapes}
    if len(model.blocks) != config.blocks:
        raise WanSprintError(f"{name} has {len(model.blocks)} blocks, and its config says {config.blocks}.")
    for place in block_paths(model):
        block = model.get_submodule(place)
        path = f"{name}.{place}"
        is_vace = place.startswith("vace")
        if type(block) not in BLOCKS[place.partition(".")[0]]:
            raise WanSprintError(f"{path} is {type(block).__name__}, for which WanSprint has no graph.")
        present = (key for key, _ in block.named_parameters() if not (is_vace and key.startswith(VACE_LAYERS)))
        odd = expected.symmetric_difference(present)
        if odd:
            way_out = (
                "Call unfuse_qkv_projections()." if block.attn1.fused_projections else "WanSprint has no graph for it."
            )
            raise WanSprintError(f"{path} differs from Wan's block in {min(odd)}. {way_out}")
        for attention in (block.attn1, block.attn2):
            if type(attention.processor) not in PROCESSORS:
                raise WanSprintError(
                    f"{path} has the attention processor {type(attention.processor).__name__}, which WanSprint's "
                    "blocks would not call. Take it out, or optimize with nothing but LoRAs."
                )
        for inner, module in block.named_modules(prefix=path):
            if module._forward_hooks or module._forward_pre_hooks or has_another_forward(module):
                raise WanSprintError(f"{inner} has a hook or a patched forward, which would be lost. {AFTER}")


def has_another_forward(module: torch.nn.Module, attribute: str = "forward") -> bool:
    """Looks past accelerate, which undoes its hook by storing the class's own method on the instance."""
    return getattr(getattr(module, attribute), "__func__", None) is not type(module).forward
