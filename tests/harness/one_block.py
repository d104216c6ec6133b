"""One random block and its inputs, for the engine alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wansprint.attention.backends import AttentionSpec
from wansprint.attention.choice import working_kernels
from wansprint.compile.graphs import compile_graphs
from wansprint.compile.options import Compilation
from wansprint.engine.runner import BlockRunner
from wansprint.engine.specs import block_specs
from wansprint.kernels.quantize import FP8, quantize_rows, rotated_rows, token_rotation
from wansprint.wan.block import BlockConfig, rotations
from wansprint.weights.formats import choose_matmul

HEAD_SIZE = 128


@dataclass(frozen=True)
class OneBlock:
    weights: dict[str, Tensor]
    kernel_name: str | None = None

    @staticmethod
    def random(size: random_wan.Size, dtype: torch.dtype, device: str) -> "OneBlock":
        model = random_wan.model(random_wan.Size(size.width, size.feed_forward, 1), 0, dtype, device=device)
        return OneBlock({name.removeprefix("blocks.0."): t for name, t in model.items() if name.startswith("blocks.")})

    def quantized(self, format: str = "fp8") -> "OneBlock":
        weights, table = dict(self.weights), self.weights["modulation"]
        kernel = choose_matmul(format, table.device, table.dtype).kernel
        assert kernel is not None
        if kernel.codes != FP8:
            weights["rotation"] = token_rotation(table.device, table.dtype)
        for name, weight in self.weights.items():
            if weight.ndim == 2:
                weights[name], scale = (quantize_rows if kernel.codes == FP8 else rotated_rows)(weight)
                assert scale is not None
                weights[name.removesuffix("weight") + "scale"] = scale
        return OneBlock(weights, kernel.name)

    def program(self, compilation: Compilation | None) -> BlockRunner:
        table = self.weights["modulation"]
        config = BlockConfig(table.shape[-1] // HEAD_SIZE, 1e-6, self.kernel_name)
        graphs, site = (
            block_specs(config, self.weights, table.dtype),
            AttentionSpec(table.device, table.dtype, HEAD_SIZE),
        )
        rung = compile_graphs(graphs[:2], compilation, table.device, working_kernels(site), lambda _: None)
        return rung.block_program(graphs, site._replace(dtype=config.attention_dtype(table.dtype)))

    def inputs(self, tokens: int, batch: int = 1, timesteps: int = 1, prompt: int = 512) -> tuple[Tensor, ...]:
        """x, e, freqs and context."""
        table = self.weights["modulation"]
        width, generator = table.shape[-1], torch.Generator(table.device).manual_seed(1)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=table.device, dtype=table.dtype)

        freqs = rotations(normal(1, tokens, HEAD_SIZE // 2))
        return normal(batch, tokens, width), normal(batch, timesteps, 6, width) / 2, freqs, normal(batch, prompt, width)
