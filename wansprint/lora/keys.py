"""What a LoRA file's key means."""

from enum import Enum
from typing import NamedTuple


class Part(Enum):
    UP = "up"
    DOWN = "down"
    ALPHA = "alpha"
    DIFF = "diff"


class Key(NamedTuple):
    parameter: str
    """In the model's own names, such as `blocks.0.self_attn.q.weight`."""
    part: Part


PREFIXES = ("diffusion_model.", "model.diffusion_model.")

# The end of a key, the end of the parameter that it changes, and its role. The first match counts.
SUFFIXES = (
    (".lora_up.weight", ".weight", Part.UP),
    (".lora_down.weight", ".weight", Part.DOWN),
    (".alpha", ".weight", Part.ALPHA),
    (".modulation.diff", ".modulation", Part.DIFF),
    (".diff", ".weight", Part.DIFF),
    (".diff_b", ".bias", Part.DIFF),
    (".diff_m", ".modulation", Part.DIFF),
)


def without_prefix(key: str) -> str:
    return next((key.removeprefix(prefix) for prefix in PREFIXES if key.startswith(prefix)), key)


def parse_key(key: str) -> Key | None:
    name = without_prefix(key)
    for suffix, ending, part in SUFFIXES:
        if name.endswith(suffix):
            return Key(name.removesuffix(suffix) + ending, part)
    return None


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]
