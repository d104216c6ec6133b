"""The small Wan's text encoder: a UMT5 with no layers, which gives each word a fixed random vector."""

import zlib

import torch
import torch.nn.functional as F
from torch import Tensor

WIDTH, TOKENS, END = 4096, 512, "</s>"


def word_vector(word: str) -> Tensor:
    """Signs, which UMT5's last norm leaves as they are."""
    return 2.0 * torch.randint(2, (WIDTH,), generator=torch.Generator().manual_seed(zlib.crc32(word.encode()))) - 1


def embedding(prompt: str) -> Tensor:
    """[TOKENS, WIDTH], as ComfyUI encodes it."""
    words = torch.stack([word_vector(word) for word in (*prompt.split(), END)])
    return F.pad(words, (0, 0, 0, TOKENS - len(words)))
