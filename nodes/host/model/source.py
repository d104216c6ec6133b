"""Reads the loader's own weights, whatever other branches have done to the module that they share."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch
from comfy.model_patcher import ModelPatcher
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ....wansprint.kernels import kitchen
from ....wansprint.kernels.quantize import FP8_DTYPES, NVFP4, from_bytes, holds_fp8
from ....wansprint.util.errors import WanSprintError
from ....wansprint.util.tensor_file import read_header, read_tensors
from ....wansprint.wan.names import BLOCK
from ....wansprint.weights.centres import centres_of
from ....wansprint.weights.convert import WeightSpec, unpatched
from ....wansprint.weights.formats import WeightFormat
from ....wansprint.weights.model_file import native_names
from ....wansprint.weights.scales import SCALES, RowScales, check_not_codes, scale_of, scaled_spec, with_row_scales
from ....wansprint.weights.streaming import group_of
from ..compat.unknown_nodes import unknown_nodes

PREFIX = "diffusion_model."


class SourceWeights:
    """Names are without `prefix`, which the patcher's keys have."""

    def __init__(self, model: ModelPatcher, prefix: str = PREFIX) -> None:
        # The loader's patcher: ComfyUI reports a leak if the module outlives all of its patchers.
        while model.parent is not None and model.parent.model is model.model:
            model = model.parent
        self.patcher, self.prefix = model, prefix
        self.from_file: dict[str, WeightSpec] = {}
        """In place of the loader's, where that has dropped the file's scales."""
        self._centres: dict[str, tuple[int, dict[str, Tensor]]] = {}

    @property
    def version(self) -> int:
        """It changes whenever another node may have changed the weights in place."""
        return unknown_nodes.version_of(self.patcher.model)

    def restore_scales(self, path: Path) -> None:
        """ComfyUI reads a file's scales only beside a marker, which LightX2V's files lack.

        It then also casts the 16-bit layers to the codes' dtype, so all tensors are taken from the file.
        """
        try:
            names = native_names(read_header(path, path.name)[0])
        except WanSprintError:  # GGUF, a pickle, or a file that has gone since
            return
        scaled = [name for name in names if BLOCK.match(name) and scale_of(name, names) is not None]
        scaled = [name for name in scaled if self._is_bare(name)]
        if not scaled:
            return
        tensors = native_names(read_tensors(path, path.name)[0])
        # Else the loader has decoded them itself, or the file has changed since, which `weight_format` then refuses.
        if not all(_starts_alike(tensors[name], self.tensor(name)) for name in (scaled[0], scaled[-1])):
            return
        for name in filter(self._is_bare, names):
            if spec := scaled_spec(name, tensors[name], scale_of(name, tensors)):
                self.from_file[name] = spec
            elif scale_of(name, names) is not None:
                raise WanSprintError(
                    f"{path.name} holds {name} in a format that WanSprint cannot decode. Use another model file."
                )

    def _is_bare(self, name: str) -> bool:
        is_held = isinstance(found := self._attribute(self.prefix + name), Tensor) and not found.is_meta
        return is_held and not name.endswith(SCALES) and not isinstance(self.tensor(name), QuantizedTensor)

    def tensor(self, name: str) -> Tensor:
        """Never keep the result: ComfyUI moves and replaces these tensors."""
        if name in self.from_file:
            return self.from_file[name].source
        key = self.prefix + name
        if key in self.patcher.backup:  # before hook_backup, which may hold a LoRA already
            found = self.patcher.backup[key].weight
        elif key in self.patcher.hook_backup:
            found = self.patcher.hook_backup[key][0]
        else:
            found = self._attribute(key)
        if found is None or found.is_meta:
            raise WanSprintError(f"The model file has no {name}. It is damaged, or not a whole model.")
        return found

    def weight_format(self, layer: str) -> tuple[WeightFormat, int]:
        """How the loader holds a linear layer's weight, and in how many bytes."""
        if getattr(self._attribute(self.prefix + layer), "pre_quant_scale", None) is not None:
            raise WanSprintError(
                f"{layer} has a pre_quant_scale, which WanSprint cannot apply. Use another model file."
            )
        spec = self.spec(f"{layer}.weight", torch.float32)
        check_not_codes(spec, "The model that the loader gives")
        parts = spec.source.state_dict("").values() if isinstance(spec.source, QuantizedTensor) else [spec.source]
        is_fp8 = spec.source.dtype in FP8_DTYPES or (self._was_asked_for_fp8 and holds_fp8(self.patcher.load_device))
        format = WeightFormat.PACKED if spec.decode else WeightFormat.FP8_STORED if is_fp8 else WeightFormat.PLAIN
        return format, sum(part.nbytes for part in parts)

    def multiplies_in_nvfp4(self, layer: str) -> bool:
        """As stock ComfyUI would. It expands the weight if the card cannot, or if the file asks for that."""
        is_expanded = getattr(self._attribute(self.prefix + layer), "_full_precision_mm", True)
        return not is_expanded and kitchen.format_of(self.tensor(f"{layer}.weight")) == NVFP4

    def spec(self, name: str, dtype: torch.dtype, tensor: Tensor | None = None) -> WeightSpec:
        """With no patch yet. `tensor` stands in for the file's."""
        if tensor is None and (stored := self.from_file.get(name)):
            return self._scaled_spec(stored, dtype)
        tensor = self.tensor(name) if tensor is None else tensor
        if hasattr(tensor, "tensor_type"):
            return self._gguf_spec(name, tensor, dtype)
        if not isinstance(tensor, QuantizedTensor):
            return self._plain_spec(name, tensor.as_subclass(Tensor).detach(), dtype, 1.0)
        qdata, params = tensor._qdata, tensor._params
        scale = torch.ones(()) if params.scale is None else params.scale
        if qdata.dtype not in FP8_DTYPES or qdata.shape != tensor.shape or scale.dtype.itemsize == 1:
            return WeightSpec(name, tensor, dtype, decode=_dequantized)
        if (stored := scaled_spec(name, qdata.detach(), scale.detach())) is None:
            raise WanSprintError(
                f"The model file holds {name} in a format that WanSprint cannot decode. Use another model file."
            )
        return self._scaled_spec(stored, dtype)

    def centre(self, name: str, device: torch.device) -> Tensor | None:
        """Gives the centre for a block's weight. It is the file's own, so no patch changes it."""
        block = f"{group_of(name)}."
        if block not in self._centres or self._centres[block][0] != self.version:
            image_layers = self._attribute(f"{self.prefix}{block}cross_attn.k_img") is not None
            read = partial(self._unpatched, device)
            self._centres[block] = self.version, centres_of(block, read, image_layers)
        return self._centres[block][1].get(name)

    def _unpatched(self, device: torch.device, name: str) -> Tensor:
        return unpatched(self.spec(name, torch.float32), device)

    def for_merging(self, name: str) -> tuple[Tensor, Callable[..., Tensor]]:
        """As a patch holds a weight: the tensor, and what turns ComfyUI's fp32 copy of it into its values."""
        spec = self.spec(name, torch.float32)
        return spec.source, partial(_values, spec.source.dtype, spec.source_scale, spec.decode)

    def _scaled_spec(self, stored: WeightSpec, dtype: torch.dtype) -> WeightSpec:
        spec = self._plain_spec(stored.name, stored.source, dtype, stored.source_scale)
        return with_row_scales(spec, stored.decode.scales) if isinstance(stored.decode, RowScales) else spec

    def _plain_spec(self, name: str, tensor: Tensor, dtype: torch.dtype, source_scale: float) -> WeightSpec:
        if tensor.dtype in FP8_DTYPES and not holds_fp8(self.patcher.load_device):
            return WeightSpec(
                name, tensor.view(torch.uint8), dtype, decode=partial(from_bytes, tensor.dtype, source_scale)
            )
        return WeightSpec(name, tensor, dtype, source_scale)

    def _gguf_spec(self, name: str, tensor: Tensor, dtype: torch.dtype) -> WeightSpec:
        """ComfyUI-GGUF's tensors carry their type and shape, and any of its layers can decode them."""
        plain = tensor.as_subclass(Tensor).detach()
        if plain.is_floating_point():
            return WeightSpec(name, plain, dtype)
        labels = {"tensor_type": vars(tensor)["tensor_type"], "tensor_shape": tensor.shape}
        decode = partial(_from_gguf, self._gguf_decoder, type(tensor), labels)
        return WeightSpec(name, plain, dtype, decode=decode, decoded_shape=tuple(tensor.shape))

    @cached_property
    def _was_asked_for_fp8(self) -> bool:
        """By the loader's weight_dtype. With dynamic VRAM, the module holds the file's 16-bit tensors all the same."""
        config = getattr(self.patcher.model, "model_config", None)
        return config is not None and not config.quant_config and config.unet_config["dtype"] in FP8_DTYPES

    @cached_property
    def _gguf_decoder(self) -> Callable[[Tensor, torch.dtype], Tensor]:
        for module in self.patcher.model.modules():
            if hasattr(module, "get_weight"):
                return module.get_weight
        raise WanSprintError("WanSprint cannot read this GGUF loader's weights. Load the file with ComfyUI-GGUF.")

    def _attribute(self, key: str) -> Tensor | None:
        found, path = self.patcher.model, ""
        for part in key.split("."):
            path = f"{path}.{part}" if path else part
            replaced = self.patcher.object_patches_backup
            found = replaced[path] if path in replaced else getattr(found, part, None)
        return found


def _starts_alike(stored: Tensor, loaded: Tensor) -> bool:
    """The loader may have cast it."""
    return stored.shape == loaded.shape and torch.equal(stored[0].to(loaded.dtype).float(), loaded[0].cpu().float())


def _dequantized(tensor: Tensor) -> Tensor:
    # The cast comes first, or ComfyUI rounds to 16 bits on the way.
    return tensor.to(torch.float32).dequantize()


def _from_gguf(decoder: Callable[..., Tensor], kind: type[Tensor], labels: dict[str, object], qdata: Tensor) -> Tensor:
    """Labelled afresh, since the loader's own tensor may carry another branch's LoRAs."""
    tensor = qdata.as_subclass(kind)
    vars(tensor).update(labels)
    return decoder(tensor, torch.float32).as_subclass(Tensor)


def _values(
    stored: torch.dtype, source_scale: float, decode: Callable[[Tensor], Tensor] | None, copy: Tensor, **_: object
) -> Tensor:
    if decode:
        return decode(copy if stored.is_floating_point else copy.to(stored))
    return copy if source_scale == 1 else copy.float() * source_scale
