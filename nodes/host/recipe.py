"""What the nodes do: check the input at once, and return a clone with one more entry in its recipe."""

import math

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ...wansprint.attention.choice import AttentionPlan
from ...wansprint.compile.options import Compilation, resolve_options
from ...wansprint.engine.recipe import plan_quantization
from ...wansprint.engine.reporter import Reporter, Topic
from ...wansprint.forecast.plan import ForecastPlan
from ...wansprint.graph.run.execution import PLANS, Execution
from ...wansprint.lora.experts import no_part_text, part_for
from ...wansprint.lora.file import LoraFile
from ...wansprint.lora.match import lora_warnings, match_lora
from ...wansprint.quant.quantization import Quantization
from ...wansprint.util.codes import Code, CodedWarning
from ...wansprint.util.errors import WanSprintError, size_text
from .compat.patches import Fused, compute_dtype
from .model.attention import SelfAttention, sample_and_report
from .model.comfy_host import ComfyHost
from .model.forecast import sample_with_forecast
from .model.source import PREFIX
from .model.wan_patcher import WanPatcher
from .model.wrap import wrap
from .prompt import current_node
from .ui import status
from .ui.node_reporter import shown_by

KEEPS_ATTENTION = "This kind of Wan keeps its own attention, {}."


def quantize(model: ModelPatcher, format: str, keep_blocks: str) -> WanPatcher:
    out = wrap(model)
    said = Reporter()
    quantization = quantization_for(out, format, keep_blocks, said)
    if quantization is None:
        out.set_part(Topic.QUANTIZE)
    else:
        _refuse_second(out, Topic.QUANTIZE, out.recipe.quantization, quantization)
        out.set_part(Topic.QUANTIZE, quantization=quantization)
        said.say(Topic.QUANTIZE, _sizes_text(out, quantization))
    for message in said.messages:
        out.note(*message)
    return out


def quantization_for(model: WanPatcher, format: str, keep_blocks: str, said: Reporter) -> Quantization | None:
    """Chooses the format for a model. It may time the kernels, with its progress on the running node."""
    as_stored = model.meta.source.multiplied_as_stored()
    with status.progress(current_node()) as update:
        said.on_progress = shown_by(update)
        place = model.load_device, compute_dtype(model)
        return plan_quantization(format, keep_blocks, model.meta.config, *place, said, ComfyHost(), as_stored)


def compile_blocks(model: ModelPatcher, backend: str, preset: str, options: str) -> WanPatcher:
    compilation = Compilation(backend, resolve_options(preset, options))
    out = wrap(model)
    _refuse_second(out, Topic.COMPILE, out.recipe.compilation, compilation)
    out.set_part(Topic.COMPILE, compilation=compilation)
    text = f"Backend {backend}, preset {preset}."
    if compilation.options:
        text += f" Options: {', '.join(f'{name}={value}' for name, value in compilation.options)}."
    if dict(compilation.options).get("triton.cudagraphs"):
        text += " triton.cudagraphs is not used."
    out.note(Topic.COMPILE, text)
    return out


def set_attention(model: ModelPatcher, mode: str, tolerance: float) -> WanPatcher:
    plan = AttentionPlan.of(mode, tolerance)
    out = wrap(model)
    _refuse_second(out, Topic.ATTENTION, out.recipe.attention, plan)
    layer = why_no_attention(out)
    if layer and mode != "auto":
        raise WanSprintError(f"WanSprint Attention cannot replace this model's {layer}. Take it out, or choose auto.")
    out.set_part(Topic.ATTENTION)
    if layer:
        out.note(Topic.ATTENTION, KEEPS_ATTENTION.format(layer), Code.ATTENTION_NOT_USED)
    else:
        with_attention(out, plan)
        out.note(Topic.ATTENTION, f"Mode {mode}, tolerance {plan.tolerance:g}.")
    return out


def why_no_attention(model: WanPatcher) -> str | None:
    """Names the class of the model's self-attention, if ours cannot replace it."""
    layer = model.meta.blocks[0].self_attn
    return None if isinstance(layer, SelfAttention) or model.meta.needs_lse else type(layer).__name__


def with_attention(model: WanPatcher, plan: AttentionPlan) -> None:
    if model.recipe.attention is None:
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, sample_and_report)
    model.change_recipe(attention=plan)


def set_forecast(model: ModelPatcher, tolerance: float) -> WanPatcher:
    plan = ForecastPlan.of(tolerance)
    out = wrap(model)
    _refuse_second(out, Topic.FORECAST, out.recipe.forecast, plan)
    out.set_part(Topic.FORECAST)
    with_forecast(out, plan)
    out.note(Topic.FORECAST, f"Tolerance {plan.tolerance:g}.")
    return out


def with_forecast(model: WanPatcher, plan: ForecastPlan) -> None:
    if model.recipe.forecast is None:
        model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, sample_with_forecast)
    model.change_recipe(forecast=plan)


def set_executor(model: ModelPatcher, mode: str, plan: str, plan_json: str, profile: str) -> WanPatcher:
    execution = Execution.of(mode, plan, plan_json, profile)
    out = wrap(model)
    execution.check_device(out.load_device)
    _refuse_second(out, Topic.EXECUTOR, out.recipe.execution, execution)
    reason = out.meta.why_no_graph
    if reason:
        raise WanSprintError(f"WanSprint has no graph for this model's {reason}. Take the Executor node out.")
    out.set_part(Topic.EXECUTOR, execution=execution)
    out.note(Topic.EXECUTOR, f"Mode {mode}, {PLANS[execution.plan]}." if mode == "staged" else f"Mode {mode}.")
    for name, text, used in (("plan_json", plan_json, execution.stages), ("profile", profile, execution.costs)):
        if text.strip() and not used:
            out.note(Topic.EXECUTOR, f"{name} is not used with this mode and plan.", Code.INPUT_NOT_USED)
    return out


def _sizes_text(model: WanPatcher, quantization: Quantization) -> str:
    plan = model.plan
    layers = {name: plan.tensors[name] for name in plan.linears if quantization.covers(name)}
    size = plan.size_of(layers)
    in_file = sum(info.file_size for info in layers.values())
    plain = sum(2 * math.prod(info.shape) for info in layers.values())
    text = f"Their {len(layers)} layers take {size_text(size)}, which saves {size_text(plain - size)} against 16 bits"
    text += f"; the file has them in {size_text(in_file)}." if in_file < plain else "."
    if any(info.format.is_packed and plan.formats[name] == quantization.format for name, info in layers.items()):
        name = quantization.format.name.upper()
        text += f" Layers for which VRAM has no room in {name} stay there in the file's own format."
    return text


def _refuse_second(model: WanPatcher, topic: Topic, earlier: object, wanted: object) -> None:
    """Refuses two nodes for one part, since one of them would be ignored. What Optimize chose gives way."""
    if topic in model.recipe.set_by and earlier not in (None, wanted):
        raise WanSprintError(
            f"This model has passed WanSprint {topic.value} (node {model.recipe.set_by[topic]}) with other settings. "
            "Keep one of the two nodes, or branch off before the first."
        )


def fuse(model: ModelPatcher, file: LoraFile, strength: float, expert: str | None = None) -> WanPatcher:
    """Adds a LoRA as patches. `expert` is `high` or `low`, where the node's input says which one this is."""
    out = wrap(model, f"model_{expert}" if expert else "model")
    lora = part_for(file, expert or out.expert)
    if lora is None:
        raise WanSprintError(f"{no_part_text(file, expert or out.expert)} Choose the file for this expert.")
    match = match_lora(lora, out.shapes())
    # add_patches takes one patch a weight, and a weight may have both a pair and a diff.
    for turn in range(max(map(len, match.deltas.values())) if strength else 0):
        deltas = {name: found[turn] for name, found in match.deltas.items() if turn < len(found)}
        out.add_patches({PREFIX + name: Fused(set(), (delta,)) for name, delta in deltas.items()}, strength)
    out.set_part(Topic.FUSE, loras=(*out.recipe.loras, match.added(strength)) if strength else out.recipe.loras)
    out.note(Topic.FUSE, match.describe(strength, expert))

    origin = out.origin
    warnings = list(lora_warnings(lora, match, strength, expert or origin.expert))
    if expert:
        out.wire_as(expert, f"node {current_node()}'s input model_{expert}")
        if origin.expert not in (None, expert):
            text = f"{origin.file} is named as the {origin.expert}-noise expert, and is on model_{expert}. Swapped?"
            warnings.append(CodedWarning(Code.WRONG_EXPERT, text))
    for code, text in warnings:
        out.note(Topic.FUSE, f"Warning: {text}", code)
    out.check_loras()
    return out
