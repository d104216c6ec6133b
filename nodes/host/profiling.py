"""What the Profile node does: measures a MODEL's block with its real weights, reports it, and draws it."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import numpy as np
import torch
from comfy.ldm.wan import model as wan
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io
from PIL import Image
from torch import Tensor

from ...wansprint.attention.backends import AttentionSpec, ignoring_context
from ...wansprint.attention.choice import fastest_kernels
from ...wansprint.engine.reporter import DETAIL, RESULT, Level
from ...wansprint.engine.runner import NO_CONTEXT
from ...wansprint.engine.specs import block_specs
from ...wansprint.graph.green import sm_count
from ...wansprint.graph.profile.charts import check_charts, save_charts
from ...wansprint.graph.profile.grid import Grid, parse_sms, parse_tokens
from ...wansprint.graph.profile.profiler import Profiler, Subject, Whole
from ...wansprint.graph.profile.results import FILE, Profile
from ...wansprint.graph.profile.summary import fault_texts, headline_texts, plain_table
from ...wansprint.graph.profile.wan import ON_GRAPHS, SIZES, HostLayer, block_inputs, block_programs
from ...wansprint.kernels.sdpa import AttentionKernel
from ...wansprint.util.cache import key_of
from ...wansprint.util.codes import Code
from ...wansprint.util.errors import WanSprintError
from ...wansprint.weights.formats import WeightFormat
from .compat.changes import Options
from .compat.xformers import OVERRIDE, router_for
from .model.attention import attend
from .model.blocks import Block
from .model.building import why_no_graph_in
from .model.linear import layer_weights
from .model.memory import STOCK_COPIES
from .model.meta_model import wrap
from .model.runtime import Runtime
from .model.sprint_patcher import SprintPatcher
from .prompt import current_node
from .ui import status

WARNING = "Warning:"

log = logging.getLogger(__name__)

FOLDER = "wansprint_profiles"


@dataclass(frozen=True)
class ProfiledBlock:
    model: ModelPatcher
    ours: SprintPatcher
    """The same MODEL over a meta model, which is only read."""
    index: int
    runtime: Runtime

    @staticmethod
    def of(model: ModelPatcher) -> "ProfiledBlock":
        """The first block of the most common kind, since Quantize may keep some as they are."""
        ours = wrap(model)
        model = ours if ours.recipe.replaces_blocks else model  # as after a torch.compile node alone
        blocks = ours.model.diffusion_model.blocks
        formats = {
            i: b.linears["self_attn.q"].weight_format(ours.recipe) for i, b in enumerate(blocks) if isinstance(b, Block)
        }
        if reason := why_no_graph_in(ours.model):
            raise WanSprintError(f"This model cannot be profiled: WanSprint has no graph for its {reason}.")
        [(usual, _)] = Counter(formats.values()).most_common(1)
        return ProfiledBlock(
            model, ours, next(i for i, weight_format in formats.items() if weight_format is usual), ours.own_runtime()
        )

    @property
    def block(self) -> Block:
        return self.ours.model.diffusion_model.blocks[self.index]

    @property
    def weight_format(self) -> WeightFormat:
        return self.block.linears["self_attn.q"].weight_format(self.runtime.recipe)

    def subject(self, token_counts: Sequence[int]) -> Subject:
        self._load(min(token_counts))  # here, so that a failure to compile or load is an error and not a cell's
        block, device, dtype = self.block, self.runtime.device, self.runtime.dtype
        recipe, count, weights = self.runtime.recipe, len(self.ours.model.blocks), self._weights()
        config = recipe.block_config(self.ours.model.config, block.is_quantized(recipe))
        spec = AttentionSpec(device, config.attention_dtype(dtype), block.dim // block.num_heads)
        graphs, attention = block_specs(config, weights, dtype), self._attention(spec)
        programs = block_programs(graphs, weights, attention, SIZES, self._stock_layers())
        kernels = fastest_kernels(spec) if recipe.replaces_blocks else ()
        wholes = [Whole("the real block", self._as_it_runs, count)]
        if recipe.compilation:
            assert block.kind is not None
            uncompiled = self.ours.runtime.engine.runners[block.kind].uncompiled()
            eager = replace(uncompiled, self_attention=ignoring_context(attention))
            wholes.append(Whole("the uncompiled block", lambda tokens: partial(eager, weights, *self._inputs(tokens))))
        cancels = (comfy.model_management.InterruptProcessingException,)
        notes = self._notes(count, max(token_counts))
        return Subject(programs, wholes, self._about(count), notes, kernels, self._make_room, cancels)

    def _stock_layers(self) -> dict[str, HostLayer]:
        """A block on stock code multiplies in its own way, such as in FP8 with the file's scales."""
        if self.runtime.recipe.replaces_blocks:
            return {}
        real, layers = self.model.model.diffusion_model.blocks[self.index], self.block.linears.items()
        return {name: HostLayer(real.get_submodule(name), layer.file_size) for name, layer in layers}

    def _room(self, tokens: int) -> int:
        """What a sampler would ask for."""
        return self.model.memory_required([1, self.model.model.latent_format.latent_channels, 1, 2, 2 * tokens])

    def _load(self, tokens: int) -> None:
        comfy.model_management.load_models_gpu([self.model], memory_required=self._room(tokens))
        self.model.pre_run()

    def _make_room(self, needed: int) -> None:
        """A model whose own layers are timed has to stay loaded, if only in part."""
        needed = min(needed, comfy.model_management.get_total_memory(self.runtime.device))
        if self.runtime.recipe.replaces_blocks:
            comfy.model_management.free_memory(needed, self.runtime.device)
        else:
            comfy.model_management.load_models_gpu([self.model], memory_required=needed)

    def _weights(self) -> dict[str, Tensor]:
        """One more copy of the block, fused and quantized as the recipe says."""
        prefix, runtime = f"blocks.{self.index}.", self.runtime
        names = (name for name, _, _ in self.ours.model.small_tensors if name.startswith(prefix))
        small = {name: self.ours.meta_tensors()[name].dtype for name in names}
        with_names = zip(small, runtime.convert(small.items()), strict=True)
        weights = {name.removeprefix(prefix): weight.qdata for name, weight in with_names}
        layers = self.block.linears.values()
        converted = runtime.convert(
            (layer.key, layer.weight_format(runtime.recipe).dtype(runtime.dtype)) for layer in layers
        )
        quantized = [layer.operand(weight, runtime) for layer, weight in zip(layers, converted, strict=True)]
        return weights | layer_weights(self.block.linears, quantized, runtime)

    def _options(self) -> Options:
        options, runtime = dict(self.model.model_options.get("transformer_options", {})), self.runtime
        router = runtime.toggle and router_for(runtime.toggle, runtime.device, runtime.dtype, options)
        return {**options, OVERRIDE: router} if router else options

    def _attention(self, spec: AttentionSpec) -> AttentionKernel:
        options, recipe = self._options(), self.runtime.recipe
        call: Callable[..., Tensor]
        if recipe.attention or recipe.replaces_blocks:
            chosen = self.ours.runtime.engine.attention(spec)
            place = self.ours.runtime, self.index, self.block.num_heads
            call = partial(attend, *place, options, lambda q, k, v, heads: chosen(q, k, v, heads, NO_CONTEXT))
        else:
            call = partial(wan.optimized_attention, heads=self.block.num_heads, transformer_options=options)
        return lambda q, k, v, _: call(q[None], k[None], v[None])[0]

    def _inputs(self, tokens: int) -> tuple[Tensor, ...]:
        runtime, block = self.runtime, self.block
        copies, image = (
            ON_GRAPHS if runtime.recipe.replaces_blocks else STOCK_COPIES,
            "cross_attn.k_img" in block.linears,
        )
        return block_inputs(tokens, block.dim, block.num_heads, image, runtime.device, runtime.dtype, copies)

    def _as_it_runs(self, tokens: int) -> Callable[[], Tensor]:
        self._load(tokens)
        x, e, freqs, prompt, *images = self._inputs(tokens)
        arguments = {"e": e, "freqs": freqs[:, :, None], "context": torch.cat([*images, prompt], 1)}
        others = {"context_img_len": SIZES["image"] if images else None, "transformer_options": self._options()}
        return partial(self.model.model.diffusion_model.blocks[self.index], x, **arguments, **others)

    def _about(self, count: int) -> dict[str, Any]:
        recipe, block, options = self.runtime.recipe, self.block, self._options()
        dtype = str(self.runtime.dtype).removeprefix("torch.")
        code = "with Compile" if recipe.compilation else "uncompiled" if recipe.replaces_blocks else "on stock code"
        facts = [
            f"Wan block {self.index} of {count}, {block.dim} wide",
            dtype if self.weight_format is WeightFormat.PLAIN else self.weight_format.value,
            code,
        ]
        facts += [f"attention {recipe.attention.mode}"] if recipe.attention else []
        facts += [f"executor {recipe.execution.mode}"] if recipe.execution else []
        return {
            "title": "; ".join(facts),
            "block": self.index,
            "blocks": count,
            "recipe": key_of(recipe),
            "patched_weights": len(self.model.patches),
            "patches": sorted({*self.model.object_patches, *options, *options.get("patches", {})}),
        }

    def _notes(self, count: int, tokens: int) -> list[str]:
        notes = [f"A step is {count} such blocks, and twice that with cfg above 1."]
        if not self.runtime.recipe.replaces_blocks:
            notes.append("The block runs on stock code. Its norms and RoPE are timed in WanSprint's form.")
        elif self.runtime.recipe.compilation:
            notes.append("The nodes are those of the uncompiled block. Compiling fuses most memory-bound ones.")
        device = self.runtime.device
        short = self.model.model_size() + self._room(tokens) > comfy.model_management.get_total_memory(device)
        if device.type != "cpu" and (short or self.model.model.model_lowvram):
            notes.append(f"{WARNING} The weights may not all fit on the card. Streaming the rest makes a step longer.")
        return notes


def profile(
    model: ModelPatcher, token_counts: str, sm_counts: str, warmup: int, runs: int, seconds: float
) -> io.NodeOutput:
    block, node = ProfiledBlock.of(model), current_node()
    tokens = parse_tokens(token_counts, 2 * model.model.latent_format.spacial_downscale_ratio)
    grid = Grid(tokens, parse_sms(sm_counts, sm_count(model.load_device)), warmup, runs, seconds)
    check_charts()
    output = Path(folder_paths.get_output_directory())
    with status.progress(node) as update:

        def on_progress(fraction: float, text: str) -> None:
            update(0.95 * fraction, f"Timing {text}")

        try:
            profiler = Profiler(block.subject(tokens), grid, output / FOLDER, on_progress)
            folder = profiler.folder.relative_to(output).as_posix()
            resumed = profiler.profile["resumed"]
            where = f"Results: {folder}." + f" Resumed with {resumed} of them." * bool(resumed)
            status.say(node, where)
            found = profiler.run()
        finally:
            model.cleanup()
        update(0.95, "Drawing the charts")
        charts = list(save_charts(found, profiler.folder))
    ui = status.say_as_output([(where, logging.INFO), *_lines(found)])
    log.info("WanSprint: %s", plain_table(found))
    ui["files"] = [
        {"filename": name, "subfolder": folder, "type": "output"} for name in (FILE, *(c.name for c in charts))
    ]
    return io.NodeOutput(torch.stack([_pixels(chart) for chart in charts]), json.dumps(found), ui=ui)


def _lines(found: Profile) -> list[tuple[str, Level]]:
    lines: list[tuple[str, Level]] = [(text, RESULT) for text in headline_texts(found)]
    if not found["no_partitions"]:
        counts = ", ".join(f"{row['granted']} (asked for {row['asked']})" for row in found["partitions"])
        lines.append((f"SMs: {counts}.", logging.INFO))
    lines += [(text, Code.PROFILE_LIMITED) for text in fault_texts(found)]
    return [
        *lines,
        *((note, Code.PROFILE_LIMITED if note.startswith(WARNING) else DETAIL) for note in found["notes"]),
    ]


def _pixels(path: Path) -> Tensor:
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image.convert("RGB"))) / 255
