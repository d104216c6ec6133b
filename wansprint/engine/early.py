"""Starts in the background what `Engine.build` will need, while the host does other work."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import psutil
import torch

from ..attention.backends import AttentionSpec
from ..attention.choice import start_building, working_kernels
from ..compile.children import MAX_CHILDREN, RAM_PER_CHILD
from ..compile.graphs import package_store, start_compiling
from ..compile.spec import GraphSpec
from ..compile.toolchain import missing_compiler, missing_toolkit
from ..kernels.select import selector
from ..wan.config import WanConfig
from .builder import COMPILE_VRAM, specs_of
from .recipe import BlockKind, Recipe

# UMT5-XXL takes this much while it works in 16 bits.
TEXT_ENCODER_BYTES = 12 << 30


@contextmanager
def expecting_compile(attention: AttentionSpec) -> Iterator[None]:
    """Wraps the choice of a format. A card's first choice takes seconds, in which the compilers can start."""
    device = attention.device
    is_first = device.type == "cuda" and not selector.passed_before(device)
    # Trying Triton would take the very seconds that are to be used.
    if not (is_first and _has_room(device) and find_spec("triton")):
        yield
        return
    with package_store.expecting("jit" if missing_compiler() or missing_toolkit() else "aoti", device):
        working_kernels(attention)  # The compile needs these probes, and the choice would only wait for Triton now.
        yield


def build_early(
    recipe: Recipe,
    config: WanConfig,
    device: torch.device,
    dtype: torch.dtype,
    *,
    kinds: Iterable[BlockKind],
    small_dtype: torch.dtype | None,
    more_graphs: Sequence[GraphSpec],
    is_wanted: Callable[[], bool],
) -> None:
    """Starts the compile, unless that may take memory which the host is about to need, and attention's builds."""
    specs = specs_of(recipe, config, dtype, kinds, small_dtype)
    if recipe.compilation and specs and _has_room(device):
        needed = [*more_graphs, *(spec for kind in specs for spec in specs[kind].needed(kind.split))]
        kernels = working_kernels(AttentionSpec(device, dtype, config.head_size))
        start_compiling(needed, recipe.compilation, device, kernels, is_wanted)
    if recipe.attention:
        for each in specs.values():
            start_building(
                recipe.attention, AttentionSpec(device, each.config.attention_dtype(dtype), config.head_size)
            )


def _has_room(device: torch.device) -> bool:
    return device.type != "cuda" or (
        torch.cuda.mem_get_info(device)[0] >= COMPILE_VRAM + TEXT_ENCODER_BYTES
        and psutil.virtual_memory().available >= MAX_CHILDREN * RAM_PER_CHILD + TEXT_ENCODER_BYTES
    )
