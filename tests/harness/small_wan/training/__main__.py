"""Trains the small Wan's VAE, then its transformer, then its LoRA. It takes about eight minutes on an H100."""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...random_wan import TINY, Size, Tensors
from ..scenes import CPU_CLIP, FIRST_TRAINING_SEED, GPU_CLIP, NEGATIVE, PROMPTS, STYLES, Clip, Scene, at_evening
from ..text import embedding
from .loop import Batch, fit, mixed_precision
from .transformer import PROMPT_TOKENS, initial_weights, velocity
from .vae import Vae

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SECONDS = {"vae": 110.0, "transformer": 200.0, "lora": 25.0}
# Small, wide and long, with their batch sizes: a VAE that always saw an edge would fail far from one.
CROPS = ((Clip(64, 64, 9), 16), (Clip(192, 192, 5), 4), (Clip(64, 64, 33), 4))
LATENT_NOISE = 0.12
"""The decoder learns to bear it, and so the transformer's errors."""
SHIFT, EXPERT_BOUNDARY, RANK = 5.0, 0.9, 8
PROMPT_DROPOUT = 0.15
TEXTS = (NEGATIVE, *PROMPTS, *(f"{style} {prompt}" for style in STYLES for prompt in PROMPTS))

Light = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Design:
    size: Size
    styles: tuple[str, ...]
    clips: tuple[tuple[Clip, int, int], ...]
    """Three, from the shortest, each with its batch size and its number of scenes."""

    @property
    def is_text_to_video(self) -> bool:
        return self.size.channels == self.size.latents


DESIGNS = {
    # As wide as the tests' random Wan, so that both use the same compiled packages.
    "first": Design(
        Size(TINY.width, TINY.feed_forward, blocks=6),
        ("usual",),
        ((CPU_CLIP, 24, 2000), (Clip(320, 192, 33), 12, 600), (GPU_CLIP, 3, 200)),
    ),
    # It shows whether the defaults hold on a model that they were not chosen on, so its weights are not kept.
    "second": Design(
        Size(384, 1152, blocks=8),
        ("crowded",),
        ((Clip(192, 256, 13), 16, 1600), (Clip(256, 320, 25), 6, 480), (Clip(512, 512, 37), 2, 120)),
    ),
    # Its scene depends on the seed and it knows a negative prompt, so it is less kind to a forecast. Not kept either.
    "text": Design(
        Size(TINY.width, TINY.feed_forward, blocks=6, channels=16),
        tuple(STYLES),
        ((Clip(128, 128, 9), 96, 6000), (CPU_CLIP, 24, 3000), (GPU_CLIP, 3, 200)),
    ),
}


def daylight(frames: Tensor) -> Tensor:
    return frames


def videos(scenes: list[Scene], light: Light) -> Tensor:
    return torch.stack([light(scene.frames(DEVICE)) for scene in scenes]).movedim(-1, 1)


def train_vae(style: str, seconds: float, share: float) -> Vae:
    scenes = [Scene(FIRST_TRAINING_SEED + i, Clip(320, 256, 33), style) for i in range(max(3, int(300 * share)))]
    pool = torch.cat([videos(scenes, daylight), videos(scenes[::3], at_evening)])
    vae = Vae({})
    vae.decode(vae.encode(pool[:1, :, :5, :16, :16]))

    def batch(step: int, _: float) -> Batch:
        (width, height, length), count = CROPS[step % len(CROPS)]
        top, left = random.randint(0, pool.shape[3] - height), random.randint(0, pool.shape[4] - width)
        crops = pool[:, :, :length, top : top + height, left : left + width]
        return (crops[torch.randint(len(pool), (count,), device=DEVICE)],)

    def loss(video: Tensor) -> Tensor:
        latents = vae.encode(video).float()
        error = F.mse_loss(vae.decode(latents + LATENT_NOISE * torch.randn_like(latents)).float(), video)
        return error.sqrt() + 0.02 * (latents.square().mean() - 1).square()

    fit(vae.weights, lambda name, _: name.endswith(".weight"), loss, batch, 2e-3, seconds)
    return vae


@torch.no_grad()
def encoded(vae: Vae, scenes: list[Scene], light: Light) -> Batch:
    """Returns the latents of the clips, and those of their first frames before grey ones."""
    video = videos(scenes, light)
    with mixed_precision(DEVICE):
        latents = vae.encode(video)
        video[:, :, 1:] = 0.5
        return latents, vae.encode(video)


@dataclass(frozen=True)
class Dataset:
    design: Design
    pools: list[Batch]
    """One for each of its clips."""
    prompts: Tensor

    @staticmethod
    def of(design: Design, vae: Vae, light: Light, share: float, seeds: Iterator[int]) -> "Dataset":
        pools = []
        for clip, size, count in design.clips:
            parts = []
            for _ in range(1 + int(count * share) // size):
                scenes = [Scene(next(seeds), clip, random.choice(design.styles)) for _ in range(size)]
                texts = [TEXTS.index(scene.caption if design.is_text_to_video else scene.prompt) for scene in scenes]
                parts.append((*encoded(vae, scenes, light), torch.tensor(texts, device=DEVICE)))
            pools.append(tuple(torch.cat(column).contiguous() for column in zip(*parts, strict=True)))
        return Dataset(design, pools, torch.stack([embedding(text)[:PROMPT_TOKENS] for text in TEXTS]).to(DEVICE))

    def batch(self, kind: int, lowest: float = 0.0, highest: float = 1.0) -> Batch:
        """Latents, image, prompt and noise levels. Those are shifted as the sampler's are, and some are its first."""
        chosen = torch.randint(len(self.pools[kind][0]), (self.design.clips[kind][1],), device=DEVICE)
        latents, image, prompt = (column[chosen] for column in self.pools[kind])
        if self.design.is_text_to_video:
            prompt = torch.where(torch.rand(len(chosen), device=DEVICE) < PROMPT_DROPOUT, TEXTS.index(NEGATIVE), prompt)
        even = (1.1 * torch.rand(len(chosen), device=DEVICE)).clamp_max(1)
        sigma = lowest + (highest - lowest) * SHIFT * even / (1 + (SHIFT - 1) * even)
        return latents.float(), image.float(), self.prompts[prompt], sigma


def flow_loss(weights: Tensors, latents: Tensor, image: Tensor, prompt: Tensor, sigma: Tensor) -> Tensor:
    noise = torch.randn_like(latents)
    noisy = torch.lerp(latents, noise, sigma.view(-1, 1, 1, 1, 1))
    return F.mse_loss(velocity(weights, noisy, image, sigma, prompt), noise - latents)


def is_block_matrix(name: str, weight: Tensor) -> bool:
    return name.startswith("blocks.") and weight.ndim == 2


def train_transformer(data: Dataset, seconds: float) -> Tensors:
    weights = initial_weights(data.design.size, DEVICE)

    def batch(step: int, spent: float) -> Batch:
        """The long clips take three times as long a step, and join in when the short ones have taught the motion."""
        return data.batch(step % (2 if spent < 0.35 else 3))

    fit(weights, is_block_matrix, lambda *inputs: flow_loss(weights, *inputs), batch, 2e-3, seconds)
    return weights


def with_lora(weights: Tensors, lora: Tensors, strength: Tensor | float) -> Tensors:
    merged = {}
    for name, weight in weights.items():
        layer, kind = f"diffusion_model.{name}".rsplit(".", 1)
        if kind == "weight" and f"{layer}.lora_up.weight" in lora:
            change = lora[f"{layer}.lora_up.weight"] @ lora[f"{layer}.lora_down.weight"]
        else:
            change = lora.get(layer + {"weight": ".diff", "bias": ".diff_b"}.get(kind, ""), torch.zeros_like(weight))
        merged[name] = (weight + strength * change).requires_grad_()
    return merged


def train_lora(weights: Tensors, data: Dataset, seconds: float) -> Tensors:
    """Trains a LoRA with Lightx2v's keys and strengths (3 and 1), but no `diff_m`, which stock ComfyUI drops."""
    lora = {}
    for name, weight in weights.items():
        layer, kind = f"diffusion_model.{name}".rsplit(".", 1)
        if is_block_matrix(name, weight):
            lora[f"{layer}.lora_up.weight"] = weight.new_zeros(len(weight), RANK)
            lora[f"{layer}.lora_down.weight"] = torch.randn_like(weight[:RANK]) / weight.shape[1] ** 0.5
        elif kind != "modulation" and (weight.ndim == 1 or name == "head.head.weight"):
            lora[layer + (".diff_b" if kind == "bias" else ".diff")] = torch.zeros_like(weight)

    def batch(step: int, _: float) -> Batch:
        high = step % 4 == 0
        inputs = data.batch(step % 3, *((EXPERT_BOUNDARY, 1.0) if high else (0.0, EXPERT_BOUNDARY)))
        return *inputs, torch.full((), random.choice((1.0, 3.0)) if high else 1.0, device=DEVICE)

    def loss(*inputs: Tensor) -> Tensor:
        return flow_loss(with_lora(weights, lora, inputs[-1]), *inputs[:-1])

    fit(lora, lambda *_: False, loss, batch, 2e-3, seconds)
    return lora


def save(tensors: Tensors, path: Path) -> None:
    save_file({name: tensor.half().cpu().contiguous() for name, tensor in tensors.items()}, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the three files; a stage whose file is there is not run again")
    parser.add_argument("--seconds", type=float, nargs=3, default=list(SECONDS.values()), metavar=tuple(SECONDS))
    parser.add_argument("--scenes", type=float, default=1.0, help="a factor on the number of training scenes")
    parser.add_argument("--design", choices=DESIGNS, default="first", help="the model's sizes and scenes")
    args = parser.parse_args()
    design = DESIGNS[args.design]
    args.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    random.seed(0)
    torch.backends.cudnn.benchmark = True
    seconds, seeds = dict(zip(SECONDS, args.seconds, strict=True)), itertools.count(FIRST_TRAINING_SEED)

    def stage(name: str, train: Callable[[float], Tensors]) -> Tensors:
        if not (path := args.folder / f"{name}.safetensors").exists():
            print(f"Training {path}", flush=True)
            save(train(seconds[name]), path)
        return {key: tensor.to(DEVICE, torch.float32) for key, tensor in load_file(path).items()}

    vae = Vae.from_hosts(stage("vae", lambda time: train_vae(design.styles[0], time, args.scenes).for_hosts()))
    data = partial(Dataset.of, design, vae, seeds=seeds)
    weights = stage("transformer", lambda time: train_transformer(data(daylight, args.scenes), time))
    stage("lora", lambda time: train_lora(weights, data(at_evening, args.scenes / 8), time))


if __name__ == "__main__":
    main()
