"""What a LoRA file's key means, in any dialect."""

import re
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from ..model.names import to_diffusers


class Part(Enum):
    UP = "lora_up"
    DOWN = "lora_down"
    UP_BIAS = "lora_B.bias"
    ALPHA = "alpha"
    MAGNITUDE = "dora_scale"
    DIFF = "diff"
    BIAS_DIFF = "diff_b"
    MODULATION_DIFF = "diff_m"
    LOKR_1 = "lokr_w1"
    LOKR_1A = "lokr_w1_a"
    LOKR_1B = "lokr_w1_b"
    LOKR_2 = "lokr_w2"
    LOKR_2A = "lokr_w2_a"
    LOKR_2B = "lokr_w2_b"
    LOHA_1A = "hada_w1_a"
    LOHA_1B = "hada_w1_b"
    LOHA_2A = "hada_w2_a"
    LOHA_2B = "hada_w2_b"


class Key(NamedTuple):
    layer: str
    """As the file spells it, without a prefix."""
    part: Part


# They may follow one another, as in base_model.model.diffusion_model.
PREFIXES = re.compile(
    r"(?:(?:base_model|model|diffusion_model|transformer|unet|pipe|dit|_orig_mod)\.){0,6}"
    r"(?:(?:lora_unet|lora_transformer|lycoris)_{1,2})?"
)

# PEFT's own state names the adapter, as in lora_A.default.weight.
ADAPTER = r"(?:\.(?!weight$|bias$)[\w-]{1,64})?"
# The end of a key, and its role. The first match counts.
SUFFIXES = (
    (rf"lora_(?:up|B){ADAPTER}(?:\.weight)?|lora\.up\.weight", Part.UP),
    (rf"lora_(?:down|A){ADAPTER}(?:\.weight)?|lora\.down\.weight", Part.DOWN),
    (rf"lora_B{ADAPTER}\.bias", Part.UP_BIAS),
    (r"alpha", Part.ALPHA),
    (rf"dora_scale|lora_magnitude_vector{ADAPTER}(?:\.weight)?", Part.MAGNITUDE),
    (r"diff_m|(?:modulation|scale_shift_table)\.diff", Part.MODULATION_DIFF),
    (r"diff|w_norm", Part.DIFF),
    (r"diff_b|b_norm", Part.BIAS_DIFF),
    *((part.value + ADAPTER, part) for part in Part if part.name.startswith(("LOKR", "LOHA"))),
)
ENDINGS = re.compile(r"\.(?:" + "|".join(f"(?P<{part.name}>{pattern})" for pattern, part in SUFFIXES) + r")\Z")


def without_prefix(key: str) -> str:
    return PREFIXES.sub("", key, count=1)


def parse_key(key: str) -> Key | None:
    name = without_prefix(key)
    found = ENDINGS.search(name)
    return Key(name[: found.start()], Part[found.lastgroup]) if found and found.lastgroup else None


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


class Layers:
    """Finds a model's layer by its own name or by diffusers', with dots or with underscores."""

    def __init__(self, parameters: Iterable[str]) -> None:
        own = {layer_of(parameter) for parameter in parameters}
        spellings = {to_diffusers(layer): layer for layer in own} | {layer: layer for layer in own}
        self._by_spelling = {spelling.replace(".", "_"): layer for spelling, layer in spellings.items()}

    def find(self, spelling: str) -> str | None:
        return self._by_spelling.get(spelling.replace(".", "_"))
