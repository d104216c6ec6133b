"""A MODEL's block as the profiler takes it: its graphs with its real weights, and the block itself as it runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.wan import model as wan
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...wansprint.attention.choice import fastest_kernels
from ...wansprint.attention.exact import Attention, on_kernels
from ...wansprint.attention.probe import Site
from ...wansprint.compile.cache import key_of
from ...wansprint.errors import WanSprintError
from ...wansprint.graph.profile.profiler import Subject, Whole
from ...wansprint.graph.profile.wan import ON_GRAPHS, SIZES, HostLayer, block_inputs, block_programs, eager_program
from ...wansprint.model.signature import block_signatures
from ...wansprint.quantize.plan import Form
from .adopt import adopt
from .attention import program_attention
from .blocks import Block, Options, why_no_graph_in
from .linear import layer_weights
from .memory import STOCK_COPIES
from .patcher import SprintPatcher
from .runtime import Runtime
from .toggle import OVERRIDE, TOGGLE, router_for

WARNING = "Warning:"


@dataclass(frozen=True)
class ProfiledBlock:
    model: ModelPatcher
    ours: SprintPatcher
    """The same MODEL over a shell, which is only read."""
    index: int
    runtime: Runtime

    @staticmethod
    def of(model: ModelPatcher) -> "ProfiledBlock":
        """The first block of the most common kind, since Quantize may keep some as they are."""
        ours = adopt(model)
        blocks = ours.model.diffusion_model.blocks
        forms = {i: b.linears["self_attn.q"].form(ours.recipe) for i, b in enumerate(blocks) if isinstance(b, Block)}
        if reason := why_no_graph_in(ours.model):
            raise WanSprintError(f"This model cannot be profiled: WanSprint has no graph for its {reason}.")
        [(usual, _)] = Counter(forms.values()).most_common(1)
        runtime = ours.own_runtime()
        runtime.toggle = ours.attachments.get(TOGGLE)
        return ProfiledBlock(model, ours, next(i for i, form in forms.items() if form is usual), runtime)

    @property
    def block(self) -> Block:
        return self.ours.model.diffusion_model.blocks[self.index]

    @property
    def form(self) -> Form:
        return self.block.linears["self_attn.q"].form(self.runtime.recipe)

    def subject(self, token_counts: Sequence[int]) -> Subject:
        self._load(min(token_counts))  # here, so that a failure to compile or load is an error and not a cell's
        block, device, dtype = self.block, self.runtime.device, self.runtime.dtype
        config, weights = block.config(self.runtime.recipe), self._weights()
        site = Site(device, config.attention_dtype(dtype), block.dim // block.num_heads)
        graphs, attention = block_signatures(config, weights, dtype), self._attention(site)
        recipe, count = self.runtime.recipe, len(self.ours.model.blocks)
        programs = block_programs(graphs, weights, attention, SIZES, self._stock_layers())
        kernels = fastest_kernels(site) if recipe.replaces_blocks else ()
        wholes = [Whole("the real block", self._as_it_runs, count)]
        if recipe.compilation:
            eager = replace(eager_program(graphs, device), kernels=kernels, self_attention=attention)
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
        small = {
            name: table[key].dtype for name, table, key in self.ours.model.small_tensors if name.startswith(prefix)
        }
        brought = zip(small, runtime.bring(small.items()), strict=True)
        weights = {name.removeprefix(prefix): matrix.values for name, matrix in brought}
        layers = self.block.linears.values()
        trips = runtime.bring((layer.key, layer.form(runtime.recipe).dtype(runtime.dtype)) for layer in layers)
        matrices = [layer.operand(matrix, runtime) for layer, matrix in zip(layers, trips, strict=True)]
        return weights | layer_weights(self.block.linears, matrices, runtime)

    def _options(self) -> Options:
        options, runtime = dict(self.model.model_options.get("transformer_options", {})), self.runtime
        router = runtime.toggle and router_for(runtime.toggle, runtime.device, runtime.dtype, options)
        return {**options, OVERRIDE: router} if router else options

    def _attention(self, site: Site) -> Attention:
        options, recipe = self._options(), self.runtime.recipe
        call: Callable[..., Tensor]
        if recipe.attention or recipe.replaces_blocks:
            chosen = on_kernels(fastest_kernels(site), program_attention(self.ours.runtime, site))
            call = partial(self.block.self_attn.attend, chosen, options)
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
            dtype if self.form is Form.PLAIN else self.form.value,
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
