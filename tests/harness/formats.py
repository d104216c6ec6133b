"""A model's tensors in each format that users' checkpoints have."""

import json
from pathlib import Path
from typing import Any

import numpy
import torch

from .random_wan import Tensors, fp8_scaled

KITCHEN_LAYOUTS = {
    "float8_e4m3fn": ("TensorCoreFP8Layout", {}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "int8_tensorwise": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}),
    "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", {}),
    "asym_w4a8_int8": ("AsymW4A8Int8Layout", {}),
}
# Where a block of a K-quant keeps its fp16 scales. The gguf package decodes these types, but cannot encode them.
K_SCALES = {"Q4_K": (slice(0, 4), [8e-5, 6e-4]), "Q6_K": (slice(208, 210), [4e-5])}


def older_fp8(tensors: Tensors, dtype: torch.dtype, scale_shape: tuple[int, ...], with_input_scale: bool) -> Tensors:
    scaled = fp8_scaled(tensors) | {"scaled_fp8": torch.zeros(2, dtype=dtype)}
    for key in [key for key in scaled if key.endswith(".scale_weight")]:
        layer = key.removesuffix("scale_weight")
        scaled[layer + "weight"] = (tensors[layer + "weight"].float() / scaled[key]).to(dtype)
        scaled[key] = scaled[key].reshape(scale_shape)
        if with_input_scale:
            scaled[layer + "scale_input"] = torch.full(scale_shape, 0.05)
    return scaled


def unmarked(tensors: Tensors, dtype: torch.dtype, scale_shape: tuple[int, ...], key: str) -> tuple[Tensors, Tensors]:
    """Quantizes the blocks' linear layers as LightX2V does. Returns the stored tensors and their true weights."""
    stored, true = dict(tensors), {name: tensor.float() for name, tensor in tensors.items()}
    for name in (name for name, tensor in tensors.items() if name.startswith("blocks") and tensor.ndim == 2):
        peak = true[name].abs().amax(1, keepdim=True) if scale_shape else true[name].abs().max()
        scale = peak / (448 if dtype.is_floating_point else 127)
        stored[name] = (true[name] / scale if dtype.is_floating_point else (true[name] / scale).round()).to(dtype)
        stored[name.removesuffix("weight") + key] = scale.reshape(scale_shape)
        true[name] = stored[name].float() * scale
    return stored, true


def by_kitchen(tensors: Tensors, format: str) -> dict[str, Any]:
    """The blocks' linear weights, quantized by ComfyUI's own library."""
    from comfy_kitchen.tensor import QuantizedTensor

    layout, options = KITCHEN_LAYOUTS[format]
    linears = {name: t.float() for name, t in tensors.items() if name.startswith("blocks") and t.ndim == 2}
    return {name: QuantizedTensor.from_float(weight, layout, **options) for name, weight in linears.items()}


def in_comfy_format(tensors: Tensors, settings: dict[str, object], in_metadata: bool) -> tuple[Tensors, dict[str, str]]:
    """Gives the tensors and the metadata."""
    weights = by_kitchen(tensors, str(settings["format"]))
    # So that stock ComfyUI gives the file's own result, with no rounding of the activations.
    settings = {**settings, "full_precision_matrix_mult": True}
    layers = [name.removesuffix(".weight") for name in weights]
    result = dict(tensors)
    for layer in layers:
        result |= weights[f"{layer}.weight"].state_dict(f"{layer}.weight")
        if not in_metadata:
            result[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    listed = json.dumps({"format_version": "1.0", "layers": dict.fromkeys(layers, settings)})
    return result, {"_quantization_metadata": listed} if in_metadata else {}


def write_gguf(path: Path, tensors: Tensors, kind: str, decode: bool = True) -> Tensors:
    """Writes a GGUF with the blocks' linear layers quantized and the rest in F16 and F32. Returns what it holds."""
    import gguf

    writer, quantized, decoded = gguf.GGUFWriter(path, "wan"), gguf.GGMLQuantizationType[kind], dict(tensors)
    rng, known = numpy.random.default_rng(0), dict[int, Any]()
    for name, tensor in tensors.items():
        if not (name.startswith("blocks") and tensor.ndim == 2):
            writer.add_tensor(name, (tensor.half() if tensor.ndim == 2 else tensor.float()).cpu().numpy())
            continue
        if kind in K_SCALES:
            (place, scales), (values, size) = K_SCALES[kind], gguf.GGML_QUANT_SIZES[quantized]
            blocks = rng.integers(256, size=(tensor.numel() // values, size), dtype=numpy.uint8)
            spread = (256 / tensor.shape[1]) ** 0.5
            blocks[:, place] = (numpy.array(scales) * spread).astype(numpy.float16).view(numpy.uint8)
            codes = blocks.reshape(len(tensor), -1)
        else:
            if id(tensor) not in known:  # a benchmark's blocks share their tensors
                known[id(tensor)] = gguf.quantize(tensor.float().numpy(), quantized)
            codes = known[id(tensor)]
        writer.add_tensor(name, codes, raw_dtype=quantized)
        if decode:
            decoded[name] = torch.from_numpy(gguf.dequantize(codes, quantized))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded
