"""Decides a WanSprint model's self-attention, for our blocks and for those that run on stock code."""

import logging
from functools import partial
from typing import Any

from comfy.ldm.modules import attention
from comfy.ldm.wan import model as wan
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ...wansprint.attention.backends import XFORMERS
from ...wansprint.attention.choice import choose, fastest_kernels
from ...wansprint.attention.exact import Attention, attend, attend_in_pieces
from ...wansprint.attention.probe import Site
from ...wansprint.model.block import by_sample
from . import status
from .notes import Role
from .runtime import Runtime
from .toggle import Function, foreign_override, with_override

# Kernels that a user asked for with one of ComfyUI's flags. They may well beat SDPA on that card.
CHOSEN_AT_START = ("attention_sage", "attention_flash")
# 8-bit attention saves about half of the time, so from here on the heads that are computed twice use that up.
WASTEFUL_SHARE = 0.4


def program_attention(runtime: Runtime, site: Site) -> Attention:
    """The Attention node decides, else the xformers toggle, else ComfyUI's flags."""
    if runtime.toggle:
        text = "In WanSprint's blocks the toggle covers self-attention. Their cross-attention is on SDPA."
        status.say(runtime.toggle.node, text)
    if runtime.recipe.attention:
        return _guarded(runtime, site)
    name = attention.optimized_attention.__name__
    chosen: Attention
    if runtime.toggle and runtime.toggle.allows(site):
        chosen, text = XFORMERS.attend, f"exact, on xformers, as node {runtime.toggle.node} asks"
    elif name in CHOSEN_AT_START:
        chosen, text = _comfy_attention, f"{name}, which ComfyUI was started with"
    else:
        kernels = fastest_kernels(site)
        chosen, text = (
            attend if kernels else attend_in_pieces,
            f"exact, on SDPA's {next(iter(kernels), 'default')} kernel",
        )
    runtime.notes.say(Role.COMPILE, f"Self-attention: {text}.")
    return chosen


class SelfAttention(wan.WanSelfAttention):
    """The stock layer, which gets the Attention node's choice through ComfyUI's attention override."""

    runtime: Runtime

    def forward(self, x: Tensor, freqs: Tensor, transformer_options: dict[str, Any] | None = None) -> Tensor:
        options = {} if transformer_options is None else transformer_options
        return super().forward(x, freqs, transformer_options=self._with_choice(options))

    def attend(self, chosen: Attention, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """What the stock layer does between its projections, for a batch. Patches get the dtype that they expect."""
        dtype, heads = self.runtime.dtype, self.num_heads
        if foreign_override(options):
            inputs = (t.to(dtype) for t in (q, k, v))
            y = wan.optimized_attention(*inputs, heads=heads, transformer_options=self._with_choice(options))
        else:
            y = _for_batch(chosen, q, k, v, heads)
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
        return _for_batch(_guarded(self.runtime, Site(q.device, q.dtype, q.shape[-1] // heads)), q, k, v, heads)


def sample_and_report(run: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
    """Wraps a sampler's whole run."""
    model = run.class_obj.model_patcher
    tally, say = model.runtime.tally, partial(model.notes.say, Role.ATTENTION)
    tally.clear()
    result = run(*args, **kwargs)
    if tally.heads:
        say(tally.describe(), logging.WARNING if tally.recomputed else logging.INFO)
        if tally.recomputed > WASTEFUL_SHARE * tally.heads:
            say("With so many heads computed twice, mode exact is likely to be faster.", logging.WARNING)
    elif not tally.short_calls:
        say("Not used: another node's patch computes self-attention itself. Keep one of the two.", logging.WARNING)
    return result


def _for_batch(chosen: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return by_sample(lambda q, k, v: [chosen(q, k, v, heads)], q, k, v)[0]


def _guarded(runtime: Runtime, site: Site) -> Attention:
    if site not in runtime.attention:
        plan, node = runtime.recipe.attention, runtime.notes.node(Role.ATTENTION)
        assert plan is not None
        with runtime.notes.failing_on(Role.ATTENTION), status.progress(node) as update:
            update(0, "Trying the attention kernels")
            xformers = runtime.toggle is None or runtime.toggle.allows(site)
            choice = choose(plan, site, runtime.tally, xformers, throw_exception_if_processing_interrupted)
        chosen, *reasons = choice.text.split("\n", 1)
        status.say(node, chosen, logging.WARNING if choice.fell_back else logging.INFO)
        for text in reasons:
            status.say(node, text, status.DETAIL)
        runtime.attention[site] = choice.attend
    return runtime.attention[site]


def _comfy_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return attention.optimized_attention(q[None], k[None], v[None], heads=heads)[0]
