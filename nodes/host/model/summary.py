"""Writes Optimize's lines on a sampler's run: how the model runs, which LoRAs it has, and how fast it was."""

import math
import statistics
from typing import Any

from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ....wansprint.attention.backends import Kind
from ....wansprint.engine.recipe import Recipe
from ....wansprint.engine.reporter import RESULT, Topic
from ....wansprint.util.errors import figure
from ..prompt import current_node
from ..ui import status
from ..ui.node_reporter import NodeReporter
from .blocks import Block
from .wan_model import WanMetaModel

PARTS = {
    Topic.QUANTIZE: "the weights",
    Topic.COMPILE: "compiling",
    Topic.ATTENTION: "attention",
    Topic.FORECAST: "the forecast",
}
LATENTS_PER_TOKEN = 4
ATTENTIONS = {Kind.EXACT: "exact attention", Kind.EIGHT_BIT: "8-bit attention", Kind.SPARSE: "sparse attention"}


def say_loras(reporter: NodeReporter, recipe: Recipe, expert: str | None) -> None:
    if reporter.optimize and recipe.loras:
        what = "LoRAs" if len(recipe.loras) > 1 else "LoRA"
        where = f" for {expert} noise" if expert else ""
        status.say(reporter.optimize.node, f"{what}{where}: {', '.join(sorted(map(str, recipe.loras)))}.")


def say_setup(meta: WanMetaModel, expert: str | None, attention: str | None = None) -> None:
    """Says how the engine is built. `attention` is what ran, where that is known."""
    optimize = meta.branch.reporter.optimize
    if optimize is None:
        return
    engine = meta.branch.engine
    quantization = engine.recipe.quantization
    weights = "weights as in the file"
    if quantization and len(quantization.keep_blocks) < engine.config.blocks:
        weights = quantization.summary()
    on_graphs = [isinstance(block, Block) and not block.ran_on_stock for block in meta.blocks]
    compiled = "not compiled"
    if engine.compiled.backend and any(on_graphs):
        compiled = "compiled" if all(on_graphs) else "partly compiled"
    backend = engine.attention_backend
    attention = attention or (ATTENTIONS[backend.kind] if backend else "the model's own attention")
    text = f"{optimize.quality.capitalize()}: {weights}, {compiled}, {attention}."
    set_by = engine.recipe.set_by
    others = [f"node {set_by[topic]} sets {part}" for topic, part in PARTS.items() if topic in set_by]
    if others:
        text += f" {f'For {expert} noise' if expert else 'Here'}, {', '.join(others)}."
    status.say(optimize.node, text, RESULT, key=f"setup in {current_node()}", folded=True)


def sample_and_sum_up(run: WrapperExecutor, noise: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Wraps a sampler's whole run, and then sums it up. One line serves all of the node's samplers."""
    model = run.class_obj.model_patcher
    result = run(noise, *args, **kwargs)
    node = model.reporter.optimize.node
    stats = model.meta.branch.engine.stats
    backend = model.meta.branch.engine.attention_backend
    attention = None
    if backend and not stats.heads:
        attention = ATTENTIONS[Kind.EXACT] if stats.short_calls else "another node's attention"
    say_setup(model.meta, model.expert, attention)
    loras = [{"name": lora.name, "strength": lora.strength} for lora in model.recipe.loras]
    error = stats.worst_kept if backend and backend.kind is not Kind.EXACT else 0.0
    ran = {"sampler": current_node(), "expert": model.expert, "loras": loras, "attention_error": error}
    ran |= {"quality": model.reporter.optimize.quality, "tokens": math.prod(noise.shape[2:]) // LATENTS_PER_TOKEN}
    if stats.skipped is not None:
        ran |= {"attention_heads": stats.heads, "attention_skipped": stats.skipped / stats.heads}
    status.record(node, "models", ran)

    facts = status.report_of(node).facts
    steps = [sampler["step_s"] for sampler in facts.get("samplers", ()) for _ in sampler["steps_s"]]
    if steps:
        text = f"{figure(statistics.mean(steps))} s a step."
        sparse = [each for each in facts["models"] if "attention_skipped" in each]
        if sparse:
            skipped = sum(each["attention_skipped"] * each["attention_heads"] for each in sparse)
            text += f" {skipped / sum(each['attention_heads'] for each in sparse):.0%} of attention's work was skipped."
        worst = max(each["attention_error"] for each in facts["models"])
        if worst:
            text += f" Where it was checked, attention was within {worst:.1%} of exact."
        status.say(node, text, RESULT, key="steps", folded=True)
    return result
