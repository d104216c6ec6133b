"""A Wan's sizes. They are all that its packages depend on, and a file's header or a folder's config has them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import WanSprintError
from .graphs import BlockConfig
from .signature import BlockSignatures, Signature, block_signatures, stem_signature
from .weights import scale_name, with_rotation

HEAD_SIZE = 128
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Outline:
    width: int
    feed_forward: int
    heads: int
    blocks: int
    channels: int
    """That the stem takes."""
    latents: int
    """The channels of the result: 16, or 48 with Wan 2.2's own VAE."""
    eps: float = 1e-6
    image_layers: bool = False

    def __post_init__(self) -> None:
        sizes = (self.width, self.feed_forward, self.heads, self.blocks, self.channels, self.latents)
        if not all(type(size) is int and 0 < size <= 1 << 16 for size in sizes) or self.width % (2 * self.heads):
            raise WanSprintError(f"No Wan has these sizes: {self}.")

    @staticmethod
    def of_config(config: Mapping[str, Any]) -> "Outline":
        """From diffusers' settings, with its defaults."""
        heads, channels = config.get("num_attention_heads", 40), config.get("in_channels", 16)
        return Outline(
            width=heads * config.get("attention_head_dim", HEAD_SIZE),
            feed_forward=config.get("ffn_dim", 13824),
            heads=heads,
            blocks=config.get("num_layers", 40),
            channels=channels,
            latents=config.get("out_channels", 16) or channels,
            eps=config.get("eps", 1e-6),
            image_layers=config.get("added_kv_proj_dim") is not None,
        )

    @staticmethod
    def of_shapes(shapes: Mapping[str, Sequence[int]], settings: Mapping[str, Any], name: str) -> "Outline":
        """From tensors under Wan's own names, and the settings that ComfyUI keeps in a file's metadata."""
        try:
            width = shapes["head.modulation"][-1]
            return Outline(
                width=width,
                feed_forward=shapes["blocks.0.ffn.0.weight"][0],
                heads=settings.get("num_heads", width // HEAD_SIZE),
                blocks=count_blocks(shapes, "blocks"),
                channels=shapes["patch_embedding.weight"][1],
                latents=shapes["head.head.weight"][0] // 4,
                eps=settings.get("eps", 1e-6),
                image_layers="blocks.0.cross_attn.k_img.weight" in shapes,
            )
        except (KeyError, IndexError) as missing:
            raise WanSprintError(f"{name} is not a Wan diffusion model: it lacks {missing}.") from None

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def pixels_a_token(self) -> int:
        return 32 if self.latents == 48 else 16

    @property
    def frames_a_second(self) -> int:
        """As the model was trained."""
        return 24 if self.latents == 48 else 16

    @property
    def block_shapes(self) -> dict[str, Shape]:
        """One block's parameters. The linear weights are those with two axes."""
        width, hidden, images = self.width, self.feed_forward, self.image_layers
        squares = [f"{kind}_attn.{letter}" for kind in ("self", "cross") for letter in "qkvo"]
        norms = [f"{kind}_attn.norm_{letter}" for kind in ("self", "cross") for letter in "qk"]
        layers: dict[str, Shape] = dict.fromkeys(
            squares + ["cross_attn.k_img", "cross_attn.v_img"] * images, (width, width)
        )
        layers |= {"ffn.0": (hidden, width), "ffn.2": (width, hidden), "norm3": (width,)}
        shapes: dict[str, Shape] = {f"{norm}.weight": (width,) for norm in norms + ["cross_attn.norm_k_img"] * images}
        for layer, shape in layers.items():
            shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
        return {"modulation": (1, 6, width), **shapes}

    def config(self, kernel_name: str | None) -> BlockConfig:
        return BlockConfig(self.heads, self.eps, kernel_name)

    def block_outlines(self, config: BlockConfig, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """What a block holds, on meta: 8-bit layers as codes and scales."""
        outlines = {}
        for name, shape in self.block_shapes.items():
            codes = config.codes if len(shape) == 2 else None
            outlines[name] = torch.empty(shape, dtype=codes or dtype, device="meta")
            if codes:
                outlines[scale_name(name)] = torch.empty(shape[0], 1, dtype=torch.float32, device="meta")
        return outlines

    def signatures(self, config: BlockConfig, dtype: torch.dtype) -> BlockSignatures:
        weights = with_rotation(self.block_outlines(config, dtype), torch.device("meta"), dtype)
        return block_signatures(config, weights, dtype)

    def stem_signature(self) -> Signature:
        """ComfyUI keeps the stem in fp32."""
        weight = torch.empty(self.width, self.channels, 1, 2, 2, dtype=torch.float32, device="meta")
        return stem_signature({"weight": weight, "bias": weight.new_empty(self.width)})


def count_blocks(names: Mapping[str, object], kind: str) -> int:
    return len({found[0] for name in names if (found := re.match(rf"{kind}\.\d+\.", name))})
