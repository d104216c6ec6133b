"""Likely mistakes in choosing LoRAs. Mostly names tell, since Wan 2.2's experts have the same shapes."""

import logging
import re
from collections.abc import Iterator

from .file import LoraFile
from .match import Match

log = logging.getLogger(__name__)

WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
WAN_22 = re.compile(r"wan[ _-]?2[._-]?2|a14b", re.IGNORECASE)
EXPERTS = ("high", "low")
# From here on, a strength looks like the 3.0 that Wan 2.1's Lightx2v file needs.
TOO_STRONG = 2.0


def expert_of(file: str) -> str | None:
    """`high` or `low`, where the name of the file, else of its folder, says so."""
    *folders, name = re.split(r"[/\\]", file)
    return next(filter(None, map(_expert_in, [name.rpartition(".")[0] or name, *folders[-1:]])), None)


def lora_warnings(file: LoraFile, match: Match, strength: float, expert: str | None) -> Iterator[str]:
    """`expert` is the one that the LoRA is added to, if that is known."""
    lora, made_for = file.name, expert_of(file.name)
    if strength and match.unexpected:
        log.info("WanSprint: skipped in %s: %s", lora, ", ".join(match.unexpected))
        yield f"Part of {lora} has no place in this model, such as {match.unexpected[0][:120]}."
    if strength and expert and made_for not in (None, expert):
        yield f"{lora} is named for the {made_for}-noise expert, and is added to the {expert}-noise one. Swapped?"
    if abs(strength) >= TOO_STRONG and (made_for or WAN_22.search(re.split(r"[/\\]", lora)[-1]) or _is_lightning(file)):
        yield (
            f"{lora} seems to be made for Wan 2.2, whose LoRAs want strength 1.0, not {strength:g}. "
            "Only the Wan 2.1 Lightx2v file needs 3.0."
        )
    if file.config.alpha.default is None and all(key.startswith("base_model.") for key in file.tensors):
        yield f"{lora} is from PEFT and has no alpha, so the factor is 1. Put it back beside its adapter_config.json."


def _is_lightning(file: LoraFile) -> bool:
    """Wan2.2-Lightning's files have an alpha of 8 as an integer. Trainers write floats."""
    alphas = [tensor for key, tensor in file.tensors.items() if key.endswith(".alpha")]
    return bool(alphas) and all(not alpha.is_floating_point() and bool((alpha == 8).all()) for alpha in alphas)


def _expert_in(name: str) -> str | None:
    words = [word.lower() for word in WORDS.findall(name)]
    found = {expert for expert in EXPERTS if re.search(rf"\b{expert} ?noise", " ".join(words))}
    if not found:
        # A lone word may be the LoRA's subject, as in high_heels.
        candidates = words if WAN_22.search(name) else words[-1:]
        found = {expert for expert in EXPERTS if expert in candidates or expert.upper() in WORDS.findall(name)}
    return found.pop() if len(found) == 1 else None
