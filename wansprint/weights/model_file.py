"""A Wan model on disk or on the Hub, read with no host: its sizes alone, or its weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..kernels.quantize import FP8_DTYPES
from ..util.errors import WanSprintError
from ..util.hub import local_model
from ..util.tensor_file import read_header, read_tensors
from ..wan.config import WanConfig
from ..wan.names import from_diffusers
from .convert import WeightSpec
from .folder import UNUSED, read_configs, read_folder

Value = TypeVar("Value")

PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.")
CONFIGS = ("model_index.json", "config.json", "transformer/config.json", "transformer_2/config.json")
WEIGHTS = (*CONFIGS, "diffusion_pytorch_model*.safetensors*", "transformer*/*.safetensors*")
SCALES = ("weight_scale", "scale_weight")
# What FP8 files hold for ComfyUI's own matmuls.
MARKS = ("scaled_fp8", "comfy_quant", "input_scale", "scale_input")
BY_NODE = "Load it in ComfyUI, and use WanSprint Save."


@dataclass(frozen=True)
class StoredModel:
    name: str
    config: WanConfig
    settings: Mapping[str, Any]
    """What ComfyUI's loader cannot tell from the shapes."""
    specs: Mapping[str, WeightSpec]
    """Under Wan's own names, with no LoRA, each to its source's dtype."""


def read_wan_configs(model: str) -> list[WanConfig]:
    """Of each expert. It reads no weight, so a file may end after its header."""
    path = local_model(model, CONFIGS)
    if path.is_dir():
        return [WanConfig.of_config(config) for config in read_configs(path, model)]
    shapes, metadata = read_header(path, path.name)
    return [WanConfig.of_shapes(_native(shapes), _settings(metadata, path.name), path.name)]


def read_models(model: str) -> list[StoredModel]:
    """One, or the high-noise expert and the low-noise one. The tensors stay mapped from their files."""
    path = local_model(model, WEIGHTS)
    if not path.is_dir():
        tensors, metadata = read_tensors(path, path.name)
        return [_stored(path.name, _native(tensors), _settings(metadata, path.name))]
    return [
        _stored(each.name, each.native_tensors(lambda shard: read_tensors(shard, shard.name)[0]), each.settings)
        for each in read_folder(path, model)
    ]


def _native(table: Mapping[str, Value]) -> dict[str, Value]:
    """Of a checkpoint that also holds a VAE or a text encoder, only the transformer."""
    prefix = next((prefix for prefix in PREFIXES if any(name.startswith(prefix) for name in table)), "")
    own = (name for name in table if name.startswith(prefix) and UNUSED not in name)
    named = {name.removeprefix(prefix): table[name] for name in own}
    return named if "head.modulation" in named else {from_diffusers(name): value for name, value in named.items()}


def _settings(metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata.get("config", "{}")).get("transformer", {}))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise WanSprintError(f"{name} has a damaged config in its metadata. Get a good copy of the file.") from None


def _stored(name: str, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> StoredModel:
    weights = {key: tensor for key, tensor in tensors.items() if key.rpartition(".")[2] not in (*SCALES, *MARKS)}
    specs = {
        key: WeightSpec(key, tensor, tensor.dtype, _source_scale(name, key, tensors)) for key, tensor in weights.items()
    }
    shapes = {key: spec.shape for key, spec in specs.items()}
    config = WanConfig.of_shapes(shapes, settings, name)
    _check_blocks(name, config, shapes)
    return StoredModel(name, config, settings, specs)


def _source_scale(name: str, key: str, tensors: Mapping[str, Tensor]) -> float:
    layer, _, part = key.rpartition(".")
    scales = [tensors[f"{layer}.{scale}"] for scale in SCALES if part == "weight" and f"{layer}.{scale}" in tensors]
    is_plain = tensors[key].dtype in (*FP8_DTYPES, torch.float16, torch.bfloat16, torch.float32)
    is_scalar = all(scale.numel() == 1 and scale.itemsize > 1 and float(scale) > 0 for scale in scales)
    if not (is_plain and is_scalar) or part == "pre_quant_scale":
        raise WanSprintError(f"{name} holds {key} in a format that only ComfyUI can decode. {BY_NODE}")
    return float(scales[0]) if scales else 1.0


def _check_blocks(name: str, config: WanConfig, shapes: Mapping[str, Sequence[int]]) -> None:
    for block in range(config.blocks):
        for key, shape in config.block_shapes.items():
            if shapes.get(f"blocks.{block}.{key}") != shape:
                raise WanSprintError(f"{name} has no blocks.{block}.{key} of the right size. It is not a whole model.")
