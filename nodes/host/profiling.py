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
from .compat.changes import Options
from .compat.xformers import OVERRIDE, TOGGLE, router_for
from .model.attention import attend
from .model.blocks import Block
from .model.memory import STOCK_COPIES
from .model.wan_patcher import WanPatcher
from .model.wrap import wrap
from .prompt import current_node
from .ui import status

WARNING = "Warning:"

log = logging.getLogger(__name__)

FOLDER = "wansprint_profiles"


@dataclass(frozen=True)
class ProfiledBlock:
    model: ModelPatcher
    ours: WanPatcher
    """The same MODEL over a meta model, which is only read."""
    index: int

    @staticmethod
    def of(model: ModelPatcher) -> "ProfiledBlock":
        """Picks the first block of the most common format, since Quantize may keep some as they are."""
        ours = wrap(model)
        if ours.meta.why_no_graph:
            raise WanSprintError(
                f"This model cannot be profiled: WanSprint has no graph for its {ours.meta.why_no_graph}."
            )
        blocks = [block for block in ours.meta.net.blocks if isinstance(block, Block)]
        formats = {block.index: ours.plan.formats[block.linears["self_attn.q"].key] for block in blocks}
        [(usual, _)] = Counter(formats.values()).most_common(1)
        index = next(index for index, format in formats.items() if format == usual)
        # After a torch.compile node alone, `model` is still a stock one.
        return ProfiledBlock(ours if ours.recipe.replaces_blocks else model, ours, index)

    @property
    def block(self) -> Block:
        return self.ours.meta.net.blocks[self.index]

    def subject(self, token_counts: Sequence[int]) -> Subject:
        self._load(min(token_counts))  # here, so that a failure to compile or load is an error and not a cell's
        meta = self.ours.meta
        recipe = self.ours.recipe
        dtype = self.ours.plan.dtype
        count = len(meta.blocks)
        weights = self.ours.new_store().copy_of_block(f"blocks.{self.index}.", meta.config.block_shapes)
        config = recipe.block_config(meta.config, recipe.block_kind(meta.config, self.index))
        spec = AttentionSpec(self.ours.load_device, config.attention_dtype(dtype), meta.config.head_size)
        attention = self._attention(spec)
        programs = block_programs(block_specs(config, weights, dtype), weights, attention, SIZES, self._stock_layers())
        kernels = fastest_kernels(spec) if recipe.replaces_blocks else ()
        wholes = [Whole("the real block", self._as_it_runs, count)]
        if recipe.compilation:
            assert self.block.kind is not None
            uncompiled = meta.branch.engine.runners[self.block.kind].uncompiled()
            eager = replace(uncompiled, self_attention=ignoring_context(attention))
            wholes.append(Whole("the uncompiled block", lambda tokens: partial(eager, weights, *self._inputs(tokens))))
        cancels = (comfy.model_management.InterruptProcessingException,)
        notes = self._notes(count, max(token_counts))
        return Subject(programs, wholes, self._about(count), notes, kernels, self._make_room, cancels)

    def _stock_layers(self) -> dict[str, HostLayer]:
        """Returns the layers of a block on stock code. They multiply in their own way, such as in FP8."""
        if self.ours.recipe.replaces_blocks:
            return {}
        real = self.model.model.diffusion_model.blocks[self.index]
        tensors = self.ours.plan.tensors
        layers = self.block.linears.items()
        return {name: HostLayer(real.get_submodule(name), tensors[layer.key].file_size) for name, layer in layers}

    def _room(self, tokens: int) -> int:
        """Returns the bytes that a sampler would ask for."""
        return self.model.memory_required([1, self.model.model.latent_format.latent_channels, 1, 2, 2 * tokens])

    def _load(self, tokens: int) -> None:
        comfy.model_management.load_models_gpu([self.model], memory_required=self._room(tokens))
        self.model.pre_run()

    def _make_room(self, needed: int) -> None:
        """Frees memory. A model whose own layers are timed has to stay loaded, if only in part."""
        needed = min(needed, comfy.model_management.get_total_memory(self.ours.load_device))
        if self.ours.recipe.replaces_blocks:
            comfy.model_management.free_memory(needed, self.ours.load_device)
        else:
            comfy.model_management.load_models_gpu([self.model], memory_required=needed)

    def _options(self) -> Options:
        options = dict(self.model.model_options.get("transformer_options", {}))
        toggle = self.ours.attachments.get(TOGGLE)
        router = toggle and router_for(toggle, self.ours.load_device, self.ours.plan.dtype, options)
        return {**options, OVERRIDE: router} if router else options

    def _attention(self, spec: AttentionSpec) -> AttentionKernel:
        options = self._options()
        call: Callable[..., Tensor]
        if self.ours.recipe.attention or self.ours.recipe.replaces_blocks:
            chosen = self.ours.meta.branch.engine.attention(spec)
            place = self.ours.meta.branch, self.index, self.block.num_heads
            call = partial(attend, *place, options, lambda q, k, v, heads: chosen(q, k, v, heads, NO_CONTEXT))
        else:
            call = partial(wan.optimized_attention, heads=self.block.num_heads, transformer_options=options)
        return lambda q, k, v, _: call(q[None], k[None], v[None])[0]

    def _inputs(self, tokens: int) -> tuple[Tensor, ...]:
        copies = ON_GRAPHS if self.ours.recipe.replaces_blocks else STOCK_COPIES
        sizes = self.block.dim, self.block.num_heads, self.block.has_image_layers
        return block_inputs(tokens, *sizes, self.ours.load_device, self.ours.plan.dtype, copies)

    def _as_it_runs(self, tokens: int) -> Callable[[], Tensor]:
        self._load(tokens)
        x, e, freqs, prompt, *images = self._inputs(tokens)
        arguments = {"e": e, "freqs": freqs[:, :, None], "context": torch.cat([*images, prompt], 1)}
        others = {"context_img_len": SIZES["image"] if images else None, "transformer_options": self._options()}
        return partial(self.model.model.diffusion_model.blocks[self.index], x, **arguments, **others)

    def _about(self, count: int) -> dict[str, Any]:
        recipe = self.ours.recipe
        options = self._options()
        format = self.ours.plan.formats[self.block.linears["self_attn.q"].key]
        code = "with Compile" if recipe.compilation else "uncompiled" if recipe.replaces_blocks else "on stock code"
        facts = [
            f"Wan block {self.index} of {count}, {self.block.dim} wide",
            format.label,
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
        if not self.ours.recipe.replaces_blocks:
            notes.append("The block runs on stock code. Its norms and RoPE are timed in WanSprint's form.")
        elif self.ours.recipe.compilation:
            notes.append("The nodes are those of the uncompiled block. Compiling fuses most memory-bound ones.")
        device = self.ours.load_device
        short = self.model.model_size() + self._room(tokens) > comfy.model_management.get_total_memory(device)
        if device.type != "cpu" and (short or self.model.model.model_lowvram):
            notes.append(f"{WARNING} The weights may not all fit on the card. Streaming the rest makes a step longer.")
        return notes


def profile(
    model: ModelPatcher, token_counts: str, sm_counts: str, warmup: int, runs: int, seconds: float
) -> io.NodeOutput:
    block = ProfiledBlock.of(model)
    node = current_node()
    tokens = parse_tokens(token_counts, 2 * model.model.latent_format.spacial_downscale_ratio)
    sms = parse_sms(sm_counts, sm_count(model.load_device))
    grid = Grid(tuple(tokens), sms, warmup, runs, seconds, tuple(tokens.values()))
    check_charts()
    output = Path(folder_paths.get_output_directory())
    with status.progress(node) as update:

        def on_progress(fraction: float, text: str) -> None:
            update(0.95 * fraction, f"Timing {text}")

        try:
            profiler = Profiler(block.subject(grid.token_counts), grid, output / FOLDER, on_progress)
            folder = profiler.folder.relative_to(output).as_posix()
            resumed = profiler.profile["resumed"]
            where = f"Results: {folder}. Resumed with {resumed} of them." if resumed else f"Results: {folder}."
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
