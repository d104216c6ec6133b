"""What a LoRA file's keys mean, in any dialect, and the changes that one layer's tensors stand for."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from torch import Tensor

from ..util.errors import WanSprintError, shape_text
from ..wan.names import to_diffusers
from .delta import Delta, Factors, Join, shape_of
from .file import LoraFile


class Part(Enum):
    UP = "lora_up"
    DOWN = "lora_down"
    UP_BIAS = "lora_B.bias"
    ALPHA = "alpha"
    MAGNITUDE = "dora_scale"
    DIFF = "diff"
    BIAS_DIFF = "diff_b"
    MODULATION_DIFF = "diff_m"
    RESHAPE = "reshape_weight"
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
    (r"reshape_weight", Part.RESHAPE),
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


# The parts that change another parameter than the weight.
TARGETS = {Part.UP_BIAS: "bias", Part.BIAS_DIFF: "bias", Part.MODULATION_DIFF: "modulation"}
DIFFS = (Part.DIFF, Part.BIAS_DIFF, Part.MODULATION_DIFF)

# How each method joins its operands. An operand is its whole tensor, if it may have one, or its two factors.
Operand = tuple[Part | None, Part, Part]
METHODS: dict[Join | None, tuple[Operand, ...]] = {
    None: ((None, Part.UP, Part.DOWN),),
    Join.KRONECKER: ((Part.LOKR_1, Part.LOKR_1A, Part.LOKR_1B), (Part.LOKR_2, Part.LOKR_2A, Part.LOKR_2B)),
    Join.HADAMARD: ((None, Part.LOHA_1A, Part.LOHA_1B), (None, Part.LOHA_2A, Part.LOHA_2B)),
}


def parameter_of(layer: str, part: Part) -> str:
    return f"{layer}.{TARGETS.get(part, 'weight')}"


@dataclass(frozen=True)
class LoraLayer:
    lora: LoraFile
    name: str
    """The model's."""
    spelling: str
    """The file's."""
    parts: Mapping[Part, Tensor]

    def deltas(self) -> Iterator[tuple[str, Delta]]:
        """By parameter. Dense diffs take no alpha."""
        for part in DIFFS:
            if part in self.parts:
                yield parameter_of(self.name, part), Delta((self.parts[part],))
        used = [join for join, operands in METHODS.items() if any(p in self.parts for o in operands for p in o)]
        if len(used) > 1:
            raise self._damaged("has tensors of two kinds of LoRA")
        if not used and (self.parts.keys() - {*DIFFS, Part.ALPHA} or self.parts.keys() == {Part.ALPHA}):
            used = [None]  # which names what is missing
        for join in used:
            delta = self._with_shape(self._with_magnitude(self._factored(join)))
            yield f"{self.name}.weight", delta
            if Part.UP_BIAS in self.parts:
                yield f"{self.name}.bias", Delta((self.parts[Part.UP_BIAS],), delta.scale)

    def _factored(self, join: Join | None) -> Delta:
        operands = [self._operand(*operand) for operand in METHODS[join]]
        first, last = shape_of(operands[0]), shape_of(operands[-1])
        if (join is Join.HADAMARD and first != last) or (join and (len(first) != 2 or len(last) < 2)):
            raise self._damaged(f"has halves of {shape_text(first)} and {shape_text(last)}, which do not go together")
        ranks = [len(factors[1]) for factors in operands if len(factors) == 2]
        return Delta(operands[0], self._scale(ranks[-1] if ranks else None), operands[-1] if join else (), join)

    def _operand(self, whole: Part | None, up_part: Part, down_part: Part) -> Factors:
        if whole is not None and whole in self.parts:
            if up_part in self.parts or down_part in self.parts:
                raise self._damaged(f"has {whole.value} both whole and in factors")
            return (self.parts[whole],)
        for part in (up_part, down_part):
            if part not in self.parts:
                raise self._damaged(f"has no {part.value}")
        up, down = self.parts[up_part], self.parts[down_part]
        if up.ndim < 2 or down.ndim < 2 or not 0 < len(down) == up.shape[1:].numel():
            raise self._damaged(f"has factors of {shape_text(up.shape)} and {shape_text(down.shape)}, with no one rank")
        return up, down

    def _scale(self, rank: int | None) -> float:
        alpha = self.parts.get(Part.ALPHA)
        if alpha is None:
            return self.lora.config.scale(self.spelling, rank)
        if alpha.numel() != 1:
            raise self._damaged(f"has an alpha of {alpha.numel()} numbers, not one")
        return float(alpha) / rank if rank else 1.0  # LyCORIS does not scale a LoKr of two whole halves

    def _with_shape(self, delta: Delta) -> Delta:
        shape = self.parts.get(Part.RESHAPE)
        if shape is None:
            return delta
        if shape.ndim != 1 or not 2 <= len(shape) <= 5 or not bool((shape > 0).all()):
            raise self._damaged("has a reshape_weight that is no shape")
        return replace(delta, reshape=tuple(map(int, shape)))

    def _with_magnitude(self, delta: Delta) -> Delta:
        magnitude = self.parts.get(Part.MAGNITUDE)
        if magnitude is None:
            return delta
        by_column = magnitude.ndim > 1 and len(magnitude) == 1
        if magnitude.numel() != delta.shape[by_column]:
            raise self._damaged(f"has a DoRA scale of {shape_text(magnitude.shape)} for {shape_text(delta.shape)}")
        return replace(delta, magnitude=magnitude.reshape((1, -1) if by_column else (-1, 1)))

    def _damaged(self, fault: str) -> WanSprintError:
        return WanSprintError(f"{self.lora.name} is damaged: {self.name} {fault}. Get a good copy of the file.")
