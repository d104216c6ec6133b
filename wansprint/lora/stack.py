"""Identifies the LoRAs on one model by their content, and warns of mistakes that show only in their combination."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..util.codes import Code, CodedWarning

SAMPLE_VALUES = 64
# "Lightning" alone may be a LoRA's subject, as in lightning_strike.
LIGHTX2V = re.compile(
    r"lightx2v|step.?distill|(?<!\d)\d.?steps?.?lora|lightning.*\D\d.?step|lightning.?[it]2v|(^|[/\\]|2.?2.?)lightning\.\w+$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class AddedLora:
    name: str | None
    """The file's name, or None if its loader does not let the file be found."""
    strength: float
    digest: str | None = None
    """A hash of its content, which does not depend on the name. Models saved by the first release have none."""
    by_other_node: bool = False

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed LoRA'} at {self.strength:g}"

    def is_same_as(self, other: "AddedLora") -> bool:
        if self.digest and other.digest:
            return self.digest == other.digest
        return bool(self.name) and _file_name(self.name) == _file_name(other.name)


def sample_of(tensor: Tensor) -> bytes:
    """Returns a tensor's size and first values as bytes, which reads only one page of a memory-mapped file."""
    first = tensor.detach().flatten()[:SAMPLE_VALUES]
    return tensor.numel().to_bytes(8, "little") + first.float().cpu().numpy().tobytes()


def fingerprint_layers(tensors: Mapping[str, Sequence[Tensor]]) -> dict[str, list[Tensor]]:
    """Picks the first, middle and last block weight that a LoRA changes, with their matrices, to identify it by.

    Every loader agrees on those. Loaders differ on biases, norms, modulation and the layers outside the blocks.
    """
    matrices = {name: [tensor for tensor in found if tensor.ndim == 2] for name, found in tensors.items()}
    names = sorted(name for name in matrices if matrices[name] and "blocks." in name and name.endswith(".weight"))
    if not names:
        return {name: list(tensors[name]) for name in sorted(tensors)[:1]}
    return {name: matrices[name] for name in (names[0], names[len(names) // 2], names[-1])}


def digest_of(tensors: Mapping[str, Sequence[Tensor]]) -> str:
    """Hashes a LoRA's tensors, given by parameter name. Saved models store the result, so it must not change."""
    digest = hashlib.sha256()
    for name, found in fingerprint_layers(tensors).items():
        digest.update(b"".join([name.encode(), *sorted(map(sample_of, found))]))
    return digest.hexdigest()[:16]


def stack_warnings(
    loras: Sequence[AddedLora], baked: Sequence[AddedLora] = (), model_file: str = ""
) -> Iterator[CodedWarning]:
    """Warns of a LoRA that is added twice or is already `baked` into the model's file, and of two Lightx2v LoRAs."""
    copies: dict[object, list[AddedLora]] = defaultdict(list)
    for lora in loras:
        copies[lora.digest].append(lora)
    for same in copies.values():
        if len(same) > 1:
            times = "twice" if len(same) == 2 else f"{len(same)} times"
            listed = " and ".join(map(str, same))
            text = f"One LoRA is on this model {times}: {listed}. The strengths add up, so keep one."
            yield CodedWarning(Code.LORA_TWICE, text)

    new = []
    for lora, *_ in copies.values():
        inside = next(filter(lora.is_same_as, baked), None)
        if inside:
            text = f"{model_file} has {inside} baked in, and now also gets {lora}. Take out the loader of that LoRA."
            yield CodedWarning(Code.LORA_ALREADY_BAKED, text)
        elif is_lightx2v(lora.name):
            new.append(lora)
    in_file = [f"{lora} (baked into {model_file})" for lora in baked if is_lightx2v(lora.name)]
    if not baked and is_lightx2v(model_file):
        in_file = [f"the one that {model_file} is named for"]
    if new and len(new) + len(in_file) > 1:
        listed = " and ".join(map(str, [*new, *in_file]))
        text = f"This model has more than one Lightx2v LoRA: {listed}. Together they overdo it, so keep one."
        yield CodedWarning(Code.TWO_LIGHTX2V, text)


def is_lightx2v(name: str | None) -> bool:
    return LIGHTX2V.search(name or "") is not None


def _file_name(name: str | None) -> str:
    return re.split(r"[/\\]", name or "")[-1]
