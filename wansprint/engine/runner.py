"""Runs a block: `before`, self-attention, `after`, one sample at a time, in pieces that fit the free memory."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from ..attention.backends import Attention, AttentionSpec, ignoring_context
from ..attention.choice import heads_within
from ..attention.context import NO_LAYOUT, AttentionContext, TokenLayout
from ..compile.graphs import PackageError
from ..compile.spec import Graph
from ..kernels.matmul import MatmulKernel
from ..kernels.sdpa import LseKernel, on_kernels, preferring
from ..util.codes import Code
from ..util.devices import Awaited
from ..util.errors import size_text
from ..util.switches import torch_defaults
from .block import Weights, layer_input, layer_output
from .block_check import OutOfLine, block_error
from .host import Host
from .memory import BlockMemory, Chunking
from .output_layer import contexts_by_sample
from .reporter import Reporter, Topic
from .sampling import SamplingState
from .specs import TOKENS, BlockSpecs
from .ulysses import Ranks, Ulysses

Tensors = Sequence[Tensor]
Pause = Callable[[], None]

# This is in seconds. A cancel may have to wait for two pieces.
LONGEST_PIECE = 0.75
# A block that takes less counts as one piece, however it is chunked.
QUICK_BLOCK = 0.2
# Running a block twice costs less than leaner chunks do, as long as it happens only once in this many blocks.
BLOCKS_PER_RETRY = 8
ADVICE = "Close other programs that use the card, or choose a smaller size."
NO_CONTEXT = AttentionContext()


def no_pause() -> None:
    pass


def chunk_tokens(device: torch.device, compiled: bool, kernel: MatmulKernel | None = None) -> int:
    """Returns the most tokens to run at once. A CPU holds more intermediates, as does eager code that scales."""
    if device.type == "cpu":
        return 2048
    return TOKENS.most if compiled or (kernel and kernel.scaled_multiply) else 8192


@dataclass
class ModelCall:
    """What the host knows of the running call of the model. All its blocks share it."""

    layout: TokenLayout = NO_LAYOUT
    timestep: float = 0.0
    video_blocks: int | None = None
    """The blocks from there on are VACE's, whose tokens all condition the video."""
    rows: Tensor | None = None
    """Where each token has its own timestep, this says which of the distinct ones each of this rank's tokens has."""
    ranks: Ranks | None = None
    pause: Pause = no_pause
    """The host calls it before each block."""
    reserved: Callable[[], int] = int
    """Returns the bytes that are free now but that streaming will take."""
    convert_ahead: Callable[[Callable[[], bool]], None] = lambda _: None
    """Lets the store use the time in which the CPU waits for attention. It gets a test for the end of that time."""
    chunkings: dict[object, list[Chunking]] = field(default_factory=dict)
    """The chunking that is in use, and then the leaner ones. A host may keep these for a whole sampling."""
    sampling: SamplingState | None = None
    """The running sampling. Without one, no block is checked and no head is remembered."""
    block_began: float = -math.inf
    blocks_since_failure: float = math.inf

    @property
    def tokens(self) -> int:
        """The number of tokens on all ranks together."""
        return math.prod(self.layout.grid or [0])

    def begin_block(self) -> Pause:
        """Returns the pause between the block's pieces.

        After a quick block there is none. It would leave the card one short piece to work on, while the CPU launches
        the conversions of the next block's streamed weights.
        """
        began = self.block_began
        self.block_began = perf_counter()
        return no_pause if self.block_began - began < QUICK_BLOCK else self.pause

    def is_kept(self, block: int | None) -> bool:
        """Tells whether this sampling runs that block in 16 bits, against the recipe."""
        return self.sampling is not None and block in self.sampling.kept_blocks

    def context(self, block: int) -> AttentionContext:
        is_control = self.video_blocks is not None and block >= self.video_blocks
        context = AttentionContext(self.layout.all_conditioning() if is_control else self.layout, self.timestep, block)
        if self.sampling is None:
            return context
        failed = self.sampling.failed_heads[block]
        failed.begin_call(self.timestep)
        return replace(context, failed=failed)


class HostAttention(NamedTuple):
    """The parts of a block that are the host's, so that its patches on them apply. Each takes the whole batch."""

    self_attention: Callable[[LseKernel, Tensor, Tensor, Tensor], Tensor]
    """Gets our kernel for one sample, and Q, K and V."""
    cross_attention: Callable[[Tensor, Tensor], Tensor] | None = None
    """In a split block, it gets the tokens and their norm, and returns the new tokens."""
    self_attention_layer: Callable[[Tensor], Tensor] | None = None
    """In a split block, it may replace `self_attention` and the projections around it. It gets the modulated tokens."""


@dataclass(frozen=True)
class BlockRunner:
    """Runs any block of one kind. It holds no weights."""

    specs: BlockSpecs
    graphs: Mapping[str, Graph]
    """The graphs by name: `before` and `after`, or for a split block `before`, `middle` and `feed`."""
    self_attention: Attention
    attention_spec: AttentionSpec
    kernels: tuple[str, ...]
    """SDPA's kernels, the preferred one first."""
    memory: BlockMemory
    host: Host
    reporter: Reporter
    chunk: int
    """The most tokens at once."""
    group: int | None = None
    """The most heads at once."""
    pause: Pause = no_pause
    """It is called between pieces of work."""

    @property
    def heads(self) -> int:
        return self.memory.heads

    def usual_need(self, batch: int, tokens: int) -> int:
        return self.memory.usual_need(batch, tokens, self.chunk)

    def uncompiled(self) -> "BlockRunner":
        graphs = {spec.name: spec.eager for spec in self.specs}
        chunk = chunk_tokens(self.attention_spec.device, False, self.specs.config.kernel)
        return replace(self, graphs=graphs, memory=replace(self.memory, compiled=False), chunk=chunk)

    def in_fp32(self) -> "BlockRunner":
        """Returns the same code with nothing rounded, to compare with the host's. It takes fp32 activations."""
        graphs = {spec.name: partial(spec.reference, spec) for spec in self.specs}
        return replace(self, graphs=graphs, self_attention=ignoring_context(on_kernels(self.kernels)))

    @torch_defaults()
    def run(
        self,
        call: ModelCall,
        block: int,
        get_weights: Callable[[], Weights],
        x: Tensor,
        *inputs: Tensor,
        host_attention: HostAttention | None = None,
    ) -> Tensor:
        """Runs a block in chunks that fit what is free at the first block. If memory runs out, it runs again.

        The cause is often the gaps that streaming leaves in the allocator's pool, and emptying that is enough. Smaller
        chunks follow if memory runs out again soon.

        Raises:
            OutOfLine: If a sampling's first call of an 8-bit block finds that it has to run in 16 bits.
        """
        batch, tokens, _ = x.shape
        key = (self.memory, batch, tokens)
        if key not in call.chunkings:
            call.chunkings[key] = self._fitting(call, batch, tokens)
        chunkings = call.chunkings[key]
        pause = call.begin_block()
        call.blocks_since_failure += 1
        while True:
            runner = self._with_chunking(call, chunkings[0], pause)
            try:
                return runner._checked_call(call, block, get_weights(), x, *inputs, host_attention=host_attention)
            except (torch.OutOfMemoryError, PackageError) as error:
                cause = "Memory ran out" if isinstance(error, torch.OutOfMemoryError) else "The compiled code failed"
                if call.ranks:  # the others have gone on to their next exchange
                    raise
                is_rare = call.blocks_since_failure >= BLOCKS_PER_RETRY
                if len(chunkings) == 1 and not is_rare:
                    self.reporter.say(Topic.QUANTIZE, f"{cause}, also in the smallest pieces. {ADVICE}", logging.ERROR)
                    raise
            call.blocks_since_failure = 0
            self.host.empty_cache()
            if not is_rare:
                del chunkings[0]
                self.reporter.warn(Topic.QUANTIZE, Code.SMALLER_PIECES, f"{cause}, so {_describe(chunkings[0])}.")

    def __call__(
        self,
        weights: Weights,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        *contexts: Tensor,
        rows: Tensor | None = None,
        context: AttentionContext = NO_CONTEXT,
        host_attention: HostAttention | None = None,
    ) -> Tensor:
        """Runs a block on x [B, L, C], e [B, T, 6, C], freqs [B, L, D/2, 2, 2] and contexts [B, S, C].

        A batch of 1 is broadcast. `rows` [L] says which of the T timesteps each token has. By default each timestep
        has an equal run of the tokens.
        """
        rows = _rows(x, e) if rows is None else rows
        chunks = partial(in_chunks, len(rows), self.chunk, pause=self.pause)
        grouped = partial(in_groups, self.self_attention, self.group, self.pause)
        output_weight = partial(self.specs.config.weight_of, weights, "self_attn.o")
        samples = contexts_by_sample(context, output_weight, weights["modulation"], self.heads, x, e)

        def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, lse: Tensor | None = None) -> Tensor:
            return grouped(q, k, v, heads, replace(next(samples), lse=lse))

        def before(x: Tensor, e: Tensor, freqs: Tensor) -> Tensors:
            return chunks(lambda part: self.graphs["before"](weights, x[part], e, rows[part], freqs[part]))

        def after(x: Tensor, y: Tensor, e: Tensor, *contexts: Tensor) -> Tensors:
            return chunks(lambda part: self.graphs["after"](weights, x[part], y[part], e, rows[part], *contexts))

        def whole(x: Tensor, e: Tensor, freqs: Tensor, *contexts: Tensor) -> Tensors:
            q, k, v = before(x, e, freqs)
            y = grouped(q, k, v, self.heads, next(samples), out=q)
            del q, k, v
            return after(x, y, e, *contexts)

        def middle(x: Tensor, y: Tensor, e: Tensor) -> Tensors:
            return chunks(lambda part: self.graphs["middle"](weights, x[part], y[part], e, rows[part]))

        def feed(x: Tensor, e: Tensor) -> Tensors:
            return chunks(lambda part: self.graphs["feed"](weights, x[part], e, rows[part]))

        def to_layer(x: Tensor, e: Tensor) -> Tensors:
            return layer_input(self.specs.config, weights, x, e, rows)

        def from_layer(x: Tensor, y: Tensor, e: Tensor) -> Tensors:
            return layer_output(self.specs.config, weights, x, y, e, rows)

        with preferring(self.kernels):
            if host_attention is None:
                return by_sample(whole, x, e, freqs, *contexts)[0]
            self_attention, cross_attention, layer = host_attention
            # Each is one expression, so that no name keeps Q, K, V or their result alive.
            if cross_attention is None:
                return by_sample(after, x, self_attention(attend, *by_sample(before, x, e, freqs)), e, *contexts)[0]
            if layer:
                x = cross_attention(*by_sample(from_layer, x, layer(*by_sample(to_layer, x, e)), e))
            else:
                x = cross_attention(*by_sample(middle, x, self_attention(attend, *by_sample(before, x, e, freqs)), e))
            return by_sample(feed, x, e)[0]

    def _checked_call(
        self,
        call: ModelCall,
        block: int,
        weights: Weights,
        x: Tensor,
        e: Tensor,
        *inputs: Tensor,
        host_attention: HostAttention | None,
    ) -> Tensor:
        context = call.context(block)
        context = replace(context, while_waiting=lambda awaited: call.convert_ahead(awaited.is_there))
        sampling = call.sampling
        config = self.specs.config
        rows = _rows(x, e) if call.rows is None else call.rows
        run = partial(self, weights, x, e, *inputs, rows=rows, context=context, host_attention=host_attention)
        # A layer in another format is the file's own choice, and its error would hide the others'.
        limit = config.format.worst_layer_error if config.format and not config.other_kernels else None
        if sampling is None or limit is None or block in sampling.block_errors:
            return run()
        # The check takes the CPU far longer to launch than the card to run, so it starts behind attention if it can.
        start_check = cache(partial(block_error, config, weights, context, rows, x, e, *inputs))

        def while_waiting(awaited: Awaited) -> None:
            start_check()
            context.while_waiting(awaited)

        with preferring(self.kernels):
            result = run(context=replace(context, while_waiting=while_waiting))
            error = start_check().result().item()
        if call.ranks:  # they have to agree, since the format sets the dtype that they exchange
            error = float(call.ranks.gather(torch.full((1, 1), error, device=x.device), call.ranks.size).max())
        sampling.block_errors[block] = error
        if error > limit:
            raise OutOfLine
        return result

    def _with_chunking(self, call: ModelCall, chunking: Chunking, pause: Pause) -> "BlockRunner":
        if call.ranks is None:
            return replace(self, chunk=chunking.chunk, group=chunking.group, pause=pause)
        # Every rank has to make the same exchanges, whatever its memory. So heads are grouped only after them.
        ulysses = Ulysses(call.ranks, call.tokens, partial(in_groups, self.self_attention, chunking.group, pause))
        return replace(self, chunk=chunking.chunk, self_attention=ulysses, pause=pause)

    def _fitting(self, call: ModelCall, batch: int, tokens: int) -> list[Chunking]:
        memory = self.memory
        room = self.host.free_memory(self.attention_spec.device) - call.reserved() - (batch - 1) * tokens * memory.row
        chunkings = memory.fitting(tokens, self.chunk, room)
        if chunkings[0].group < self.heads or chunkings[0].chunk < min(self.chunk, tokens):
            self.reporter.say(Topic.QUANTIZE, f"To fit the free memory, {_describe(chunkings[0])}.")
        short = memory.need(tokens, chunkings[0]) - room
        if short > 0:
            text = (
                f"Even so, memory is {size_text(int(short))} short. This may fail, or crawl in Windows' shared memory."
            )
            self.reporter.warn(Topic.QUANTIZE, Code.MEMORY_SHORT, f"{text} {ADVICE}")
        ranks = call.ranks.size if call.ranks else 1
        length = call.tokens if call.ranks else tokens
        within = partial(heads_within, LONGEST_PIECE, self.attention_spec, length)
        return [chunking._replace(group=within(-(-chunking.group // ranks))) for chunking in chunkings]


def by_sample(run: Callable[..., Tensors], *batches: Tensor) -> Tensors:
    """Runs each sample alone. The first tensor gives the batch size, and another with a batch of 1 is broadcast."""
    samples = zip(*(t.expand(len(batches[0]), *t.shape[1:]) for t in batches), strict=True)
    results = zip(*(run(*sample) for sample in samples), strict=True)
    return [parts[0][None] if len(parts) == 1 else torch.stack(parts) for parts in results]


def in_chunks(tokens: int, chunk: int, run: Callable[[slice], Tensors], pause: Pause = no_pause) -> Tensors:
    """Joins the results [tokens, any width] of `run` on each chunk, and holds only one chunk's at a time."""
    if tokens <= chunk:
        return run(slice(None))
    wholes: list[Tensor] = []
    chunk = -(-tokens // -(-tokens // chunk))  # as many chunks, but all of one size
    for start in range(0, tokens, chunk):
        pause()
        part = slice(start, start + chunk)
        pieces = run(part)
        wholes = wholes or [piece.new_empty(tokens, piece.shape[1]) for piece in pieces]
        for whole, piece in zip(wholes, pieces, strict=True):
            whole[part] = piece
        del pieces, piece
    return wholes


def in_groups(
    attention: Attention,
    group: int | None,
    pause: Pause,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    context: AttentionContext,
    out: Tensor | None = None,
) -> Tensor:
    """Attends with `group` heads at a time. With fewer than all, the result goes to `out`, which may be Q."""
    if group is None or group >= heads:
        return attention(q, k, v, heads, context)
    size = q.shape[1] // heads
    out = torch.empty_like(q) if out is None else out
    for first in range(0, heads, group):
        pause()
        part = slice(first * size, (first + group) * size)
        some_q, some_k, some_v = (t[:, part].contiguous() for t in (q, k, v))
        out[:, part] = attention(some_q, some_k, some_v, min(group, heads - first), context.from_head(first))
        del some_q, some_k, some_v
    return out


def _rows(x: Tensor, e: Tensor) -> Tensor:
    tokens = x.shape[1]
    return torch.arange(tokens, dtype=torch.int32, device=x.device) // -(-tokens // e.shape[1])


def _describe(chunking: Chunking) -> str:
    heads = "1 head" if chunking.group == 1 else f"{chunking.group} heads"
    return f"blocks run up to {chunking.chunk:,} tokens and {heads} at a time"
