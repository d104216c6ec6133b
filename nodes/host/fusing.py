"""What the Fuse nodes do: match a LoRA to the model at once, and add its deltas to a clone's patch list."""

import logging
from dataclasses import replace
from pathlib import Path

from comfy.model_patcher import ModelPatcher

from ...wansprint.lora.file import LoraFile
from ...wansprint.lora.match import match_lora
from ...wansprint.lora.slips import expert_of, slips
from .adopt import adopt
from .notes import Role
from .patcher import SprintPatcher
from .patches import Fused
from .shell_patcher import RECIPE
from .source import PREFIX

log = logging.getLogger(__name__)


def fuse(model: ModelPatcher, lora: LoraFile, strength: float, expert: str | None = None) -> SprintPatcher:
    """`expert` is `high` or `low`, where the node's input says which one this is."""
    out = adopt(model)
    match = match_lora(lora, out.shapes())
    # add_patches takes one patch a weight, and a weight may have both a pair and a diff.
    for turn in range(max(map(len, match.deltas.values())) if strength else 0):
        deltas = {name: found[turn] for name, found in match.deltas.items() if turn < len(found)}
        out.add_patches({PREFIX + name: Fused(set(), (delta,)) for name, delta in deltas.items()}, strength)
    out.set_attachments(RECIPE, replace(out.recipe, loras=(*out.recipe.loras, (lora.name, strength))))
    out.note(Role.FUSE, (f"{expert.capitalize()} noise: " if expert else "") + match.describe(strength))
    if match.unexpected:
        log.info("WanSprint: skipped in %s: %s", lora.name, ", ".join(match.unexpected))

    model_file = _file_of(out.runtime.source.patcher)
    named_for = expert_of(model_file)
    warnings = list(slips(lora, strength, expert or named_for))
    if expert and named_for not in (None, expert):
        warnings.append(f"{model_file} is named as the {named_for}-noise expert, and is on model_{expert}. Swapped?")
    for warning in warnings:
        out.note(Role.FUSE, f"Warning: {warning}", logging.WARNING)
    return out


def _file_of(loaded: ModelPatcher) -> str:
    """The stock loader notes how to load the model again. Other loaders leave no name."""
    _, (path, *_), *_ = getattr(loaded, "cached_patcher_init", None) or (None, [None])
    return Path(path).name if isinstance(path, str) else ""
