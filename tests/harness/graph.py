"""Writes API prompts."""

from typing import Any

Link = list[Any]
"""A node's id and the number of its output."""


class Graph(dict[str, dict[str, Any]]):
    def add(self, class_type: str, node: str | None = None, **inputs: Any) -> Link:
        node = node or str(len(self) + 1)
        self[node] = {"class_type": class_type, "inputs": inputs}
        return [node, 0]

    def load(self, name: str, node: str | None = None) -> Link:
        return self.add("UNETLoader", node, unet_name=name, weight_dtype="default")

    def stock_lora(self, model: Link, name: str, strength: float = 1.0, node: str | None = None) -> Link:
        return self.add("LoraLoaderModelOnly", node, model=model, lora_name=name, strength_model=strength)

    def fuse(self, model: Link, name: str, strength: float = 1.0, node: str | None = None) -> Link:
        return self.add("WanSprintFuseLora", node, model=model, lora_name=name, strength=strength)

    def optimize(self, model: Link, node: str | None = None, **inputs: Any) -> Link:
        return self.add("WanSprintOptimize", node, model=model, **{"quality": "balanced", **inputs})

    def quantize(self, model: Link, node: str | None = None, **inputs: Any) -> Link:
        return self.add("WanSprintQuantize", node, model=model, **{"format": "fp8", **inputs})

    def compile(self, model: Link, node: str | None = None, **inputs: Any) -> Link:
        return self.add("WanSprintCompile", node, model=model, **{"backend": "aoti", **inputs})

    def attention(self, model: Link, node: str | None = None, **inputs: Any) -> Link:
        return self.add("WanSprintAttention", node, model=model, **{"mode": "auto", **inputs})

    def random_inputs(self, size: tuple[int, int, int], batch: int = 1, prompt_tokens: int = 512) -> tuple[Link, ...]:
        """Adds random prompts and a latent, with no text encoder or VAE."""
        width, height, length = size
        inputs = {"width": width, "height": height, "length": length, "batch": batch, "prompt_tokens": prompt_tokens}
        node, _ = self.add("HarnessRandomInputs", None, **inputs)
        return tuple([node, output] for output in range(3))

    def sampler(
        self,
        model: Link,
        inputs: tuple[Link, ...],
        steps: range,
        of: int,
        seed: int,
        cfg: float = 1.0,
        node: str | None = None,
        sampler_name: str = "euler",
    ) -> Link:
        """Adds a sampler for some `steps` of a schedule, with the official workflow's settings."""
        positive, negative, latent = inputs
        return self.add(
            "KSamplerAdvanced",
            node,
            model=model,
            add_noise="enable" if steps.start == 0 else "disable",
            noise_seed=seed,
            steps=of,
            cfg=cfg,
            sampler_name=sampler_name,
            scheduler="simple",
            positive=positive,
            negative=negative,
            latent_image=latent,
            start_at_step=steps.start,
            end_at_step=steps.stop,
            return_with_leftover_noise="enable" if steps.stop < of else "disable",
        )
