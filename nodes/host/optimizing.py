"""What Optimize does: it writes each part of the recipe that no node of its own sets."""

import logging
import uuid
from dataclasses import replace
from typing import NoReturn

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.sd import VAE

from ...wansprint.attention.choice import AttentionPlan
from ...wansprint.compile.options import Compilation, resolve_options
from ...wansprint.engine.recipe import QUALITIES
from ...wansprint.engine.reporter import Message, Reporter, Topic
from ...wansprint.util.codes import Code
from ...wansprint.util.errors import WanSprintError
from .early_compile import start_compiling
from .model.meta_model import wrap
from .model.patcher import RECIPE, REPORTER
from .model.sprint_patcher import SprintPatcher
from .model.summary import sample_and_sum_up
from .prompt import current_node
from .recipe import KEEPS_ATTENTION, quantization_for, why_no_attention, with_attention
from .ui import status
from .ui.node_reporter import NodeReporter, OptimizeSettings
from .vae import speed_up_vae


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


def optimize(model: ModelPatcher, wired_to: str, quality: str, strict: bool, expert: str | None) -> SprintPatcher:
    """`expert` is what the input `wired_to` stands for, where the node has both."""
    if quality not in QUALITIES:
        raise WanSprintError(f"quality is one of {', '.join(QUALITIES)}, not {quality!r}.")
    out, settings, said = wrap(model, wired_to), QUALITIES[quality], Reporter()
    if earlier := out.reporter.optimize:
        if (earlier.quality, earlier.strict) != (quality, strict):
            raise WanSprintError(
                f"This model has passed WanSprint Optimize (node {earlier.node}) with other settings. "
                "Keep one of the two nodes, or branch off before the first."
            )
        out.note(Topic.GENERAL, f"Nothing to do: node {earlier.node} has optimized this model, and shows its status.")
        return out
    if settings.quantize and not out.reporter.own_node(Topic.QUANTIZE):
        found = quantization_for(out, settings.quantize, "", said)
        out.set_attachments(RECIPE, replace(out.recipe, quantization=found))
        out.patches_uuid = uuid.uuid4()  # the weights change
    if settings.compile and not out.reporter.own_node(Topic.COMPILE):
        compilation = Compilation(settings.compile, resolve_options(settings.preset, settings.options))
        out.set_attachments(RECIPE, replace(out.recipe, compilation=compilation))
    if settings.attention and not out.reporter.own_node(Topic.ATTENTION):
        _set_attention(out, settings.attention, said)
    chosen = OptimizeSettings(current_node(), quality, strict, tuple(said.messages))
    out.set_attachments(REPORTER, NodeReporter(out.reporter.notes, chosen))
    out.add_wrapper(WrappersMP.OUTER_SAMPLE, sample_and_sum_up)
    if expert and out.wired_as is None:
        out.wire_as(expert, f"node {current_node()}'s input {wired_to}")
    start_compiling(out)
    return out


def optimize_vae(vae: VAE, quality: str, strict: bool) -> VAE:
    reporter = NodeReporter(optimize=OptimizeSettings(current_node(), quality, strict))
    out, text = speed_up_vae(vae, reporter)
    (reporter.show if out is vae else reporter.say)(Topic.VAE, text)
    return out


def fast_vae(vae: VAE) -> VAE:
    """For the VAE node."""
    out, text = speed_up_vae(vae, NodeReporter(((current_node(), Message(Topic.VAE, "", logging.INFO)),)))
    status.say(current_node(), text)
    return out


def _set_attention(model: SprintPatcher, mode: str, said: Reporter) -> None:
    if layer := why_no_attention(model):
        said.warn(Topic.ATTENTION, Code.ATTENTION_NOT_USED, KEEPS_ATTENTION.format(layer))
        return
    with_attention(model, replace(AttentionPlan.of(mode), or_auto=mode == "sparse"))
