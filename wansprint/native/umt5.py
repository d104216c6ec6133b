"""UMT5's encoder in fp32, streamed from its file. One pass over the file encodes many prompts."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quant.format import Packed, Plain
from ..quant.int8 import Int8WeightOnly
from ..quant.quantization import EncoderQuantization
from ..util.errors import WanSprintError, first_line
from ..util.libraries import required
from ..util.tensor_file import read_tensors
from ..weights.model_file import specs_of
from ..weights.plan import WeightPlan
from ..weights.source import Specs, TensorInfo
from ..weights.store import WeightStore
from .memory import CardMemory
from .prompt_weights import weighted_parts

TABLE = "shared.weight"
LAST_NORM = "encoder.final_layer_norm.weight"
TOKENIZER = "spiece_model"
LINEARS = {
    **{letter: f"layer.0.SelfAttention.{letter}.weight" for letter in "qkvo"},
    **{name: f"layer.1.DenseReluDense.{name}.weight" for name in ("wi_0", "wi_1", "wo")},
}
SMALL = {
    "attention_norm": "layer.0.layer_norm.weight",
    "positions": "layer.0.SelfAttention.relative_attention_bias.weight",
    "ffn_norm": "layer.1.layer_norm.weight",
}
PARTS = LINEARS | SMALL
EPS = 1e-6
LONGEST_DISTANCE = 128
# Wan is trained on prompts that are padded with zeros to this length.
PADDED_TOKENS = 512
MOST_PROMPT_TOKENS = 2048
# The card holds so many fp32 copies of a block: its weights, the sources of two, and the temporaries.
BLOCK_COPIES = 3


class Umt5:
    def __init__(self, path: Path) -> None:
        tensors, metadata = read_tensors(path, path.name)
        blocks = sum(name.endswith(LINEARS["q"]) for name in tensors if name.startswith("encoder."))
        self._blocks = [f"encoder.block.{index}." for index in range(blocks)]
        names = [TABLE, *(block + part for block in self._blocks for part in PARTS.values()), LAST_NORM]
        missing = [name for name in (TOKENIZER, *names) if name not in tensors]
        if missing:
            raise WanSprintError(
                f"{path.name} has no {missing[0]}, so it is not ComfyUI's UMT5. Give --umt5 a file such as "
                "umt5_xxl_fp8_e4m3fn_scaled.safetensors."
            )
        library = required("sentencepiece")
        try:
            self._tokenizer = library.SentencePieceProcessor(model_proto=tensors.pop(TOKENIZER).numpy().tobytes())
        except RuntimeError as error:
            raise WanSprintError(f"{path.name} has a damaged tokenizer ({first_line(error)}).") from None
        specs = specs_of(path.name, tensors, metadata)
        self._specs = {name: specs[name] for name in names}

    def tokenize(self, text: str) -> list[tuple[int, float]]:
        """Returns each token with its weight."""
        tokens = [(token, weight) for part, weight in weighted_parts(text) for token in self._tokenizer.encode(part)]
        if len(tokens) >= MOST_PROMPT_TOKENS:
            raise WanSprintError(f"The prompt has {len(tokens) + 1:,} tokens, and the limit is {MOST_PROMPT_TOKENS:,}.")
        return [*tokens, (self._tokenizer.eos_id(), 1.0)]

    def encode(
        self, texts: Iterable[str], memory: CardMemory, in_int8: bool, on_progress: Callable[[float], None]
    ) -> dict[str, Tensor]:
        """Returns each text's embeddings [tokens, width] in RAM. Each is computed alone, so no other can change it."""
        tokens = {text: self.tokenize(text) for text in ("", *texts)}
        store = self._store(memory.device, in_int8)
        block_bytes = 4 * sum(math.prod(spec.shape) for name, spec in self._specs.items() if ".block.0." in name)
        memory.unload_for(memory.device, BLOCK_COPIES * block_bytes)
        memory.read_ahead(store)
        store.load(budget=0)
        states = {
            text: store.rows(TABLE, torch.tensor([token for token, _ in each], device=memory.device))
            for text, each in tokens.items()
        }
        for done, block in enumerate(self._blocks, 1):
            weights = store.fetch([block + part for part in PARTS.values()])
            named = {name: weight.values for name, weight in zip(PARTS, weights, strict=True)}
            states = {text: _block(named, x) for text, x in states.items()}
            del weights, named
            on_progress(done / len(self._blocks))
        [norm] = store.fetch([LAST_NORM])
        states = {text: _norm(x, norm.values).cpu() for text, x in states.items()}
        return {text: _weighted(x, states[""], [weight for _, weight in tokens[text]]) for text, x in states.items()}

    def _store(self, device: torch.device, in_int8: bool) -> WeightStore:
        tensors = {
            name: TensorInfo(
                spec.shape, Plain(torch.float32), name.endswith((*LINEARS.values(),)), spec.file_size, name == TABLE
            )
            for name, spec in self._specs.items()
        }
        format = Int8WeightOnly() if in_int8 else Packed(torch.float32)
        plan = WeightPlan(tensors, EncoderQuantization(format), torch.float32)
        return WeightStore(Specs(self._specs, tensors, device), plan, device)


def padded(embeddings: Tensor) -> Tensor:
    return F.pad(embeddings, (0, 0, 0, max(0, PADDED_TOKENS - len(embeddings))))


def _weighted(x: Tensor, empty: Tensor, weights: list[float]) -> Tensor:
    """Scales each token's distance from the empty prompt's embedding at the same place, which is zero after its end."""
    origin = F.pad(empty, (0, 0, 0, len(x) - len(empty)))
    factors = torch.tensor(weights)[:, None]
    return torch.where(factors == 1, x, origin + factors * (x - origin))


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def _block(w: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Runs one block on x [tokens, width]. T5 does not scale its logits."""
    buckets, heads = w["positions"].shape
    h = _norm(x, w["attention_norm"])
    q, k, v = (F.linear(h, w[letter]).unflatten(1, (heads, -1)).transpose(0, 1) for letter in "qkv")
    bias = w["positions"].T[:, _position_buckets(len(x), buckets).to(x.device)]
    attended = torch.baddbmm(bias, q, k.mT).softmax(-1) @ v
    x = x + F.linear(attended.transpose(0, 1).flatten(1), w["o"])
    h = _norm(x, w["ffn_norm"])
    return x + F.linear(F.gelu(F.linear(h, w["wi_0"]), approximate="tanh") * F.linear(h, w["wi_1"]), w["wo"])


def _position_buckets(tokens: int, buckets: int) -> Tensor:
    """Returns T5's bucket for each query and key. Each direction has half: some exact, the rest on a log scale."""
    half = buckets // 2
    exact = half // 2
    offsets = torch.arange(tokens) - torch.arange(tokens)[:, None]
    distances = offsets.abs()
    share = torch.log(distances.clamp_min(exact) / exact) / math.log(LONGEST_DISTANCE / exact)
    far = (exact + (share * (half - exact)).long()).clamp_max(half - 1)
    return torch.where(distances < exact, distances, far) + half * (offsets > 0)
