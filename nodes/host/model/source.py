"""Reads the loader's own weights, whatever other branches have done to the module that they share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ....wansprint.quant.format import Shape
from ....wansprint.quant.gguf import GgufDecoder
from ....wansprint.quant.sources import (
    SCALES,
    check_not_codes,
    format_in_file,
    kitchen_spec,
    readable_on,
    scale_of,
    scaled_spec,
)
from ....wansprint.quant.spec import WeightSpec
from ....wansprint.util.errors import WanSprintError
from ....wansprint.util.tensor_file import read_header, read_tensors
from ....wansprint.wan.names import BLOCK
from ....wansprint.weights.model_file import native_names
from ....wansprint.weights.source import Patches, TensorInfo, WeightSource
from ..compat.patches import Patch, are_same, with_patches
from ..compat.unknown_nodes import unknown_nodes

PREFIX = "diffusion_model."

PatchLists = Mapping[str, Sequence[Patch]]


@dataclass(frozen=True, eq=False)
class ComfyPatches(Patches):
    """A patcher's lists of patches, by the source's names."""

    prefix: str = ""
    hooked: PatchLists = field(default_factory=dict)
    """The patches of the hook LoRAs that are on in this call."""

    @staticmethod
    def of(prefix: str, patches: PatchLists, replaced: Mapping[str, Tensor]) -> "ComfyPatches":
        return ComfyPatches(_by_name(prefix, patches), replaced, prefix)

    def with_hooks(self, hooked: PatchLists) -> "ComfyPatches":
        return replace(self, hooked=_by_name(self.prefix, hooked))

    def apply(self, spec: WeightSpec) -> WeightSpec:
        name = spec.name
        return with_patches(spec, self.prefix + name, self.changes.get(name, ()), self.hooked.get(name, ()))

    def are_same(self, changes: Sequence[Any], others: Sequence[Any]) -> bool:
        return are_same(changes, others)

    def differing(self, other: Patches) -> set[str]:
        assert isinstance(other, ComfyPatches)
        return super().differing(other) | self.differing_lists(self.hooked, other.hooked)


def _by_name(prefix: str, patches: PatchLists) -> PatchLists:
    return {key.removeprefix(prefix): list(each) for key, each in patches.items() if isinstance(key, str)}


class SourceWeights(WeightSource):
    """The loader's tensors, named without the `prefix` of the patcher's keys. The meta model fills in `tensors`."""

    def __init__(self, model: ModelPatcher, prefix: str = PREFIX) -> None:
        super().__init__({})
        # It holds the loader's own patcher, since ComfyUI reports a leak if the module outlives all of its patchers.
        while model.parent is not None and model.parent.model is model.model:
            model = model.parent
        self.patcher = model
        self.prefix = prefix
        self.from_file: dict[str, WeightSpec] = {}
        """These take the place of the loader's tensors where that has dropped the file's scales."""
        self._gguf_decoders: dict[object, GgufDecoder] = {}

    @property
    def version(self) -> int:
        """It changes whenever another node may have changed the weights in place."""
        return unknown_nodes.version_of(self.patcher.model)

    def restore_scales(self, path: Path) -> None:
        """Reads the scales that ComfyUI has dropped. It reads them only beside a marker, which LightX2V's files lack.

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
        # If they differ, the loader has decoded them itself, or the file has changed, which `linear_info` refuses.
        if not all(_starts_alike(tensors[name], self.tensor(name)) for name in (scaled[0], scaled[-1])):
            return
        for name in filter(self._is_bare, names):
            spec = scaled_spec(name, tensors[name], scale_of(name, tensors))
            if spec:
                self.from_file[name] = spec
            elif scale_of(name, names) is not None:
                raise WanSprintError(
                    f"{path.name} holds {name} in a format that WanSprint cannot decode. Use another model file."
                )

    def _is_bare(self, name: str) -> bool:
        found = self._attribute(self.prefix + name)
        is_held = isinstance(found, Tensor) and not found.is_meta
        return is_held and not name.endswith(SCALES) and not isinstance(self.tensor(name), QuantizedTensor)

    def tensor(self, name: str) -> Tensor:
        """Returns the loader's unpatched tensor. Never keep it, since ComfyUI moves and replaces these tensors."""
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

    def linear_info(self, layer: str, shape: Shape) -> TensorInfo:
        """Describes how the loader holds a linear layer's weight."""
        if getattr(self._attribute(self.prefix + layer), "pre_quant_scale", None) is not None:
            raise WanSprintError(
                f"{layer} has a pre_quant_scale, which WanSprint cannot apply. Use another model file."
            )
        spec = self.spec(f"{layer}.weight")
        check_not_codes(spec, "The model that the loader gives")
        # With dynamic VRAM the module holds the file's 16-bit tensors, whatever weight_dtype the loader was given.
        config = getattr(self.patcher.model, "model_config", None)
        loaded_as = None if config is None or config.quant_config else config.unet_config["dtype"]
        format = format_in_file(spec, self.patcher.load_device, loaded_as)
        return TensorInfo(shape, format, True, spec.file_size)

    def multiplied_as_stored(self) -> dict[str, Tensor]:
        """Returns the weights, by layer, that stock ComfyUI would multiply in the file's own packed format.

        It expands a weight if the card cannot do that, or if the file asks for it.
        """
        packed = (name.removesuffix(".weight") for name, info in self.tensors.items() if info.format.is_packed)
        layers = (
            name for name in packed if not getattr(self._attribute(self.prefix + name), "_full_precision_mm", True)
        )
        return {layer: self.tensor(f"{layer}.weight") for layer in layers}

    def spec(self, name: str, tensor: Tensor | None = None) -> WeightSpec:
        if tensor is None and name in self.from_file:
            return readable_on(self.patcher.load_device, self.from_file[name])
        tensor = self.tensor(name) if tensor is None else tensor
        if hasattr(tensor, "tensor_type"):
            return self._gguf_spec(name, tensor)
        is_quantized = isinstance(tensor, QuantizedTensor)
        spec = kitchen_spec(name, tensor) if is_quantized else WeightSpec(name, tensor.as_subclass(Tensor).detach())
        if spec is None:
            raise WanSprintError(
                f"The model file holds {name} in a format that WanSprint cannot decode. Use another model file."
            )
        return readable_on(self.patcher.load_device, spec)

    def for_merging(self, name: str) -> tuple[Tensor, Callable[..., Tensor]]:
        """Returns a weight as a patch holds it: the tensor, and what turns ComfyUI's fp32 copy into its values."""
        spec = self.spec(name)
        return spec.source, partial(_values, spec.source.dtype, spec.source_scale, spec.decode)

    def _gguf_spec(self, name: str, tensor: Tensor) -> WeightSpec:
        """ComfyUI-GGUF's tensors carry their type and shape, and any of its layers can decode them."""
        plain = tensor.as_subclass(Tensor).detach()
        if plain.is_floating_point():
            return WeightSpec(name, plain)
        kind = vars(tensor)["tensor_type"]
        if kind not in self._gguf_decoders:
            by_loader = partial(_from_gguf, self._get_weight, type(tensor), kind)
            self._gguf_decoders[kind] = GgufDecoder(kind.name, by_loader)
        shape = tuple(tensor.shape)
        return WeightSpec(name, plain, decode=partial(self._gguf_decoders[kind], shape), decoded_shape=shape)

    @cached_property
    def _get_weight(self) -> Callable[[Tensor, torch.dtype], Tensor]:
        for module in self.patcher.model.modules():
            if hasattr(module, "get_weight"):
                return module.get_weight
        raise WanSprintError("WanSprint cannot read this GGUF loader's weights. Load the file with ComfyUI-GGUF.")

    def _attribute(self, key: str) -> Tensor | None:
        found = self.patcher.model
        path = ""
        for part in key.split("."):
            path = f"{path}.{part}" if path else part
            replaced = self.patcher.object_patches_backup
            found = replaced[path] if path in replaced else getattr(found, part, None)
        return found


def _starts_alike(stored: Tensor, loaded: Tensor) -> bool:
    """Compares the first rows, in the dtype that the loader may have cast to."""
    return stored.shape == loaded.shape and torch.equal(stored[0].to(loaded.dtype).float(), loaded[0].cpu().float())


def _from_gguf(
    decoder: Callable[..., Tensor], subclass: type[Tensor], kind: object, shape: Shape, qdata: Tensor
) -> Tensor:
    """Decodes freshly labelled bytes, since the loader's own tensor may carry another branch's LoRAs."""
    tensor = qdata.as_subclass(subclass)
    vars(tensor).update(tensor_type=kind, tensor_shape=torch.Size(shape))
    return decoder(tensor, torch.float32).as_subclass(Tensor)


def _values(
    stored: torch.dtype, source_scale: float, decode: Callable[[Tensor], Tensor] | None, copy: Tensor, **_: object
) -> Tensor:
    if decode:
        return decode(copy if stored.is_floating_point else copy.to(stored))
    return copy if source_scale == 1 else copy.float() * source_scale
