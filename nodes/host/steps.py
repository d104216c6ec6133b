"""What the nodes do: check the input at once, and return a clone with one more entry in its recipe."""

import logging
import uuid
from dataclasses import replace

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ...wansprint.attention.backends import SPARSE
from ...wansprint.attention.choice import AttentionPlan
from ...wansprint.attention.probe import Site, probe
from ...wansprint.compile.options import Compilation, resolve_options
from ...wansprint.errors import WanSprintError
from ...wansprint.graph.run.execution import PLANS, Execution
from ...wansprint.quantize.choice import choose_kernel
from ...wansprint.quantize.plan import Form, Quantization, parse_blocks
from ...wansprint.units import size_text
from .adopt import adopt
from .attention import SelfAttention, sample_and_report
from .blocks import why_no_graph_in
from .linear import Linear
from .notes import Role
from .patcher import SprintPatcher
from .shell_patcher import RECIPE
from .source import compute_dtype


def quantize(model: ModelPatcher, format: str, keep_blocks: str) -> SprintPatcher:
    out = adopt(model)
    net = out.model.diffusion_model
    kept = parse_blocks(keep_blocks, len(net.blocks))
    # A VACE block goes with the block that it feeds.
    feeders = getattr(net, "vace_layers_mapping", {})
    blocks = kept, frozenset(feeders[block] for block in kept if block in feeders)
    layers = [layer for layer in out.model.linears if Quantization("", *blocks).covers(layer.name)]
    sizes = frozenset(size for layer in layers for size in layer.weight.shape)
    choice = choose_kernel(format, out.load_device, compute_dtype(out), sizes)
    for warning in choice.warnings(out.load_device):
        out.note(Role.QUANTIZE, warning, logging.WARNING)
    if (kernel := choice.kernel) is None:
        return out
    quantization = Quantization(kernel.name, *blocks)
    _refuse_second(out, Role.QUANTIZE, out.recipe.quantization, quantization)
    out.set_attachments(RECIPE, replace(out.recipe, quantization=quantization))
    out.patches_uuid = uuid.uuid4()  # the weights change
    text = f"{quantization.form.value}, scaled per row, in {len(layers)} layers. {choice.why}".strip()
    if any(layer.in_file is Form.PACKED for layer in layers):
        text += f" Layers for which VRAM has no room in {kernel.format.upper()} stay there in the file's own codes."
    if quantization.keep_blocks:
        text += f" Kept as in the file: blocks {', '.join(map(str, sorted(quantization.keep_blocks)))}."
    return _noted(out, Role.QUANTIZE, f"{text}\n{_sizes_text(out, layers)}")


def compile_blocks(model: ModelPatcher, backend: str, preset: str, options: str) -> SprintPatcher:
    compilation = Compilation(backend, resolve_options(preset, options))
    out = adopt(model)
    _refuse_second(out, Role.COMPILE, out.recipe.compilation, compilation)
    out.set_attachments(RECIPE, replace(out.recipe, compilation=compilation))
    text = f"Backend {backend}, preset {preset}."
    if compilation.options:
        text += f" Options: {', '.join(f'{name}={value}' for name, value in compilation.options)}."
    if dict(compilation.options).get("triton.cudagraphs"):
        text += " triton.cudagraphs is not used."
    return _noted(out, Role.COMPILE, text)


def set_attention(model: ModelPatcher, mode: str, tolerance: float) -> SprintPatcher:
    plan, out = AttentionPlan.of(mode, tolerance), adopt(model)
    _refuse_second(out, Role.ATTENTION, out.recipe.attention, plan)
    layer = out.model.diffusion_model.blocks[0].self_attn
    if not isinstance(layer, SelfAttention):
        raise WanSprintError(f"WanSprint Attention cannot replace this model's {type(layer).__name__}. Take it out.")
    site = Site(out.load_device, compute_dtype(out), layer.head_dim)
    if mode == "sparse" and (failure := probe(SPARSE, site).failure):
        raise WanSprintError(f"Sparse attention cannot run: {failure}. Or choose another mode.")
    if out.recipe.attention is None:
        out.add_wrapper(WrappersMP.OUTER_SAMPLE, sample_and_report)
    out.set_attachments(RECIPE, replace(out.recipe, attention=plan))
    return _noted(out, Role.ATTENTION, f"Mode {mode}, tolerance {plan.tolerance:g}.")


def set_executor(model: ModelPatcher, mode: str, plan: str, plan_json: str, profile: str) -> SprintPatcher:
    execution, out = Execution.of(mode, plan, plan_json, profile), adopt(model)
    execution.check_device(out.load_device)
    _refuse_second(out, Role.EXECUTOR, out.recipe.execution, execution)
    if reason := why_no_graph_in(out.model):
        raise WanSprintError(f"WanSprint has no graph for this model's {reason}. Take the Executor node out.")
    out.set_attachments(RECIPE, replace(out.recipe, execution=execution))
    out.note(Role.EXECUTOR, f"Mode {mode}" + f", {PLANS[execution.plan]}" * (mode == "staged") + ".")
    for name, text, used in (("plan_json", plan_json, execution.stages), ("profile", profile, execution.costs)):
        if text.strip() and not used:
            out.note(Role.EXECUTOR, f"{name} is not used with this mode and plan.", logging.WARNING)
    return out


def _sizes_text(model: SprintPatcher, layers: list[Linear]) -> str:
    size = sum(layer.options(model.recipe, compute_dtype(model))[-1].size for layer in layers)
    in_file, plain = sum(layer.file_size for layer in layers), sum(2 * layer.weight.numel() for layer in layers)
    text = f"These layers take {size_text(size)}, which saves {size_text(plain - size)} against 16 bits"
    return text + (f"; the file has them in {size_text(in_file)}." if in_file < plain else ".")


def _refuse_second(model: SprintPatcher, role: Role, earlier: object, wanted: object) -> None:
    """Whichever of two nodes won, the other would be ignored."""
    if earlier not in (None, wanted):
        raise WanSprintError(
            f"This model has passed WanSprint {role.value} (node {model.notes.node(role)}) with other settings. "
            "Keep one of the two nodes, or branch off before the first."
        )


def _noted(model: SprintPatcher, role: Role, text: str) -> SprintPatcher:
    model.note(role, text)
    return model
