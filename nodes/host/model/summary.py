"""Optimize's few lines: how the model runs, which LoRAs it has, and how fast it was."""

import statistics
from typing import TYPE_CHECKING, Any

from comfy.patcher_extension import WrapperExecutor

from ....wansprint.attention.backends import Kind
from ....wansprint.engine.reporter import RESULT, Topic
from ....wansprint.util.errors import figure
from ..prompt import current_node
from ..ui import status
from .blocks import Block

if TYPE_CHECKING:
    from .sprint_patcher import SprintPatcher

PARTS = {Topic.QUANTIZE: "the weights", Topic.COMPILE: "compiling", Topic.ATTENTION: "attention"}
ATTENTIONS = {Kind.EXACT: "exact attention", Kind.EIGHT_BIT: "8-bit attention", Kind.SPARSE: "sparse attention"}


def say_loras(model: "SprintPatcher") -> None:
    if (optimize := model.reporter.optimize) and (loras := model.recipe.loras):
        where = f" for {model.expert} noise" if model.expert else ""
        status.say(optimize.node, f"LoRA{'s' * (len(loras) > 1)}{where}: {', '.join(sorted(map(str, loras)))}.")


def say_setup(model: "SprintPatcher", attention: str | None = None) -> None:
    """Once the engine is built. `attention` is what ran, where that is known."""
    if (optimize := model.reporter.optimize) is None:
        return
    engine, quantization = model.runtime.engine, model.recipe.quantization
    weights = "weights as in the file"
    if quantization and len(quantization.keep_blocks) < engine.config.blocks:
        weights = "partly 8-bit weights" if quantization.keep_blocks else "8-bit weights"
        weights = "the file's 4-bit weights" if quantization.nvfp4_layers else weights
    on_graphs = [isinstance(block, Block) and block.index not in model.runtime.on_stock for block in model.model.blocks]
    compiled = "not compiled"
    if engine.compiled.backend and any(on_graphs):
        compiled = "compiled" if all(on_graphs) else "partly compiled"
    backend = engine.attention_backend
    attention = attention or (ATTENTIONS[backend.kind] if backend else "the model's own attention")
    text = f"{optimize.quality.capitalize()}: {weights}, {compiled}, {attention}."
    nodes = {part: model.reporter.own_node(topic) for topic, part in PARTS.items()}
    if others := [f"node {node} sets {part}" for part, node in nodes.items() if node]:
        text += f" {f'For {model.expert} noise' if model.expert else 'Here'}, {', '.join(others)}."
    status.say(optimize.node, text, RESULT, key=f"setup in {current_node()}")


def sample_and_sum_up(run: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
    """Wraps a sampler's whole run. One line serves all of the node's samplers."""
    model = run.class_obj.model_patcher
    node, stats = model.reporter.optimize.node, model.runtime.stats
    stats.clear()
    result = run(*args, **kwargs)
    backend = model.runtime.engine.attention_backend
    if backend and not stats.heads:
        say_setup(model, ATTENTIONS[Kind.EXACT] if stats.short_calls else "another node's attention")
    else:
        say_setup(model)
    loras = [{"name": lora.name, "strength": lora.strength} for lora in model.recipe.loras]
    error = stats.worst_kept if backend and backend.kind is not Kind.EXACT else 0.0
    ran = {"sampler": current_node(), "expert": model.expert, "loras": loras, "attention_error": error}
    if stats.skipped is not None:
        ran |= {"attention_heads": stats.heads, "attention_skipped": stats.skipped / stats.heads}
    status.record(node, "models", ran)

    facts = status.report_of(node).facts
    if steps := [sampler["step_s"] for sampler in facts.get("samplers", ())]:
        text = f"{figure(statistics.mean(steps))} s a step."
        if sparse := [each for each in facts["models"] if "attention_skipped" in each]:
            skipped = sum(each["attention_skipped"] * each["attention_heads"] for each in sparse)
            text += f" {skipped / sum(each['attention_heads'] for each in sparse):.0%} of attention's work was skipped."
        if worst := max(each["attention_error"] for each in facts["models"]):
            text += f" Where it was checked, attention was within {worst:.1%} of exact."
        status.say(node, text, RESULT, key="steps")
    return result
