"""Converts a weight: to the device, to fp32, every LoRA added, rounded once."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ..kernels import kitchen, tiles
from ..kernels.matmul import dequantized
from ..kernels.quantize import (
    CHANNEL_DTYPE,
    CHECKED_ROWS,
    FP8,
    FP8_DTYPES,
    INT8_MAX,
    NVFP4,
    OFF_GRID_MAX,
    ROWS_FOR_FACTORS,
    SCALED,
    QuantizedWeight,
    barely_moved,
    checked_rows,
    column_factors,
    empty_weight,
    int8_rows,
    quantize_rows,
    round_on_grid,
    sample_of,
    to_rotated,
    weight_in,
    with_centre,
    with_factors,
    with_sample,
)
from ..kernels.select import selector
from ..lora.delta import Delta, Method, add_all, widened
from ..util.quality import relative_error
from ..util.switches import multiplies_to_fp32, torch_defaults
from ..wan.block import Weights, with_rotation
from .centres import centres_of
from .upload import ALIGNMENT, upload_ahead

# A row has to fit in one program's registers.
MOST_COLUMNS = 16_384
# The result's dtype: the lowest compute capability on which Triton compiles it, and the worst error of a right result.
TARGETS = {FP8: (tiles.ADA, 0.05), torch.int8: (tiles.AMPERE, 0.02)}
SOURCES = (FP8, torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True, eq=False)
class WeightSpec:
    name: str
    source: Tensor
    """Only ever read."""
    dtype: torch.dtype
    """Of the result. FP8 and INT8 get one scale a row."""
    source_scale: float = 1.0
    """The scale of an FP8 source."""
    deltas: tuple[Delta, ...] = ()
    decode: Callable[[Tensor], Tensor] | None = None
    """Gives a new fp32 tensor from a source in a format that only the host can read."""
    patch: Callable[[Tensor], Tensor] | None = None
    """A change that is more than a sum. It gets the fp32 weight, and may overwrite it."""
    decoded_shape: tuple[int, ...] | None = None
    rotate: bool = False
    """For INT8 that is to be multiplied with INT8 activations."""
    stock_format: bool = False
    """As in ComfyUI's files, FP8 gets one scale for all rows, and rotated INT8 with no centre factors of 1."""
    rounds_input: bool = False
    """The layer's input is rounded to 8 bits too. Its result then keeps a sample, and may have a centre."""
    centre: Tensor | None = None

    @property
    def has_factors(self) -> bool:
        return self.centre is not None or not self.stock_format

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        return widened(self.decoded_shape or tuple(self.source.shape), self.deltas)

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())

    @property
    def is_untouched(self) -> bool:
        return not (self.deltas or self.patch or self.decode)

    @property
    def tensors(self) -> list[Tensor]:
        of_deltas = [tensor for delta in self.deltas for tensor in delta.tensors]
        return [self.source, *of_deltas] if self.centre is None else [self.source, *of_deltas, self.centre]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "WeightSpec":
        source, rest = tensors[0], iter(tensors[1:])
        deltas = tuple(delta.with_tensors(rest) for delta in self.deltas)
        return replace(self, source=source, deltas=deltas, centre=next(rest, None))


def convert_all(
    specs: Sequence[WeightSpec], device: torch.device, pinned: bool = True
) -> Generator[QuantizedWeight, None, None]:
    """The results in order. Later tensors are copied while earlier ones are worked on."""
    # Allocated first and together: scattered among the fp32 sums, results would pin gigabytes of gaps in a GPU's pool.
    results = deque(allocated(spec, device) for spec in specs if device.type != "cpu")
    with closing(uploaded(specs, device, pinned)) as arrived:
        for spec in arrived:
            result = convert(spec)
            yield _copy_into(result, results.popleft()) if results else result


def unpatched(spec: WeightSpec, device: torch.device) -> Tensor:
    """Gives the file's own values on the device, in fp32."""
    return convert(replace(spec, source=spec.source.to(device), dtype=torch.float32, deltas=(), patch=None)).qdata


def in_place_of(old: QuantizedWeight, result: QuantizedWeight) -> QuantizedWeight:
    """In the memory of an earlier result, which leaves no gaps. On a CPU that may be the source, so not there."""
    return result if old.qdata.is_cpu else _copy_into(result, old)


def uploaded(specs: Sequence[WeightSpec], device: torch.device, pinned: bool) -> Generator[WeightSpec, None, None]:
    """Each spec with its tensors on the device."""
    with closing(upload_ahead([spec.tensors for spec in specs], device, pinned)) as uploads:
        for spec, tensors in zip(specs, uploads, strict=True):
            yield spec.with_tensors(tensors)


@torch_defaults()
def convert(spec: WeightSpec) -> QuantizedWeight:
    """On the device where its tensors are. The result may be the source itself."""
    source = spec.source
    if spec.is_untouched:
        if source.dtype == spec.dtype == FP8:
            scale = torch.full((len(source), 1), spec.source_scale, dtype=torch.float32, device=source.device)
            return _completed(spec, QuantizedWeight(source, scale), source, spec.source_scale)
        if spec.dtype not in SCALED and spec.source_scale == 1:
            return QuantizedWeight(source.to(spec.dtype))
    is_in_format = (spec.rotate or spec.dtype == NVFP4) and kitchen.format_of(source) == spec.dtype
    if is_in_format and not (spec.deltas or spec.patch):
        stored = with_factors(kitchen.as_stored(source), None) if spec.rotate else kitchen.as_stored(source)
        if spec.rounds_input:
            stored = with_sample(stored, dequantized(stored, len(source) // CHECKED_ROWS)[:CHECKED_ROWS])
        if spec.centre is None:
            return stored
        # The file's weights were rounded with no centre, and are multiplied as ComfyUI does.
        return stored._replace(centre=torch.zeros_like(spec.centre), offset=spec.centre.new_zeros(len(source)).float())
    int8_max = OFF_GRID_MAX if is_in_format else INT8_MAX
    if ((spec.dtype == FP8 and not spec.stock_format) or spec.rotate) and not spec.patch:
        if spec.decode:  # the result is new, so `summed` need not copy it
            spec = replace(spec, source=spec.decode(source), decode=Tensor.contiguous)
        if can_fuse(spec.source, spec.deltas, spec.dtype):
            return fuse_and_round(spec, int8_max)
    weight = summed(spec)
    if spec.dtype == FP8:
        result = _completed(spec, QuantizedWeight(weight), weight, spec.source_scale)  # before it is overwritten
        qdata, scale = to_fp8(spec, weight, spec.stock_format)
        return result._replace(qdata=qdata, scale=scale.expand(len(qdata), 1).contiguous())
    weight = weight if spec.source_scale == 1 else weight.mul_(spec.source_scale)
    if spec.dtype == NVFP4:
        return kitchen.to_nvfp4(weight, spec.seed)
    if spec.rotate:
        return _completed(spec, to_rotated(weight, spec.has_factors, int8_max), weight, 1)
    return int8_rows(weight) if spec.dtype == torch.int8 else QuantizedWeight(weight.to(spec.dtype))


def _completed(spec: WeightSpec, result: QuantizedWeight, unrounded: Tensor, unit: float) -> QuantizedWeight:
    """Adds the parts that come from the unrounded weight, which is given in multiples of `unit`."""
    if spec.rounds_input:
        result = with_sample(result, checked_rows(unrounded).float() * unit)
    result = with_centre(result, spec.centre, unrounded)
    return result if result.offset is None else result._replace(offset=result.offset * unit)


def summed(spec: WeightSpec) -> Tensor:
    """In fp32 and in multiples of the source's scale, which folds the dequantizing into each LoRA's matmul."""
    if spec.decode:
        weight = spec.decode(spec.source).contiguous()
    else:
        weight = spec.source.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    weight = add_all(spec.deltas, weight, spec.source_scale)
    return spec.patch(weight.mul_(spec.source_scale)).div_(spec.source_scale) if spec.patch else weight


def to_fp8(spec: WeightSpec, weight: Tensor, one_scale: bool = False) -> tuple[Tensor, Tensor]:
    """Gives the values and their scales. `weight` is the result of `summed`, and is overwritten."""
    rows = weight.reshape(1, -1) if one_scale else weight
    is_on_grid = spec.source.dtype in FP8_DTYPES and _barely_moved(weight, spec.source)
    rounded = round_on_grid(rows, spec.seed) if is_on_grid else quantize_rows(rows)
    assert rounded.scale is not None
    return rounded.qdata.reshape(weight.shape), rounded.scale * spec.source_scale


def allocated(spec: WeightSpec, device: torch.device) -> QuantizedWeight:
    """Room for its result."""
    return empty_weight(spec.shape, spec.dtype, device, spec.rotate, spec.centre is not None, spec.rounds_input)


def _copy_into(result: QuantizedWeight, target: QuantizedWeight) -> QuantizedWeight:
    for tensor, place in zip(result, target, strict=True):
        if tensor is not None and place is not None:
            place.copy_(tensor)
    return target


def _barely_moved(weight: Tensor, qdata: Tensor) -> bool:
    before = sample_of(qdata).float()
    return bool(barely_moved(sample_of(weight) - before, before))


def can_fuse(source: Tensor, deltas: Sequence[Delta], dtype: torch.dtype) -> bool:
    """A DoRA is more than a sum."""
    fits = source.is_cuda and source.ndim == 2 and source.shape[1] <= MOST_COLUMNS and source.dtype in SOURCES
    return fits and not any(delta.needs_weight for delta in deltas) and why_not_fused(source.device, dtype) is None


def fuse_and_round(spec: WeightSpec, int8_max: float = INT8_MAX) -> QuantizedWeight:
    """To FP8 or rotated INT8, in one Triton kernel. In PyTorch it is a dozen passes, which streaming repeats."""
    from ..kernels.triton.requantize import requantize

    source, dtype = spec.source, spec.dtype
    change, on_grid = _change(source, spec.deltas, spec.source_scale), None
    if change is not None and source.dtype == dtype == FP8:
        on_grid = barely_moved(sample_of(change), sample_of(source).float())
    factors = None
    if dtype == torch.int8 and spec.has_factors:
        rows = sample_of(source, ROWS_FOR_FACTORS).float()
        factors = column_factors(rows if change is None else rows + sample_of(change, ROWS_FOR_FACTORS))
    result, launch = requantize(
        source, change, spec.source_scale, dtype, on_grid, spec.seed, factors, int8_max, spec.centre
    )
    launch.run(source.device)
    if not spec.rounds_input:
        return result
    rows = checked_rows(source).float()
    return with_sample(result, (rows if change is None else rows + checked_rows(change)) * spec.source_scale)


def why_not_fused(device: torch.device, dtype: torch.dtype) -> str | None:
    lowest, worst_error = TARGETS[dtype]
    if tiles.capability(device) < lowest:
        return "it is not made for this device"
    error = partial(_fused_error, device, dtype)
    return selector.probe((fuse_and_round, device, dtype), device, error, worst_error).failure


def _fused_error(device: torch.device, dtype: torch.dtype) -> float:
    """Tries two LoRAs on an FP8 weight, once barely moving it."""
    weight, up, down = torch.randn(3, 256, 256, generator=torch.Generator().manual_seed(0)).to(device)
    weight = (weight * 64).to(FP8)
    factors = (up[:, :16].bfloat16(), down[:16].bfloat16())
    centre = down[-1].to(CHANNEL_DTYPE)
    errors = []
    for strength in (0.01, 4.0):
        expected = weight.float() / 2 + 2 * strength * factors[0].float() @ factors[1].float()
        result = fuse_and_round(WeightSpec("", weight, dtype, 0.5, (Delta(factors, strength),) * 2, centre=centre))
        assert result.offset is not None
        errors.append(relative_error(result.offset, expected @ centre.float()))
        errors.append(relative_error(dequantized(result), expected))
    return float(torch.tensor(errors).max())  # which keeps a NaN


def _change(source: Tensor, deltas: Sequence[Delta], source_scale: float) -> Tensor | None:
    """The deltas' sum in fp32. Products of 16-bit numbers are exact there, so those factors can use tensor cores."""
    change = source.new_empty(source.shape, dtype=torch.float32) if deltas else None
    for index, delta in enumerate(deltas):
        assert change is not None
        up, *downs = delta.factors
        is_pair = delta.method is Method.SUM and [down.dtype for down in downs] == [up.dtype]
        if is_pair and multiplies_to_fp32(up.dtype):
            scales = {"beta": min(index, 1), "alpha": delta.strength * delta.scale / source_scale}
            torch.addmm(change, up.flatten(1), downs[0].flatten(1), out_dtype=torch.float32, out=change, **scales)
        else:
            delta.add_to(change if index else change.zero_(), source_scale)
    return change


class FlatWeights:
    """One block's weights in one tensor of bytes. It moves in one copy, and a cast of the model leaves it whole."""

    def __init__(self, meta: Weights, dtype: torch.dtype, stock_format: bool = False) -> None:
        """`meta` gives each weight's shape and dtype, and `dtype` is the activations'."""
        self._meta = meta
        self._dtype = dtype
        self._stock_format = stock_format
        *starts, self._size = accumulate((-(-t.nbytes // ALIGNMENT) * ALIGNMENT for t in meta.values()), initial=0)
        self._starts = dict(zip(meta, starts, strict=True))

    def pack(self, prefix: str, sources: Mapping[str, WeightSpec], device: torch.device) -> Tensor:
        """Converts the block whose names start with `prefix`. The sources also hold the biases outside the blocks."""
        centres = {}
        if "ffn.0.centre" in self._meta:
            image_layers = "cross_attn.k_img.weight" in self._meta
            centres = centres_of(prefix, lambda name: unpatched(sources[name], device), image_layers)
        specs = []
        for name, like in self._meta.items():
            if source := sources.get(prefix + name):
                source = replace(
                    source, dtype=like.dtype, rotate=like.dtype == torch.int8, rounds_input=like.itemsize == 1
                )
                specs.append(replace(source, stock_format=self._stock_format, centre=centres.get(source.name)))
        flat = torch.zeros(self._size, dtype=torch.uint8, device=device)
        views = self.unpack(flat)
        with closing(uploaded(specs, device, pinned=True)) as arrived:
            for spec in arrived:
                name = spec.name.removeprefix(prefix)
                layer = name.removesuffix(".weight")
                _copy_into(convert(spec), QuantizedWeight(views[name]) if layer == name else weight_in(views, layer))
        return flat

    def unpack(self, flat: Tensor) -> dict[str, Tensor]:
        """Views, as the graphs take them."""
        views = {
            name: flat.narrow(0, self._starts[name], like.nbytes).view(like.dtype).view(like.shape)
            for name, like in self._meta.items()
        }
        return with_rotation(views, flat.device, self._dtype)
