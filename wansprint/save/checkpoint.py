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

from ..errors import WanSprintError
from ..load.trip import Trip, arrivals, finish, summed, to_fp8
from ..numerics import relative_error
from ..quantize.fp8 import FP8

DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", FP8: "F8_E4M3", torch.uint8: "U8"}
# Without the second entry, stock ComfyUI casts activations to FP8 with a scale of 1, which clips them.
LAYER_FORMAT = json.dumps({"format": "float8_e4m3fn", "full_precision_matrix_mult": True}).encode()
ALIGNMENT = 8

Entry = tuple[str, torch.dtype, tuple[int, ...]]


class Checkpoint:
    def __init__(self, trips: Sequence[Trip], metadata: Mapping[str, str]) -> None:
        """FP8 trips get one scale a tensor."""
        # The widest dtypes come first and the scales before the codes, so that every tensor is aligned.
        self.trips = sorted(trips, key=lambda trip: -trip.dtype.itemsize)
        layers = [trip.name.removesuffix(".weight") for trip in self.trips if trip.dtype == FP8]
        entries: list[Entry] = [(f"{layer}.weight_scale", torch.float32, ()) for layer in layers]
        entries += [(trip.name, trip.dtype, trip.shape) for trip in self.trips]
        entries += [(f"{layer}.comfy_quant", torch.uint8, (len(LAYER_FORMAT),)) for layer in layers]
        self.header, self.size = _header(entries, metadata)
        self.layers = len(layers)

    def write(
        self, file: BinaryIO, device: torch.device, pinned: bool, on_progress: Callable[[float], None]
    ) -> dict[str, float]:
        """Gives each FP8 weight's relative error against its fp32 sum."""
        file.write(self.header + bytes(4 * self.layers))
        scales, errors = [], {}
        with closing(arrivals(self.trips, device, pinned)) as arrived:
            for trip in arrived:
                on_progress(file.tell() / self.size)
                if trip.dtype == FP8:
                    values, scale, errors[trip.name] = _with_one_scale(trip)
                    scales.append(scale)
                else:
                    values = finish(trip).values
                if not (math.isfinite(errors[trip.name]) if trip.dtype == FP8 else values.isfinite().all()):
                    raise WanSprintError(f"{trip.name} holds NaN or infinity. Nothing was saved. Check the strengths.")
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


def _with_one_scale(trip: Trip) -> tuple[Tensor, float, float]:
    """The codes, their scale and their error."""
    if trip.is_untouched and trip.source.dtype == FP8:
        return trip.source, trip.unit, 0.0
    total = summed(trip)
    codes, scale = to_fp8(trip, total.clone(), one_scale=True)
    assert scale is not None
    error = relative_error(codes.float().mul_(scale / trip.unit), total) if total.any() else 0.0
    return codes, float(scale), error


def _write(file: BinaryIO, tensor: Tensor) -> None:
    file.write(tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
