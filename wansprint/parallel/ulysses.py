"""Ulysses: for self-attention, a rank trades some tokens with all heads for all tokens with some heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention.exact import Attention
from ..errors import WanSprintError
from .ranks import Ranks, shares


def check_shares(ranks: Ranks, count: int, what: str) -> None:
    if count < ranks.size:
        raise WanSprintError(f"{ranks.size} ranks cannot share {count} {what}. Start at most {count}.")


@dataclass(frozen=True)
class Ulysses:
    """Self-attention for this rank's share of `tokens`. Neither they nor the heads have to divide evenly."""

    ranks: Ranks
    tokens: int
    attention: Attention

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        rank, size, head_size = self.ranks.rank, self.ranks.size, q.shape[1] // heads
        widths = [head_size * count for count in shares(heads, size)]
        by_head = [len(q) * width for width in widths]
        by_token = [count * widths[rank] for count in shares(self.tokens, size)]

        def for_own_heads(own: Tensor) -> Tensor:
            sent = own.new_empty(own.numel())
            for piece, columns in zip(sent.split(by_head), own.split(widths, 1), strict=True):
                piece.view(columns.shape).copy_(columns)
            return self.ranks.exchange(sent, by_head, by_token).view(self.tokens, -1)

        y = self.attention(for_own_heads(q), for_own_heads(k), for_own_heads(v), widths[rank] // head_size)
        pieces = self.ranks.exchange(y.flatten(), by_token, by_head).split(by_head)
        return torch.cat([piece.view(len(q), -1) for piece in pieces], 1)
