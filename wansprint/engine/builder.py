"""Turns a recipe and a model's sizes into blocks that run."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..attention.backends import Attention, AttentionSpec, Backend, ignoring_context
from ..attention.choice import AttentionPlan, choose_attention, fastest_kernels, working_kernels
from ..attention.guard import GuardStats
from ..compile.children import MAX_CHILDREN, VRAM_PER_CHILD, Progress
from ..compile.graphs import CompiledGraphs, compile_graphs, package_store
from ..compile.spec import GraphSpec
from ..kernels import kitchen
from ..kernels.sdpa import on_kernels
from ..kernels.select import BlockWork, selector
from ..quant.choice import choose_matmul
from ..util.codes import Code
from ..util.devices import default_dtype
from ..wan.config import WanConfig
from .block import Weights
from .block_check import OutOfLine
from .host import Host
from .memory import BlockMemory
from .recipe import BlockKind, Recipe
from .reporter import DETAIL, Reporter, Topic
from .runner import BlockRunner, ModelCall, chunk_tokens
from .specs import BlockSpecs, block_specs, meta_weights

# The compiling processes together take this much from the card.
COMPILE_VRAM = MAX_CHILDREN * VRAM_PER_CHILD

GetWeights = Callable[[bool], Weights]
"""Returns a block's weights. Given True, it returns them unquantized."""


@dataclass
class Engine:
    """Runs the blocks of one model with one recipe on one device. It holds no weights."""

    recipe: Recipe
    config: WanConfig
    device: torch.device
    dtype: torch.dtype
    reporter: Reporter
    host: Host
    stats: GuardStats
    runners: dict[BlockKind, BlockRunner] = field(default_factory=dict)
    compiled: CompiledGraphs = field(default_factory=lambda: CompiledGraphs({}, None, ""))
    attention_backend: Backend | None = None
    """The backend that was chosen for the recipe's mode."""
    _attentions: dict[AttentionSpec, Attention] = field(default_factory=dict)
    _in_16_bits: dict[BlockKind, BlockRunner] = field(default_factory=dict)

    @property
    def work(self) -> BlockWork:
        return BlockWork(self.config.width, self.config.feed_forward)

    def choices(self) -> dict[str, Any]:
        """Returns what runs, under the names of `Report`'s fields."""
        quantization = self.recipe.quantization
        return {
            "quantize": quantization.format.name if quantization else None,
            "compile": self.compiled.backend,
            "attention": self.attention_backend.name if self.attention_backend else None,
        }

    def kind(self, block: int) -> BlockKind:
        return self.recipe.block_kind(self.config, block)

    def specs(self, kind: BlockKind) -> BlockSpecs:
        return specs_of(self.recipe, self.config, self.dtype, [kind], None)[kind]

    def build(
        self,
        kinds: Iterable[BlockKind],
        small_dtype: torch.dtype | None = None,
        more_graphs: Sequence[GraphSpec] = (),
        needs_lse: bool = False,
        while_compiling: Callable[[], None] = lambda: None,
    ) -> None:
        """Chooses the attention, compiles the graphs, and makes a runner for each kind of block.

        `small_dtype` is that of norms, biases and modulation, where the host keeps them in another than the engine's.
        `needs_lse` asks for attention that also gives its log-sum-exp, as Animate 2 needs. `while_compiling` is
        called if there is a compile to wait for.
        """
        selector.begin_run()
        specs = specs_of(self.recipe, self.config, self.dtype, kinds, small_dtype)
        if not specs:
            return
        # This comes before the compile, since a mode that cannot run should not fail only after a minute.
        for each in specs.values():
            self.attention(_attention_spec(self, each, needs_lse))
        if package_store.is_building:
            while_compiling()
        needed = (specs[kind].needed(kind.split) for kind in specs)
        self.compiled = _compile(self, [*more_graphs, *chain.from_iterable(needed)])
        for kind in specs:
            runner = self.runner(specs[kind], kind.split, needs_lse, self.compiled.backend is not None)
            self.runners[kind] = self.recipe.execution.schedule(runner) if self.recipe.execution else runner

    def attention(self, spec: AttentionSpec) -> Attention:
        """Returns the recipe's attention, else the host's, else SDPA's fastest. Stock blocks ask for it too."""
        if spec not in self._attentions:
            plan = self.recipe.attention
            self._attentions[spec] = self._guarded_attention(plan, spec) if plan else self._plain_attention(spec)
        return self._attentions[spec]

    def runner(self, specs: BlockSpecs, split: bool, needs_lse: bool, is_compiled: bool) -> BlockRunner:
        """Makes a runner for blocks of those graphs."""
        place = _attention_spec(self, specs, needs_lse)
        if is_compiled:
            graphs = {spec.name: self.compiled.graphs[spec] for spec in specs.needed(split)}
        else:
            block = replace(specs.config, kitchen_steps=kitchen.working_steps(self.device, self.dtype))
            specs = BlockSpecs(*(replace(spec, config=block) for spec in specs))
            graphs = {spec.name: spec.eager for spec in specs.needed(split)}
        return BlockRunner(
            specs=specs,
            graphs=graphs,
            self_attention=self.attention(place),
            attention_spec=place,
            kernels=fastest_kernels(place),
            memory=BlockMemory.of(self.config, specs.config, self.dtype, is_compiled),
            host=self.host,
            reporter=self.reporter,
            chunk=chunk_tokens(self.device, is_compiled, specs.config.kernel),
        )

    def run_block(
        self, kind: BlockKind, call: ModelCall, block: int, weights: GetWeights, *inputs: Tensor, **more: Any
    ) -> Tensor:
        """Runs a block as `BlockRunner.run` does. One that loses too much in 8 bits runs in 16 for this sampling.

        That code is not compiled, which would stop the job for long.
        """
        if not call.is_kept(block):
            with suppress(OutOfLine):
                return self.runners[kind].run(call, block, partial(weights, False), *inputs, **more)
            assert call.sampling is not None
            call.sampling.kept_blocks.add(block)
            text = f"{self.block_name(block)} loses too much in 8 bits, so it runs in 16 for this video."
            self.reporter.warn(Topic.QUANTIZE, Code.BLOCK_IN_16_BITS, f"{text} With keep_blocks that is faster.")
        if kind not in self._in_16_bits:
            specs = self.specs(BlockKind(quantized=False))
            needs_lse = self.runners[kind].attention_spec.needs_lse
            self._in_16_bits[kind] = self.runner(specs, kind.split, needs_lse, is_compiled=False)
        size = sum(map(math.prod, self.config.block_shapes.values())) * self.dtype.itemsize
        with_weights = replace(call, reserved=lambda: call.reserved() + size)
        return self._in_16_bits[kind].run(with_weights, block, partial(weights, True), *inputs, **more)

    def block_name(self, block: int) -> str:
        return f"Block {block}" if block < self.config.blocks else f"VACE's block {block - self.config.blocks}"

    def moved(self, device: torch.device) -> "Engine":
        """Builds an engine for the same weights on another device, which may multiply them with another kernel."""
        recipe = self.recipe
        if recipe.quantization:
            format = recipe.quantization.format
            kernel = choose_matmul(format.name, device, self.dtype, self.work, converted_to=format).kernel
            assert kernel is not None
            recipe = replace(recipe, quantization=replace(recipe.quantization, kernel=kernel.name))
        return build(recipe, self.config, device, self.dtype, reporter=self.reporter, host=self.host, stats=self.stats)

    def _guarded_attention(self, plan: AttentionPlan, spec: AttentionSpec) -> Attention:
        reporter = self.reporter
        topic = Topic.ATTENTION
        with reporter.failing_on(topic), reporter.trying(topic, "attention") as check:
            xformers = self.host.allows_xformers(spec)
            candidate = self.host.candidate
            choice = choose_attention(plan, spec, self.stats, xformers, check, candidate, self.work)
        if candidate:
            self.host.say_of_candidate(choice.verdict)
        reporter.say(topic, choice.text, choice.fell_back or logging.INFO)
        if choice.reasons:
            reporter.say(topic, "\n".join(choice.reasons), DETAIL)
        reporter.record(topic, "attention", {"backend": choice.backend.name, "kind": choice.backend.kind.value})
        self.attention_backend = choice.backend
        return choice.attend

    def _plain_attention(self, spec: AttentionSpec) -> Attention:
        chosen = None if spec.needs_lse else self.host.own_attention(spec)
        if chosen is None:
            kernels = fastest_kernels(spec)
            chosen = on_kernels(kernels), f"exact, on SDPA's {next(iter(kernels), 'default')} kernel"
        self.reporter.say(Topic.COMPILE, f"Self-attention: {chosen[1]}.")
        return ignoring_context(chosen[0])


def build(
    recipe: Recipe,
    config: WanConfig,
    device: torch.device,
    dtype: torch.dtype | None = None,
    *,
    reporter: Reporter | None = None,
    host: Host | None = None,
    stats: GuardStats | None = None,
    more_graphs: Sequence[GraphSpec] = (),
) -> Engine:
    """Makes an engine that can run all of the model's blocks, none of them split."""
    dtype = dtype or default_dtype(device)
    engine = Engine(recipe, config, device, dtype, reporter or Reporter(), host or Host(), stats or GuardStats())
    engine.build(map(engine.kind, range(config.blocks)), more_graphs=more_graphs)
    return engine


def _attention_spec(engine: Engine, specs: BlockSpecs, needs_lse: bool) -> AttentionSpec:
    return AttentionSpec(engine.device, specs.config.attention_dtype(engine.dtype), engine.config.head_size, needs_lse)


def specs_of(
    recipe: Recipe, config: WanConfig, dtype: torch.dtype, kinds: Iterable[BlockKind], small_dtype: torch.dtype | None
) -> dict[BlockKind, BlockSpecs]:
    specs = {}
    for kind in dict.fromkeys(kinds):
        block = recipe.block_config(config, kind)
        specs[kind] = block_specs(block, meta_weights(config, block, dtype, small_dtype), dtype)
    return specs


def _compile(engine: Engine, specs: Sequence[GraphSpec]) -> CompiledGraphs:
    reporter = engine.reporter
    device = engine.device
    # They are in a fixed order, since a timing must not decide a cache key.
    kernels = working_kernels(AttentionSpec(device, engine.dtype, engine.config.head_size))
    with reporter.failing_on(Topic.COMPILE), reporter.progress(Topic.COMPILE, "Compiling") as update:

        def on_progress(progress: Progress) -> None:
            update(progress.fraction, progress.text)
            if progress.fraction == 0 and device.type == "cuda":
                engine.host.make_room(device, COMPILE_VRAM)

        compiled = compile_graphs(specs, engine.recipe.compilation, device, kernels, on_progress)
    # After "compiled in 41 s", a second sampler's "already loaded" would read as a contradiction.
    if not (
        compiled.backend
        and compiled.compiled + compiled.cached == 0
        and reporter.has_recorded(Topic.COMPILE, "compile")
    ):
        reporter.say(Topic.COMPILE, compiled.text)
    reporter.warn_all(Topic.COMPILE, compiled.warnings)
    reporter.record(Topic.COMPILE, "compile", compiled.as_dict())
    return compiled
