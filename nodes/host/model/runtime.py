"""What the meta model's layers and the engine need from ComfyUI and from the MODEL that is loaded."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_management as manager
import torch
from comfy.ldm.modules import attention
from torch import Tensor

from ....wansprint.attention.backends import XFORMERS, AttentionSpec
from ....wansprint.attention.guard import GuardStats
from ....wansprint.engine.builder import Engine
from ....wansprint.engine.host import Host
from ....wansprint.engine.recipe import Recipe
from ....wansprint.engine.runner import ModelCall
from ....wansprint.kernels.quantize import QuantizedWeight
from ....wansprint.kernels.sdpa import AttentionKernel
from ....wansprint.util.devices import CancelPoint
from ....wansprint.util.libraries import features
from ....wansprint.weights.convert import WeightSpec, convert_all
from ....wansprint.weights.streaming import Prefetcher
from ....wansprint.weights.upload import PINNED_BYTES
from ..compat.patches import Patch, with_patches
from ..compat.xformers import Toggle
from ..ui.node_reporter import NodeReporter
from .source import SourceWeights

MetaModel = Any
"""One of ComfyUI's modules with its weights on meta, and with `runtime`, `linears` and `small_tensors`."""


# Kernels that a user asked for with one of ComfyUI's flags. They may well beat SDPA on that card.
CHOSEN_AT_START = ("attention_sage", "attention_flash")


class ComfyHost(Host):
    def __init__(self, toggle: Toggle | None) -> None:
        self.toggle = toggle

    def free_memory(self, device: torch.device) -> float:
        return manager.get_free_memory(device) - manager.extra_reserved_memory()

    def make_room(self, device: torch.device, size: int) -> None:
        manager.free_memory(size, device)
        self.empty_cache()

    def empty_cache(self) -> None:
        manager.soft_empty_cache()

    def allows_xformers(self, spec: AttentionSpec) -> bool:
        return self.toggle is None or self.toggle.allows(spec)

    def own_attention(self, spec: AttentionSpec) -> tuple[AttentionKernel, str] | None:
        """The xformers toggle decides, else ComfyUI's flags."""
        if self.toggle and self.toggle.allows(spec):
            return XFORMERS.attend, f"exact, on xformers, as node {self.toggle.node} asks"
        if (name := attention.optimized_attention.__name__) in CHOSEN_AT_START:
            return _comfy_attention, f"{name}, which ComfyUI was started with"
        return None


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
    toggle: Toggle | None = None
    stats: GuardStats = field(default_factory=GuardStats)
    packed: dict[str, Tensor] = field(default_factory=dict)
    """Sources that are kept on the device in the file's own format, and are converted from there."""
    streaming: int = 0
    """The bytes that the prefetcher holds at most."""
    call: ModelCall = field(default_factory=ModelCall)
    engine: Engine = field(init=False)
    """Of a Wan model, from when it is loaded."""
    prefetcher: Prefetcher = field(init=False)

    def __post_init__(self) -> None:
        self.prefetcher = Prefetcher((), self.device, pinned=False)

    def stream(self, absent: Sequence[tuple[str, torch.dtype]]) -> None:
        """From now on, these are the weights that are not ready on the device. Blocks then fit their work anew."""
        self.prefetcher.release()
        self.prefetcher = Prefetcher(absent, self.device, bool(absent) and self.pinned)
        pause = CancelPoint(self.device, manager.throw_exception_if_processing_interrupted)
        self.call = ModelCall(pause=pause, reserved=self.streaming if absent else 0)

    def begin_call(self, net: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A hook on Wan. Reading the timestep waits for the card, and only the recipe's attention needs it."""
        if self.recipe.attention:
            given = dict(zip(("x", "timestep"), args, strict=False)) | kwargs
            sides = zip(given["x"].shape[-3:], net.patch_size, strict=True)  # type: ignore[arg-type]
            frames, rows, columns = (-(-side // patch) for side, patch in sides)
            self.call.grid = frames, rows, columns
            self.call.timestep = float(given["timestep"].max())

    @property
    def pinned(self) -> bool:
        return pinned_memory.reserve(self.device)

    def spec(self, name: str, dtype: torch.dtype) -> WeightSpec:
        spec = self.source.spec(name, dtype)
        rotate = dtype == torch.int8 and self.recipe.quantization is not None
        spec = replace(spec, source=self.packed.get(name, spec.source), rotate=rotate)
        key = self.source.prefix + name
        return with_patches(spec, key, self.patches.get(key, ()))

    def convert(self, wanted: Iterable[tuple[str, torch.dtype]]) -> Generator[QuantizedWeight, None, None]:
        """Each named tensor on the device, patched, in the given dtype."""
        return convert_all([self.spec(name, dtype) for name, dtype in wanted], self.device, self.pinned)


def _comfy_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return attention.optimized_attention(q[None], k[None], v[None], heads=heads)[0]
