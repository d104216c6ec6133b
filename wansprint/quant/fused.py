"""Adds a weight's LoRAs and rounds it in one Triton kernel. In PyTorch that is a dozen passes over the weight."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ..kernels import tiles
from ..kernels.quantize import FP8
from ..kernels.select import selector
from ..lora.delta import Delta, Method
from ..util.quality import relative_error
from ..util.switches import multiplies_to_fp32
from .format import CHANNEL_DTYPE, RowScaled, Weight, checked_rows
from .spec import WeightSpec

# A row has to fit in one program's registers.
MOST_COLUMNS = 16_384
SOURCE_DTYPES = (FP8, torch.float16, torch.bfloat16, torch.float32)


class FusedFormat(RowScaled):
    """The base of the formats that the kernel can write."""

    least_capability: ClassVar[int]
    """Triton compiles the kernel for cards from this compute capability on."""
    worst_fused_error: ClassVar[float]

    @abstractmethod
    def convert_fused(self, spec: WeightSpec) -> Weight:
        """Converts a spec for which `can_fuse` holds."""

    def can_fuse(self, spec: WeightSpec) -> bool:
        source = spec.source
        fits = source.is_cuda and source.ndim == 2 and source.shape[1] <= MOST_COLUMNS and source.dtype in SOURCE_DTYPES
        is_sum = not spec.patch and not any(delta.needs_weight for delta in spec.deltas)
        return fits and is_sum and self.why_not_fused(source.device) is None

    def why_not_fused(self, device: torch.device) -> str | None:
        if tiles.capability(device) < self.least_capability:
            return "it is not made for this device"
        error = partial(self._fused_error, device)
        return selector.probe((FusedFormat, self.name, device), device, error, self.worst_fused_error).failure

    def run_kernel(
        self, spec: WeightSpec, change: Tensor | None, given: dict[str, Tensor], **rounding: Tensor | float | None
    ) -> Weight:
        """Converts the source plus `change`. `given` are the format's tensors that the kernel only reads."""
        from ..kernels.triton.requantize import requantize

        source = spec.source
        if spec.centre is not None:
            given = {**given, "centre": spec.centre}
        layout = self.full_layout(spec.shape, spec.centre is not None).items()
        parts = {name: source.new_empty(shape, dtype=dtype) for name, (shape, dtype) in layout if name not in given}
        requantize(source, change, spec.source_scale, parts | given, **rounding).run(source.device)  # type: ignore[arg-type]
        return Weight(self, parts | given)

    def _fused_error(self, device: torch.device) -> float:
        """Measures the kernel with two LoRAs on an FP8 weight, once so weak that they barely move it."""
        weight, up, down = torch.randn(3, 256, 256, generator=torch.Generator().manual_seed(0)).to(device)
        weight = (weight * 64).to(FP8)
        factors = (up[:, :16].bfloat16(), down[:16].bfloat16())
        centre = down[-1].to(CHANNEL_DTYPE)
        errors = []
        for strength in (0.01, 4.0):
            expected = weight.float() / 2 + 2 * strength * factors[0].float() @ factors[1].float()
            result = self.convert_fused(WeightSpec("", weight, 0.5, (Delta(factors, strength),) * 2, centre=centre))
            errors.append(relative_error(result.parts["offset"], expected @ centre.float()))
            errors.append(relative_error(result.dequantize(), expected))
            if "sample" in result.parts:
                errors.append(relative_error(result.parts["sample"], checked_rows(expected)))
        return float(torch.tensor(errors).max())  # unlike Python's max, this keeps a NaN


def decoded(spec: WeightSpec) -> WeightSpec:
    """Decodes the source, which the kernel cannot do. The result is new, so `summed` need not copy it."""
    if spec.decode is None or spec.patch:
        return spec
    return replace(spec, source=spec.decode(spec.source), decode=Tensor.contiguous)


def change_of(spec: WeightSpec) -> Tensor | None:
    """Sums the deltas in fp32. Products of 16-bit numbers are exact there, so those factors can use tensor cores."""
    if not spec.deltas:
        return None
    change = spec.source.new_empty(spec.source.shape, dtype=torch.float32)
    for index, delta in enumerate(spec.deltas):
        up, *downs = delta.factors
        is_pair = delta.method is Method.SUM and [down.dtype for down in downs] == [up.dtype]
        if is_pair and multiplies_to_fp32(up.dtype):
            scales = {"beta": min(index, 1), "alpha": delta.strength * delta.scale / spec.source_scale}
            torch.addmm(change, up.flatten(1), downs[0].flatten(1), out_dtype=torch.float32, out=change, **scales)
        else:
            delta.add_to(change if index else change.zero_(), spec.source_scale)
    return change
