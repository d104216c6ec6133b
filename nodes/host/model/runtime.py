"""What the meta model's layers and the engine need from ComfyUI and from the MODEL that is loaded."""

from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import comfy.model_management as manager
import torch
from torch import Tensor

from ....wansprint.attention.context import AttentionContext
from ....wansprint.attention.guard import GuardStats
from ....wansprint.engine.builder import Engine
from ....wansprint.engine.recipe import Recipe
from ....wansprint.engine.runner import ModelCall
from ....wansprint.kernels.quantize import FP8, QuantizedWeight
from ....wansprint.util.devices import CancelPoint
from ....wansprint.util.libraries import features
from ....wansprint.weights.convert import WeightSpec, convert_all
from ....wansprint.weights.streaming import Prefetcher, Wanted
from ....wansprint.weights.upload import PINNED_BYTES
from ..compat.changes import Change, Options
from ..compat.kernels import Swap
from ..compat.patches import Patch, with_patches
from ..compat.stock_code import comfyui_functions
from ..compat.xformers import Function, Toggle, foreign_override, with_override
from ..ui.node_reporter import NodeReporter
from .layout import token_layout
from .lazy_weight import LazyWeight, unconverted
from .source import SourceWeights

MetaModel = Any
"""One of ComfyUI's modules with lazy weights, and with `runtime`, `linears`, `lazy_weights` and `small_tensors`."""


class PinnedMemory:
    """Counts the pieces that uploads go through against ComfyUI's limit on pinned RAM. They stay until it ends."""

    def __init__(self) -> None:
        self._counted: set[torch.device] = set()

    def reserve(self, device: torch.device) -> bool:
        """The limit is -1 with --disable-pinned-memory."""
        if device.type == "cuda" and device not in self._counted:
            with features.using("Loading through pinned RAM"):
                if hasattr(manager, "ensure_pin_registerable"):  # since dynamic VRAM, which pins up to the limit
                    manager.ensure_pin_registerable(PINNED_BYTES)
                if manager.TOTAL_PINNED_MEMORY + PINNED_BYTES <= manager.MAX_PINNED_MEMORY:
                    manager.TOTAL_PINNED_MEMORY += PINNED_BYTES
                    self._counted.add(device)
        return device in self._counted


pinned_memory = PinnedMemory()


@dataclass
class Runtime:
    """It never refers to the meta model or its patchers: a cycle would hold the weights until a garbage collection."""

    source: SourceWeights
    device: torch.device
    dtype: torch.dtype
    recipe: Recipe = field(default_factory=Recipe)
    reporter: NodeReporter = field(default_factory=NodeReporter)
    patches: Mapping[str, Sequence[Patch]] = field(default_factory=dict)
    hooked: Mapping[str, Sequence[Patch]] = field(default_factory=dict)
    """The patches of the hook LoRAs that are on in this call."""
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors that other nodes have put in place of the file's."""
    is_loaded: bool = False
    loaded_version: int = 0
    """The source's, when the weights were converted."""
    toggle: Toggle | None = None
    swap: Swap | None = None
    known_kernel: Function | None = None
    verdicts: dict[Hashable, Change | None] = field(default_factory=dict)
    """Of this sampling's self-checks."""
    checked_code: Sequence[object] = ()
    """ComfyUI's functions, as they were in those."""
    on_stock: set[int] = field(default_factory=set)
    """The blocks that a patch has sent to stock code in this sampling."""
    said: set[Hashable] = field(default_factory=set)
    stats: GuardStats = field(default_factory=GuardStats)
    packed: dict[str, Tensor] = field(default_factory=dict)
    """Sources that are kept on the device in the file's own format, and are converted from there."""
    loaded_patches: Mapping[str, Sequence[Patch]] = field(default_factory=dict)
    """A copy of those that the weights on the device have."""
    loads_for_sampler: bool = False
    absent: Sequence[Wanted] = ()
    arrived: set[str] = field(default_factory=set)
    """Those of the absent weights that have come since, to stay."""
    streaming: int = 0
    """The bytes that the prefetcher holds at most."""
    call: ModelCall = field(default_factory=ModelCall)
    samples: Iterator[AttentionContext] | None = None
    """While one of our blocks runs: the contexts for self-attention that is called from the stock code."""
    engine: Engine = field(init=False)
    """Of a Wan model, from when it is loaded."""
    prefetcher: Prefetcher = field(init=False)

    def __post_init__(self) -> None:
        self.prefetcher = Prefetcher((), self.device, pinned=False)

    def stream(self, absent: Sequence[Wanted]) -> None:
        """From now on, these are the weights that are not ready on the device. Blocks then fit their work anew."""
        self.prefetcher.release()
        self.absent, self.arrived = absent, set()
        self.prefetcher = Prefetcher(absent, self.device, bool(absent) and self.pinned)
        pause = CancelPoint(self.device, manager.throw_exception_if_processing_interrupted)
        reserved = partial(self.prefetcher.still_needs, self.streaming if absent else 0)
        self.call = ModelCall(pause=pause, reserved=reserved, sampling=self.call.sampling)

    def begin_call(self, net: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A hook on Wan. Reading the timestep waits for the card, and only the recipe's attention needs it."""
        if (code := comfyui_functions()) != self.checked_code:
            self.verdicts, self.checked_code = {}, code
        if self.arrived:
            self.stream([wanted for wanted in self.absent if wanted[0] not in self.arrived])
        if plan := self.recipe.attention:
            given = dict(zip(("x", "timestep"), args, strict=False)) | kwargs
            self.call.layout = token_layout(net, given, with_given_frames=plan.mode == "sparse")
            self.call.timestep, self.call.video_blocks = float(given["timestep"].max()), len(net.blocks)

    def is_news(self, subject: Hashable) -> bool:
        """True once in a sampling."""
        is_new = subject not in self.said
        self.said.add(subject)
        return is_new

    def foreign_override(self, options: Options) -> Function | None:
        """Another node's attention override, unless it only swaps the kernel."""
        override = foreign_override(options)
        return None if self.swap and override is self.swap.override else override

    def without_swap(self, options: Options) -> Options:
        """For cross-attention on stock code, which no guard would check."""
        is_swapped = self.recipe.attention and foreign_override(options) and not self.foreign_override(options)
        return with_override(options, None) if is_swapped else options

    def assigned_in(self, module: torch.nn.Module) -> Iterator[Tensor]:
        """Its tensors that another node has set since the model was loaded."""
        for tensor in module._parameters.values():
            if tensor is not None and not isinstance(source := unconverted(tensor), LazyWeight):
                yield from [tensor] if all(source is not known for known in self.replaced.values()) else []

    @property
    def pinned(self) -> bool:
        return pinned_memory.reserve(self.device)

    def spec(self, name: str, dtype: torch.dtype) -> WeightSpec:
        spec = self.source.spec(name, dtype, self.replaced.get(name))
        spec = replace(spec, source=self.packed.get(name, spec.source))
        if quantization := self.recipe.quantization:
            spec = replace(spec, rotate=dtype == torch.int8, stock_format=quantization.stock_format)
            if dtype in (FP8, torch.int8) and quantization.covers(name):
                spec = replace(spec, rounds_input=True, centre=self.source.centre(name, self.device))
        key = self.source.prefix + name
        return with_patches(spec, key, self.patches.get(key, ()), self.hooked.get(key, ()))

    def convert(self, wanted: Iterable[tuple[str, torch.dtype]]) -> Generator[QuantizedWeight, None, None]:
        """Each named tensor on the device, patched, in the given dtype."""
        return convert_all([self.spec(name, dtype) for name, dtype in wanted], self.device, self.pinned)

    def read(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A patched copy for other nodes' code, never quantized."""
        spec = self.spec(name, dtype)
        [(values, *_)] = convert_all([spec], device, pinned=False)
        return values.clone() if spec.is_untouched and device.type == "cpu" else values
