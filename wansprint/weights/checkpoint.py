"""A model as safetensors in ComfyUI's FP8 format, written one tensor at a time.

The safetensors library needs all tensors in RAM at once. The format is only a length, a JSON header and the bytes.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import BinaryIO

import torch
from torch import Tensor

from ..kernels.quantize import FP8
from ..util.errors import WanSprintError
from ..util.quality import relative_error
from .convert import WeightSpec, convert, summed, to_fp8, uploaded

DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", FP8: "F8_E4M3", torch.uint8: "U8"}
# Without the second entry, stock ComfyUI casts activations to FP8 with a scale of 1, which clips them.
LAYER_FORMAT = json.dumps({"format": "float8_e4m3fn", "full_precision_matrix_mult": True}).encode()
ALIGNMENT = 8

Entry = tuple[str, torch.dtype, tuple[int, ...]]


class Checkpoint:
    def __init__(self, specs: Sequence[WeightSpec], metadata: Mapping[str, str]) -> None:
        """FP8 weights get one scale a tensor."""
        # The widest dtypes come first and the scales before the FP8 values, so that every tensor is aligned.
        self.specs = sorted(specs, key=lambda spec: -spec.dtype.itemsize)
        layers = [spec.name.removesuffix(".weight") for spec in self.specs if spec.dtype == FP8]
        entries: list[Entry] = [(f"{layer}.weight_scale", torch.float32, ()) for layer in layers]
        entries += [(spec.name, spec.dtype, spec.shape) for spec in self.specs]
        entries += [(f"{layer}.comfy_quant", torch.uint8, (len(LAYER_FORMAT),)) for layer in layers]
        self.header, self.size = _header(entries, metadata)
        self.layers = len(layers)

    def write(
        self, file: BinaryIO, device: torch.device, pinned: bool, on_progress: Callable[[float], None]
    ) -> dict[str, float]:
        """Gives each FP8 weight's relative error against its fp32 sum."""
        file.write(self.header + bytes(4 * self.layers))
        scales, errors = [], {}
        with closing(uploaded(self.specs, device, pinned)) as arrived:
            for spec in arrived:
                on_progress(file.tell() / self.size)
                if spec.dtype == FP8:
                    values, scale, errors[spec.name] = _with_one_scale(spec)
                    scales.append(scale)
                else:
                    values = convert(spec).qdata
                if not (math.isfinite(errors[spec.name]) if spec.dtype == FP8 else values.isfinite().all()):
                    raise WanSprintError(f"{spec.name} holds NaN or infinity. Nothing was saved. Check the strengths.")
                _write(file, values)
        on_progress(1.0)
        file.write(LAYER_FORMAT * self.layers)
        file.seek(len(self.header))
        _write(file, torch.tensor(scales, dtype=torch.float32))
        return errors


def _header(entries: Sequence[Entry], metadata: Mapping[str, str]) -> tuple[bytes, int]:
    """And the whole file's size."""
    table: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for name, dtype, shape in entries:
        end = start + math.prod(shape) * dtype.itemsize
        table[name], start = {"dtype": DTYPES[dtype], "shape": list(shape), "data_offsets": [start, end]}, end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, 8 + len(text) + start


def _with_one_scale(spec: WeightSpec) -> tuple[Tensor, float, float]:
    """The FP8 values, their scale and their error."""
    if spec.is_untouched and spec.source.dtype == FP8:
        return spec.source, spec.source_scale, 0.0
    total = summed(spec)
    qdata, scale = to_fp8(spec, total.clone(), one_scale=True)
    error = relative_error(qdata.float().mul_(scale / spec.source_scale), total) if total.any() else 0.0
    return qdata, float(scale), error


def _write(file: BinaryIO, tensor: Tensor) -> None:
    file.write(tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)


def describe_errors(errors: Mapping[str, float]) -> str:
    """`errors` are those of the FP8 layers, of which there is at least one."""
    worst = max(errors, key=errors.__getitem__)
    return (
        f"{len(errors)} layers are FP8, with one scale each. Relative error against the fp32 sum: "
        f"{sum(errors.values()) / len(errors):.4f} on average, at most {errors[worst]:.4f} ({worst})."
    )
