"""Before a sampler loads a model: refuses sizes that cannot run, and tells ComfyUI what the others need."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import comfy.model_management
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ...wansprint.errors import WanSprintError
from ...wansprint.model.signature import BATCH, FRAMES, HEIGHT, PROMPT, WIDTH
from ...wansprint.units import size_text
from .memory import Need, tokens_of
from .notes import Role
from .shell_patcher import ShellPatcher

# 1920×1088 with 1025 frames. Attention's time grows with the square, and is then an hour a step on the fastest cards.
MOST_TOKENS = 1 << 21
ADVICE = "Choose a smaller size or fewer frames, or sample in context windows."


def prepare_sampling(
    run: WrapperExecutor, model: ShellPatcher, shape: Sequence[int], conds: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    need = Need.of(model)
    try:
        _check(model, need, shape, conds)
    except WanSprintError as error:
        model.notes.say(Role.FIRST, str(error), logging.ERROR)
        raise
    model.model.memory_required, model.runtime.streaming = need, need.streaming
    return run(model, shape, conds, *args, **kwargs)


def _check(model: ShellPatcher, need: Need, shape: Sequence[int], conds: Mapping[str, Any]) -> None:
    if len(shape) != 5:
        raise WanSprintError(f"Wan needs a video latent, with 5 axes, and this one has {len(shape)}.")
    batch, _, frames, height, width = shape
    # With context windows the model sees one at a time. Their own wrapper may come before or after this one.
    frames = min(frames, getattr(model.model_options.get("context_handler"), "context_length", frames))
    shape = (frames, height, width)
    prompts = [cond.get("cross_attn") for side in conds.values() for cond in side or ()]
    sizes = {
        "samples in its batch": (batch, BATCH.most // 2),  # cfg doubles it
        "latent frames": (frames, FRAMES.most),
        "latent rows": (height, HEIGHT.most),
        "latent columns": (width, WIDTH.most),
        "tokens": (tokens_of(shape), MOST_TOKENS),
        "tokens in a prompt": (max((p.shape[1] for p in prompts if isinstance(p, Tensor)), default=0), PROMPT.most),
    }
    for what, (size, most) in sizes.items():
        if size > most:
            raise WanSprintError(f"This video has {size:,} {what}, and WanSprint's limit is {most:,}. {ADVICE}")
    if (least := need.least(shape)) > (total := comfy.model_management.get_total_memory(model.load_device)):
        raise WanSprintError(
            f"This video's {tokens_of(shape):,} tokens need over {size_text(least)} with no weights loaded, "
            f"and {model.load_device} has {size_text(total)}. {ADVICE}"
        )
