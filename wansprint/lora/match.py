"""A LoRA file held against one model: what it changes, and what it has no layer for."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..errors import WanSprintError
from .delta import Delta
from .file import LoraFile
from .keys import Part, layer_of, parse_key, without_prefix

Shapes = Mapping[str, Sequence[int]]

SIZES = {1536: "Wan 1.3B", 3072: "Wan 5B", 5120: "Wan 14B"}
IMAGE_LAYERS = re.compile(r"\.(k_img|v_img|norm_k_img)\.|^img_emb\.")
# Words in the keys of files that match nothing, and what they give away.
FOREIGN = (
    (r"double_blocks|single_blocks|single_transformer_blocks", "It seems to be for Flux or HunyuanVideo."),
    (r"(input|down|output|up)_blocks|lora_te", "It seems to be for Stable Diffusion."),
    (r"transformer_blocks", "It seems to be for another transformer, such as Qwen-Image or LTX-Video."),
    (r"blocks[._]\d+.*(lora_|lokr_|hada_)|^lora_unet_+blocks", "If it is for Wan, load it with the stock LoRA loader."),
    (r"blocks\.\d+\.self_attn\.q\.weight", "It seems to be a whole model, not a LoRA."),
)


@dataclass(frozen=True, eq=False)
class Match:
    name: str
    deltas: dict[str, list[Delta]]
    """By parameter name, at strength 1."""
    skipped: list[str]
    """The file's keys that have no place in the model."""

    def describe(self, strength: float) -> str:
        layers = len({layer_of(parameter) for parameter in self.deltas}) if strength else 0
        lines = [f"{self.name} at {strength:g}: {layers} layers changed."]
        others = [key for key in self.skipped if not IMAGE_LAYERS.search(without_prefix(key))]
        if expected := len(self.skipped) - len(others):
            lines.append(f"Skipped {expected} keys of Wan 2.1's image layers, which this model lacks. That is normal.")
        if others:
            more = f" and {len(others) - 3} more" if len(others) > 3 else ""
            lines.append(f"Skipped {len(others)} keys with no layer in this model: {', '.join(others[:3])}{more}.")
        return "\n".join(lines if self.skipped else [*lines, "Nothing skipped."])


def match_lora(lora: LoraFile, shapes: Shapes) -> Match:
    parts: dict[str, dict[Part, Tensor]] = defaultdict(dict)
    skipped = []
    for name, tensor in sorted(lora.tensors.items()):
        key = parse_key(name)
        if key is None or key.parameter not in shapes:
            skipped.append(name)
        elif parts[key.parameter].setdefault(key.part, tensor) is not tensor:
            raise WanSprintError(f"{lora.name} holds {name} twice, under two names. Get a good copy of the file.")
    if not any(set(found) - {Part.ALPHA} for found in parts.values()):
        raise WanSprintError(_nothing_matches(lora))
    _refuse_half_understood(lora.name, skipped, {layer_of(parameter) for parameter in shapes})
    deltas = {parameter: _deltas(lora.name, parameter, found) for parameter, found in parts.items()}
    _check_shapes(lora.name, deltas, shapes)
    return Match(lora.name, deltas, skipped)


def _deltas(file: str, parameter: str, parts: dict[Part, Tensor]) -> list[Delta]:
    deltas = [Delta((parts[Part.DIFF],))] if Part.DIFF in parts else []
    up, down, alpha = parts.get(Part.UP), parts.get(Part.DOWN), parts.get(Part.ALPHA)
    if deltas and up is None and down is None:
        return deltas
    damaged = f"{file} is damaged: {layer_of(parameter)}"
    if up is None or down is None:
        raise WanSprintError(f"{damaged} has no lora_{'up' if up is None else 'down'}. Get a good copy of the file.")
    if up.ndim < 2 or down.ndim < 2 or not 0 < len(down) == up.shape[1:].numel():
        raise WanSprintError(f"{damaged} has factors of {_shape(up.shape)} and {_shape(down.shape)}, with no one rank.")
    if alpha is not None and alpha.numel() != 1:
        raise WanSprintError(f"{damaged} has an alpha of {alpha.numel()} numbers, not one.")
    return [*deltas, Delta((up, down), 1.0 if alpha is None else float(alpha) / len(down))]


def _refuse_half_understood(file: str, skipped: list[str], layers: set[str]) -> None:
    """A key such as `dora_scale` is meant for a layer that the model has, so the rest alone would be wrong."""
    for name in skipped:
        layer = layer_of(without_prefix(name).removesuffix(".weight").removesuffix(".bias"))
        if parse_key(name) is None and layer in layers:
            raise WanSprintError(f"{file}: WanSprint cannot apply {name}. Load this file with the stock LoRA loader.")


def _check_shapes(file: str, deltas: dict[str, list[Delta]], shapes: Shapes) -> None:
    misfits = [(name, delta) for name, found in deltas.items() for delta in found if not delta.fits(shapes[name])]
    if not misfits:
        return
    name, delta = next((m for m in misfits if m[0].endswith("self_attn.q.weight")), misfits[0])
    made_for = SIZES.get(delta.shape[0]) if name.endswith("self_attn.q.weight") and delta.shape else None
    raise WanSprintError(
        f"{file} is for {made_for or 'another model'}: {name} is {_shape(delta.shape)} in the file and "
        f"{_shape(shapes[name])} in this model. Choose a LoRA made for this model."
    )


def _nothing_matches(lora: LoraFile) -> str:
    if not lora.tensors:
        return f"{lora.name} holds no tensors. Download it again."
    hints = (hint for pattern, hint in FOREIGN if any(re.search(pattern, key) for key in lora.tensors))
    hint = next(hints, "Choose a LoRA made for Wan.")
    return f"{lora.name} matches no layer of this model (its first key is {min(lora.tensors)}). {hint}"


def _shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a single number"
