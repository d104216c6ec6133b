"""From a recipe and a model's sizes to blocks that run, where no ComfyUI does that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .attention.choice import choose, working_kernels
from .attention.guard import Tally
from .attention.probe import Site
from .compile.children import Progress
from .compile.ladder import Rung, choose_rung
from .load.trip import Trip
from .model.block import BlockProgram
from .model.bundle import Bundling
from .model.footprint import Footprint
from .model.graphs import BlockConfig
from .model.outline import Outline
from .model.signature import Signature
from .model.weights import with_rotation
from .quantize.choice import choose_kernel
from .quantize.product import KERNELS
from .recipe import Recipe
from .settings import Account, OnProgress


class Programs:
    """For one device. A block's `kind` is whether it is quantized."""

    def __init__(self, outline: Outline, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
        self.outline, self.recipe, self.device, self.dtype = outline, recipe, device, dtype
        kernel = recipe.quantization.kernel if recipe.quantization else None
        self.configs = {
            kind: outline.config(kernel if kind else None) for kind in set(map(self.kind, range(outline.blocks)))
        }
        self.bundlings = {
            kind: Bundling(outline.block_outlines(config, dtype)) for kind, config in self.configs.items()
        }
        self.programs: dict[bool, BlockProgram] = {}
        self.backend: str | None = None
        self.attention: str | None = None

    def kind(self, block: int) -> bool:
        return self.recipe.quantization is not None and block not in self.recipe.quantization.keep_blocks

    @property
    def format(self) -> str | None:
        return KERNELS[self.recipe.quantization.kernel].format if self.recipe.quantization else None

    def site(self, config: BlockConfig) -> Site:
        return Site(self.device, config.attention_dtype(self.dtype), self.outline.head_size)

    def build(self, tally: Tally, account: Account, on_progress: OnProgress, more: Sequence[Signature] = ()) -> Rung:
        """Chooses the attention, and compiles the blocks' graphs and `more`."""
        choices = {}
        for kind, config in self.configs.items() if self.recipe.attention else ():
            assert self.recipe.attention is not None
            on_progress("Trying the attention kernels", 0, "")
            choices[kind] = choice = choose(self.recipe.attention, self.site(config), tally)
            self.attention = choice.backend.name
            told = account.warnings if choice.fell_back else account.lines
            told += [choice.text] * (choice.text not in told)
            on_progress("Trying the attention kernels", 1, "")

        compiling = False

        def on_compile(progress: Progress) -> None:
            nonlocal compiling
            compiling = True
            on_progress("Compiling", progress.fraction, progress.text)

        graphs = {kind: self.outline.signatures(config, self.dtype) for kind, config in self.configs.items()}
        wanted = [*more, *(graph for of in graphs.values() for graph in (of.before, of.after))]
        kernels = working_kernels(Site(self.device, self.dtype, self.outline.head_size))
        rung = choose_rung(wanted, self.recipe.compilation, self.device, kernels, on_compile)
        if compiling:
            on_progress("Compiling", 1, "")
        self.backend = rung.backend
        account.lines.append(rung.text if self.recipe.compilation else "Eager, not compiled.")
        account.warnings += rung.warnings
        for kind, config in self.configs.items():
            program = rung.block_program(graphs[kind], self.site(config))
            self.programs[kind] = replace(program, self_attention=choices[kind].attend) if choices else program
        return rung

    def moved(self, device: torch.device) -> "Programs":
        """For the same weights on another device, which may multiply their codes with another kernel. Not yet built."""
        if (quantization := self.recipe.quantization) is None:
            return Programs(self.outline, self.recipe, device, self.dtype)
        kernel = choose_kernel(str(self.format), device, self.dtype).kernel
        assert kernel is not None
        recipe = replace(self.recipe, quantization=replace(quantization, kernel=kernel.name))
        return Programs(self.outline, recipe, device, self.dtype)

    def footprint(self, kind: bool) -> Footprint:
        outline, codes = self.outline, self.configs[kind].codes
        return Footprint(outline.width, outline.feed_forward, outline.heads, self.dtype, codes, bool(self.backend))

    def bundle(self, block: int, sources: Mapping[str, Trip]) -> Tensor:
        """`sources` has the block's trips, under Wan's own names, with any dtype."""
        bundling, prefix = self.bundlings[self.kind(block)], f"blocks.{block}."
        dtypes = {prefix + name: bundling.outlines[name].dtype for name in self.outline.block_shapes}
        trips = [replace(sources[name], dtype=dtype, rotate=dtype == torch.int8) for name, dtype in dtypes.items()]
        return bundling.filled(prefix, trips, self.device)

    def weights(self, kind: bool, bundle: Tensor) -> dict[str, Tensor]:
        return with_rotation(self.bundlings[kind].views(bundle), self.device, self.dtype)
