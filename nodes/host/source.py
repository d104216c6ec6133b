"""Reads the loader's own weights, whatever other branches have done to the module that they share."""

import torch
from comfy.model_patcher import ModelPatcher
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ...wansprint.errors import WanSprintError
from ...wansprint.load.trip import Trip
from ...wansprint.quantize.fp8 import FP8_DTYPES

PREFIX = "diffusion_model."


class Source:
    """Names are the Wan model's own, without PREFIX."""

    def __init__(self, model: ModelPatcher) -> None:
        # The loader's patcher: ComfyUI reports a leak if the module outlives all of its patchers.
        while model.parent is not None and model.parent.model is model.model:
            model = model.parent
        self.patcher = model

    def tensor(self, name: str) -> Tensor:
        """Never keep the result: ComfyUI moves and replaces these tensors."""
        key = PREFIX + name
        if key in self.patcher.backup:  # before hook_backup, which may hold a LoRA already
            found = self.patcher.backup[key].weight
        elif key in self.patcher.hook_backup:
            found = self.patcher.hook_backup[key][0]
        else:
            found = self._attribute(key)
        if found is None or found.is_meta:
            raise WanSprintError(f"The model file has no {name}. It is damaged, or not a whole Wan model.")
        if hasattr(found, "tensor_type"):
            raise WanSprintError("WanSprint cannot read GGUF models yet. Load a .safetensors file.")
        return found

    def is_fp8(self, layer: str) -> bool:
        if getattr(self._attribute(PREFIX + layer), "pre_quant_scale", None) is not None:
            raise WanSprintError(
                f"{layer} has a pre_quant_scale, which WanSprint cannot apply. Use another model file."
            )
        return self.trip(f"{layer}.weight", torch.float32).source.dtype in FP8_DTYPES

    def trip(self, name: str, dtype: torch.dtype) -> Trip:
        """With no patch yet."""
        tensor = self.tensor(name)
        if not isinstance(tensor, QuantizedTensor):
            return Trip(name, tensor.detach(), dtype)
        codes, params = tensor._qdata, tensor._params
        if codes.dtype in FP8_DTYPES and codes.shape == tensor.shape:
            scale = torch.ones(()) if params.scale is None else params.scale
            if scale.numel() == 1 and scale.dtype.itemsize > 1 and (unit := float(scale)) > 0:
                return Trip(name, codes.detach(), dtype, unit)
        return Trip(name, tensor, dtype, decode=dequantized)

    def _attribute(self, key: str) -> Tensor | None:
        found, path = self.patcher.model, ""
        for part in key.split("."):
            path = f"{path}.{part}" if path else part
            replaced = self.patcher.object_patches_backup
            found = replaced[path] if path in replaced else getattr(found, part, None)
        return found


def compute_dtype(model: ModelPatcher) -> torch.dtype:
    """This branch's own, whichever branch the module is patched for."""
    return model.get_model_object("manual_cast_dtype") or model.model.get_dtype()


def dequantized(tensor: Tensor, **_: object) -> Tensor:
    # The cast comes first, or ComfyUI rounds to 16 bits on the way.
    return tensor.to(torch.float32).dequantize() if isinstance(tensor, QuantizedTensor) else tensor
