"""Gives the engine's self-attention to blocks, and parts of blocks, that run on stock code."""

import logging
from functools import partial
from typing import Any

from comfy.ldm.wan import model as wan
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ....wansprint.attention.backends import AttentionSpec
from ....wansprint.engine.reporter import Topic
from ....wansprint.engine.runner import by_sample
from ....wansprint.kernels.sdpa import AttentionKernel
from ....wansprint.util.codes import Code
from ..compat.xformers import Function, foreign_override, with_override
from .runtime import Runtime


class SelfAttention(wan.WanSelfAttention):
    """The stock layer, which gets the Attention node's choice through ComfyUI's attention override."""

    runtime: Runtime
    index = 0
    """Of its block."""

    def forward(self, x: Tensor, freqs: Tensor, transformer_options: dict[str, Any] | None = None) -> Tensor:
        options = {} if transformer_options is None else transformer_options
        return super().forward(x, freqs, transformer_options=self._with_choice(options))

    def attend(self, options: dict[str, Any], chosen: AttentionKernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """What the stock layer does between its projections, for a batch. Patches get the dtype that they expect."""
        dtype, heads = self.runtime.dtype, self.num_heads
        if foreign_override(options):
            inputs = (t.to(dtype) for t in (q, k, v))
            y = wan.optimized_attention(*inputs, heads=heads, transformer_options=self._with_choice(options))
        else:
            [y] = by_sample(lambda q, k, v: [chosen(q, k, v, heads)], q, k, v)
        for patch in options.get("patches", {}).get("attn1_patch", ()):
            by_head = {name: t.to(dtype).unflatten(-1, (heads, -1)) for name, t in (("q", q), ("k", k))}
            y = patch({"x": y.to(dtype), **by_head, "transformer_options": options})
        return y.to(q.dtype)

    def _with_choice(self, options: dict[str, Any]) -> dict[str, Any]:
        if not self.runtime.recipe.attention:
            return options
        return with_override(options, partial(self._override, foreign_override(options)))

    def _override(self, foreign: Function | None, stock: Function, *args: Any, **kwargs: Any) -> Tensor:
        ours = partial(self._attend, stock)
        return foreign(ours, *args, **kwargs) if foreign else ours(*args, **kwargs)

    def _attend(self, stock: Function, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kw: Any) -> Tensor:
        """Another node's override may have made the call into something else than plain self-attention."""
        changed = args or kw.get("mask") is not None or kw.get("scale") or kw.get("skip_output_reshape")
        if changed or q.ndim != 3 or len({(t.shape, t.dtype) for t in (q, k, v)}) > 1:
            return stock(q, k, v, heads, *args, **kw)
        chosen = self.runtime.engine.attention(AttentionSpec(q.device, q.dtype, q.shape[-1] // heads))
        context = self.runtime.call.context(self.index)
        return by_sample(lambda q, k, v: [chosen(q, k, v, heads, context)], q, k, v)[0]


def sample_and_report(run: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
    """Wraps a sampler's whole run."""
    model = run.class_obj.model_patcher
    stats, reporter = model.runtime.stats, model.reporter
    stats.clear()
    result = run(*args, **kwargs)
    if stats.heads:
        # A few such heads are the guard at work, and nothing that a user of Optimize could act on.
        stands_out = stats.recomputed and not reporter.is_optimize(reporter.node(Topic.ATTENTION))
        reporter.say(Topic.ATTENTION, stats.describe(), Code.HEADS_RECOMPUTED if stands_out else logging.INFO)
        for text in stats.advice:
            reporter.warn(Topic.ATTENTION, Code.MANY_HEADS_RECOMPUTED, text)
        reporter.record(Topic.ATTENTION, "guard", stats.as_dict())
    elif not stats.short_calls:
        text = (
            "Not used: another node's patch computes self-attention itself, in place of WanSprint. Keep one of the two."
        )
        reporter.warn(Topic.ATTENTION, Code.ATTENTION_NOT_USED, text)
    return result
