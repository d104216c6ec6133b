"""One expert: Wan's embeddings and head in plain PyTorch, around the engine's blocks."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.context import TokenLayout, conditioning_frames
from ..engine.block import Weights, patch_embed, rotations_of
from ..engine.builder import Engine
from ..engine.memory import sampler_need
from ..engine.recipe import block_prefix
from ..engine.runner import ModelCall
from ..engine.sampling import SamplingState
from ..quant.format import Plain
from ..quant.sources import format_in_file
from ..util.devices import CancelPoint
from ..weights.model_file import StoredModel
from ..weights.plan import WeightPlan
from ..weights.source import Specs, TensorInfo
from ..weights.store import WeightStore

THETA = 10_000


class FileExpert:
    def __init__(self, model: StoredModel, engine: Engine) -> None:
        self.engine = engine
        tensors = {}
        # They stand in the order of their use, which is the order in which they are streamed.
        for name in sorted(model.config.shapes, key=lambda name: (name.startswith("head"), name.startswith("blocks"))):
            spec = model.specs[name]
            is_linear = len(spec.shape) == 2
            small = Plain(torch.float32 if name.startswith("patch_embedding") else engine.dtype)
            format = format_in_file(spec, engine.device) if is_linear else small
            tensors[name] = TensorInfo(spec.shape, format, is_linear, spec.file_size)
        plan = WeightPlan(tensors, engine.recipe.quantization, engine.dtype)
        self.store = WeightStore(Specs(model.specs, tensors, engine.device), plan, engine.device)

    def need(self, batch: int, tokens: int) -> int:
        """Returns the bytes that a call takes on the card beside the loaded weights."""
        running = max(runner.usual_need(batch, tokens) for runner in self.engine.runners.values())
        x = batch * tokens * self.engine.config.width * self.engine.dtype.itemsize
        return sampler_need(running, x, tokens, self.store.streaming_memory())

    def begin_sampling(self) -> ModelCall:
        """Returns what all calls of one sampling share."""
        return ModelCall(
            pause=CancelPoint(self.engine.device, lambda: None),
            reserved=self.store.still_needs,
            convert_ahead=self.store.convert_ahead,
            sampling=SamplingState(),
        )

    def __call__(self, call: ModelCall, video: Tensor, timesteps: Tensor, prompts: Sequence[Tensor]) -> Tensor:
        """Returns the velocity [B, latents, F, H, W] for each of B prompts [tokens, 4096] of one length.

        `video` is [1, channels, F, H, W]. `timesteps` is in RAM, and has one value for all frames or one for each.
        """
        engine = self.engine
        config = engine.config
        if self.store.settle():
            call.chunkings.clear()
        video = video.to(engine.dtype).expand(len(prompts), -1, -1, -1, -1)
        embedding = {part: self._tensor(f"patch_embedding.{part}") for part in ("weight", "bias")}
        x = patch_embed(None, embedding, video.float())[0].to(engine.dtype)
        _, frames, rows, columns, _ = x.shape
        is_sparse = engine.recipe.attention is not None and engine.recipe.attention.mode == "sparse"
        given = conditioning_frames(video, timesteps[None], config.latents) if is_sparse else ()
        call.layout = TokenLayout((frames, rows, columns), conditioning_frames=given)
        call.timestep = float(timesteps.max())

        time = self._sinusoids(timesteps).to(x).expand(len(x), -1, -1)
        time = self._linear("time_embedding.2", F.silu(self._linear("time_embedding.0", time)))
        e = self._linear("time_projection.1", F.silu(time)).unflatten(2, (6, -1))
        context = self._linear("text_embedding.0", torch.stack([*prompts]).to(x))
        context = self._linear("text_embedding.2", F.gelu(context, approximate="tanh"))
        freqs = _rotations((frames, rows, columns), config.head_size, x.device)[None]
        x = x.flatten(1, 3)
        for block in range(config.blocks):
            call.pause()
            x = engine.run_block(engine.kind(block), call, block, partial(self._weights, block), x, e, freqs, context)

        shift, scale = (self._tensor("head.modulation") + time[:, :, None]).chunk(2, 2)
        x = F.layer_norm(x, (config.width,), eps=config.eps).unflatten(1, (len(timesteps), -1))
        patches = self._linear("head.head", torch.addcmul(shift, x, 1 + scale))
        patches = patches.view(-1, frames, rows, columns, 2, 2, config.latents)
        return patches.permute(0, 6, 1, 2, 4, 3, 5).flatten(5).flatten(3, 4).float()

    def _weights(self, block: int, unquantized: bool) -> Weights:
        config = self.engine.config
        return self.store.block(block_prefix(config, block), config.block_shapes, unquantized=unquantized)

    def _tensor(self, name: str) -> Tensor:
        return self.store.fetch([name])[0].values

    def _linear(self, layer: str, x: Tensor) -> Tensor:
        return F.linear(x, self._tensor(f"{layer}.weight"), self._tensor(f"{layer}.bias"))

    def _sinusoids(self, timesteps: Tensor) -> Tensor:
        count = self.store.plan.tensors["time_embedding.0.weight"].shape[1] // 2
        device = self.engine.device
        angles = timesteps.to(device)[:, None] * THETA ** -(torch.arange(count, device=device) / count)
        return torch.cat([angles.cos(), angles.sin()], 1)


def _rotations(grid: tuple[int, int, int], head_size: int, device: torch.device) -> Tensor:
    """Returns RoPE's matrices [tokens, head size / 2, 2, 2]. A third of the pairs each turn with the row and column."""
    in_space = head_size // 6
    positions = torch.cartesian_prod(*(torch.arange(size, device=device) for size in grid))
    angles = []
    for axis, pairs in enumerate((head_size // 2 - 2 * in_space, in_space, in_space)):
        exponents = torch.arange(pairs, dtype=torch.float64, device=device) / pairs
        angles.append(positions[:, axis, None] * torch.exp(-math.log(THETA) * exponents))
    joined = torch.cat(angles, 1)
    return rotations_of(joined.cos().float(), joined.sin().float())
