"""What Optimize does: it writes each part of the recipe that no node of its own sets."""

from typing import NoReturn

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.sd import CLIP, VAE

from ...wansprint.attention.choice import AttentionPlan
from ...wansprint.engine.recipe import Settings, settings_for
from ...wansprint.engine.reporter import Reporter, Topic
from ...wansprint.util.codes import Code
from ...wansprint.util.errors import WanSprintError
from .early_compile import compiling_after
from .job import job
from .model.patcher import REPORTER, MetaPatcher
from .model.summary import sample_and_sum_up
from .model.text_encoder import why_not_the_same, wrap_text_encoder
from .model.wan_patcher import WanPatcher
from .model.wrap import wrap
from .prompt import current_node
from .recipe import KEEPS_ATTENTION, quantization_for, why_no_attention, with_attention, with_forecast
from .ui import status
from .ui.node_reporter import NodeReporter, OptimizeSettings
from .vae import SprintVae, speed_up_vae


class UnwiredError(WanSprintError, AttributeError):
    """ComfyUI's cache asks every output what it has, and must get a plain no."""


class Unwired:
    """The output of an input that has no wire. A node that ComfyUI skips may take it, and any other fails."""

    def __init__(self, name: str) -> None:
        self._text = (
            f"The output {name} of WanSprint Optimize (node {current_node()}) is used, and nothing is wired to its "
            f"input {name}. Wire that input, as WanSprint → Speed up this workflow does, or take this wire from "
            "another node."
        )

    def __getattr__(self, _: str) -> NoReturn:
        raise UnwiredError(self._text)


def optimize(model: ModelPatcher, wired_to: str, quality: str, strict: bool, expert: str | None) -> WanPatcher:
    """Sets a quality's parts. `expert` is what the input `wired_to` stands for, where the node has both experts."""
    settings = settings_for(quality)
    out = wrap(model, wired_to)
    job.add(out)
    earlier = out.reporter.optimize
    if earlier:
        if (earlier.quality, earlier.strict) != (quality, strict):
            raise WanSprintError(
                f"This model has passed WanSprint Optimize (node {earlier.node}) with other settings. "
                "Keep one of the two nodes, or branch off before the first."
            )
        out.note(Topic.GENERAL, f"Nothing to do: node {earlier.node} has optimized this model, and shows its status.")
        return out
    said = Reporter()
    with compiling_after(out):
        _write_recipe(out, settings, said)
    chosen = OptimizeSettings(current_node(), quality, strict, tuple(said.messages))
    out.set_attachments(REPORTER, NodeReporter(out.reporter.notes, chosen))
    out.add_wrapper(WrappersMP.OUTER_SAMPLE, sample_and_sum_up)
    if expert and out.wired_as is None:
        out.wire_as(expert, f"node {current_node()}'s input {wired_to}")
    return out


def optimize_vae(vae: VAE, quality: str, strict: bool) -> VAE:
    reporter = NodeReporter(optimize=OptimizeSettings(current_node(), quality, strict))
    out, text = speed_up_vae(vae, reporter)
    (reporter.show if out is vae else reporter.say)(Topic.VAE, text)
    return out


def optimize_clip(clip: CLIP, quality: str, strict: bool) -> CLIP:
    """Returns our CLIP, or the given one if the store cannot give the same embeddings."""
    reporter = NodeReporter(optimize=OptimizeSettings(current_node(), quality, strict))
    try:
        out = wrap_text_encoder(clip)
        cause = why_not_the_same(out)
    except WanSprintError as error:
        cause = str(error)
    if cause:
        reporter.show(Topic.GENERAL, f"The text encoder is passed on as it is. {cause}")
        return clip
    out.patcher.set_attachments(REPORTER, NodeReporter(out.patcher.reporter.notes, reporter.optimize))
    reporter.say(Topic.GENERAL, "The text encoder runs from its file, which leaves the RAM to the video model.")
    job.add(out.patcher)
    return out


def holds_no_ram(output: object) -> bool:
    """Tells whether a node's output is ours and only refers to mapped files, so that dropping it would free nothing."""
    if isinstance(output, Unwired | SprintVae):
        return True
    patcher = output.patcher if isinstance(output, CLIP) else output
    return isinstance(patcher, MetaPatcher) and patcher.meta.source.is_mapped


def fast_vae(vae: VAE) -> VAE:
    """Does the VAE node's work."""
    out, text = speed_up_vae(vae, NodeReporter(set_by={Topic.VAE: current_node()}))
    status.say(current_node(), text)
    return out


def _write_recipe(model: WanPatcher, settings: Settings, said: Reporter) -> None:
    set_by = model.recipe.set_by
    if settings.quantize and Topic.QUANTIZE not in set_by:
        model.change_recipe(quantization=quantization_for(model, settings.quantize, "", said))
    if Topic.COMPILE not in set_by:
        model.change_recipe(compilation=settings.compilation())
    attention = settings.attention_plan(by_quality=True)
    if attention and Topic.ATTENTION not in set_by:
        _set_attention(model, attention, said)
    forecast = settings.forecast_plan()
    if forecast and Topic.FORECAST not in set_by:
        with_forecast(model, forecast)


def _set_attention(model: WanPatcher, plan: AttentionPlan, said: Reporter) -> None:
    layer = why_no_attention(model)
    if layer:
        said.warn(Topic.ATTENTION, Code.ATTENTION_NOT_USED, KEEPS_ATTENTION.format(layer))
    else:
        with_attention(model, plan)
