"""Reads the files whose weights are packed or rotated, with the libraries that define those formats."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quant.format import Shape
from ..quant.gguf import GgufDecoder
from ..quant.sources import kitchen_spec
from ..quant.spec import WeightSpec
from ..util.errors import WanSprintError, first_line
from ..util.libraries import required

LISTED_MARKERS = "_quantization_metadata"
CONVROT_GROUP = 256


class KitchenFormat(NamedTuple):
    """Describes how ComfyUI stores one of comfy-kitchen's layouts."""

    layout: str
    values_per_byte: int
    parts: Mapping[str, tuple[str, str | None]]
    """Maps each of the layout's tensors to its key in the file, and to its dtype if the file may hold it as bytes."""
    settings: Mapping[str, object]
    """The settings that a layer's marker may have, with their defaults."""


ONE_SCALE = {"scale": ("weight_scale", None)}
KITCHEN_FORMATS = {
    "int8_tensorwise": KitchenFormat(
        "TensorWiseINT8Layout", 1, ONE_SCALE, {"convrot": False, "convrot_groupsize": CONVROT_GROUP}
    ),
    "nvfp4": KitchenFormat(
        "TensorCoreNVFP4Layout",
        2,
        {"scale": ("weight_scale_2", None), "block_scale": ("weight_scale", "float8_e4m3fn")},
        {},
    ),
    "mxfp8": KitchenFormat("TensorCoreMXFP8Layout", 1, {"scale": ("weight_scale", "float8_e8m0fnu")}, {}),
    "convrot_w4a4": KitchenFormat("TensorCoreConvRotW4A4Layout", 2, ONE_SCALE, {"convrot_groupsize": CONVROT_GROUP}),
    "asym_w4a8_int8": KitchenFormat(
        "AsymW4A8Int8Layout",
        2,
        {
            "scale": ("weight_s_rel", "float8_e4m3fn"),
            "s_channel": ("weight_s_channel", None),
            "codebook": ("weight_codebook", None),
        },
        {"group_size": 16, "convrot_groupsize": CONVROT_GROUP},
    ),
}
KITCHEN_PARTS = {key for format in KITCHEN_FORMATS.values() for key, _ in format.parts.values()}


def markers_of(name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Returns what ComfyUI's markers say of each quantized layer. Those in the metadata may have the file's prefix."""
    try:
        markers = json.loads(metadata.get(LISTED_MARKERS, "{}")).get("layers", {})
        for key in (key for key in tensors if key.endswith(".comfy_quant")):
            markers[key.removesuffix(".comfy_quant")] = json.loads(tensors[key].numpy().tobytes())
        return {layer: {**marker.get("params", {}), **marker} for layer, marker in markers.items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise WanSprintError(f"{name} has a damaged list of its quantized layers. Get a good copy.") from None


def marked_spec(key: str, tensors: Mapping[str, Tensor], marker: Mapping[str, Any]) -> WeightSpec | None:
    """Describes a weight in one of KITCHEN_FORMATS. It returns None if the file lacks a part of it."""
    format = KITCHEN_FORMATS[marker["format"]]
    layer = key.removesuffix("weight")
    codes = tensors[key]
    if codes.ndim != 2 or any(layer + stored not in tensors for stored, _ in format.parts.values()):
        return None
    library = required("comfy_kitchen.tensor", "comfy-kitchen")
    settings = {name: marker.get(name, default) for name, default in format.settings.items()}
    for name, (stored, dtype) in format.parts.items():
        settings[name] = tensors[layer + stored].view(getattr(torch, dtype)) if dtype else tensors[layer + stored]
    shape = (len(codes), codes.shape[1] * format.values_per_byte)
    params = library.get_layout_class(format.layout).Params(**settings, orig_dtype=torch.float32, orig_shape=shape)
    return kitchen_spec(key, library.QuantizedTensor(codes, format.layout, params))


def read_gguf(path: Path) -> dict[str, WeightSpec]:
    """Describes each tensor of a GGUF file under the file's name for it. The tensors stay memory-mapped."""
    gguf = required("gguf")
    try:
        reader = gguf.GGUFReader(path, "c")
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise WanSprintError(f"{path.name} is no whole GGUF file ({first_line(error)}). Download it again.") from None
    decoders: dict[str, GgufDecoder] = {}
    specs = {}
    for tensor in reader.tensors:
        kind = tensor.tensor_type
        reshaped = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = tuple(map(int, reshaped.contents() if reshaped else reversed(tensor.shape)))
        data = torch.from_numpy(tensor.data)
        data = data.view(torch.bfloat16) if kind.name == "BF16" else data
        if data.is_floating_point():
            specs[tensor.name] = WeightSpec(tensor.name, data.view(shape))
        else:
            decoder = decoders.setdefault(kind.name, GgufDecoder(kind.name, partial(_by_gguf, kind)))
            specs[tensor.name] = WeightSpec(tensor.name, data, decode=partial(decoder, shape), decoded_shape=shape)
    return specs


def _by_gguf(kind: object, shape: Shape, blocks: Tensor) -> Tensor:
    values = required("gguf").dequantize(blocks.cpu().numpy(), kind)
    return torch.from_numpy(values).view(shape).to(blocks.device)
