"""Describes a Wan model's sizes, from a file's header or a folder's config. Compiled packages depend only on these."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..util.errors import WanSprintError

HEAD_SIZE = 128
Shape = tuple[int, ...]
RELEASED_BLOCKS = {1536: (30, 15), 3072: (30, 0), 5120: (40, 8)}
"""Maps the width of Wan 1.3B, 5B and 14B to the number of its blocks, and of those that its VACE model adds."""


@dataclass(frozen=True)
class WanConfig:
    width: int
    feed_forward: int
    heads: int
    blocks: int
    channels: int
    """The input channels of the patch embedding: the latents, and any conditioning frames and masks."""
    latents: int
    """The output channels: 16, or 48 with Wan 2.2's own VAE."""
    eps: float = 1e-6
    image_layers: bool = False
    vace_blocks: int = 0

    def __post_init__(self) -> None:
        sizes = (self.width, self.feed_forward, self.heads, self.blocks, self.channels, self.latents)
        if not all(type(size) is int and 0 < size <= 1 << 16 for size in sizes) or self.width % (2 * self.heads):
            raise WanSprintError(f"No Wan has these sizes: {self}.")

    @staticmethod
    def of_config(config: Mapping[str, Any]) -> "WanConfig":
        """Reads the sizes from a diffusers config, with diffusers' defaults."""
        heads = config.get("num_attention_heads", 40)
        channels = config.get("in_channels", 16)
        if config.get("latent_channels"):  # Wan Animate's config has this.
            channels = 2 * config["latent_channels"] + 4
        return WanConfig(
            width=heads * config.get("attention_head_dim", HEAD_SIZE),
            feed_forward=config.get("ffn_dim", 13824),
            heads=heads,
            blocks=config.get("num_layers", 40),
            channels=channels,
            latents=config.get("out_channels", 16) or channels,
            eps=config.get("eps", 1e-6),
            image_layers=config.get("added_kv_proj_dim") is not None,
            vace_blocks=len(config.get("vace_layers") or ()),
        )

    @staticmethod
    def of_shapes(shapes: Mapping[str, Sequence[int]], settings: Mapping[str, Any], name: str) -> "WanConfig":
        """Reads the sizes from tensor shapes under Wan's own names, and from ComfyUI's settings in the metadata."""
        try:
            width = shapes["head.modulation"][-1]
            return WanConfig(
                width=width,
                feed_forward=shapes["blocks.0.ffn.0.weight"][0],
                heads=settings.get("num_heads", width // HEAD_SIZE),
                blocks=count_blocks(shapes, "blocks"),
                channels=shapes["patch_embedding.weight"][1],
                latents=shapes["head.head.weight"][0] // 4,
                eps=settings.get("eps", 1e-6),
                image_layers="blocks.0.cross_attn.k_img.weight" in shapes,
                vace_blocks=count_blocks(shapes, "vace_blocks"),
            )
        except (KeyError, IndexError) as missing:
            raise WanSprintError(f"{name} is not a Wan diffusion model: it lacks {missing}.") from None

    @property
    def missing_blocks(self) -> str | None:
        """Returns text such as "20 of the 40 blocks" if the released Wan of this width has more, and else None."""
        blocks, vace_blocks = RELEASED_BLOCKS.get(self.width, (0, 0))
        if self.blocks < blocks:
            return f"{self.blocks} of the {blocks} blocks"
        return f"{self.vace_blocks} of the {vace_blocks} VACE blocks" if 0 < self.vace_blocks < vace_blocks else None

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def is_5b(self) -> bool:
        """Tells whether it works with Wan 2.2's own VAE, as only the 5B model does."""
        return self.latents == 48

    @property
    def pixels_per_token(self) -> int:
        return 32 if self.is_5b else 16

    @property
    def frames_per_second(self) -> int:
        """The frame rate that the model was trained at."""
        return 24 if self.is_5b else 16

    @property
    def block_shapes(self) -> dict[str, Shape]:
        """The shapes of one block's parameters. The linear weights are those with two axes."""
        width = self.width
        squares = [f"{kind}_attn.{letter}" for kind in ("self", "cross") for letter in "qkvo"]
        norms = [f"{kind}_attn.norm_{letter}" for kind in ("self", "cross") for letter in "qk"]
        if self.image_layers:
            squares += ["cross_attn.k_img", "cross_attn.v_img"]
            norms += ["cross_attn.norm_k_img"]
        layers: dict[str, Shape] = dict.fromkeys(squares, (width, width))
        layers |= {"ffn.0": (self.feed_forward, width), "ffn.2": (width, self.feed_forward), "norm3": (width,)}
        shapes: dict[str, Shape] = {f"{norm}.weight": (width,) for norm in norms}
        for layer, shape in layers.items():
            shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
        return {"modulation": (1, 6, width), **shapes}

    @property
    def shapes(self) -> dict[str, Shape | None]:
        """The parameters that every Wan of these sizes has. Those outside the blocks have None for a shape."""
        blocks = [f"blocks.{index}" for index in range(self.blocks)]
        vace = [f"vace_blocks.{index}" for index in range(self.vace_blocks)]
        layers = ["patch_embedding", "time_projection.1", "head.head"]
        layers += [f"{kind}_embedding.{index}" for kind in ("text", "time") for index in (0, 2)]
        layers += [f"img_emb.proj.{index}" for index in (0, 1, 3, 4) if self.image_layers]
        layers += [f"{block}.after_proj" for block in vace]
        layers += ["vace_patch_embedding", "vace_blocks.0.before_proj"] if vace else []
        outside = ["head.modulation", *(f"{layer}.{part}" for layer in layers for part in ("weight", "bias"))]
        inside = {f"{block}.{name}": shape for block in blocks + vace for name, shape in self.block_shapes.items()}
        return {**inside, **dict.fromkeys(outside)}


def count_blocks(names: Mapping[str, object], kind: str) -> int:
    return len({name.split(".")[1] for name in names if re.match(rf"{kind}\.\d+\.", name)})
