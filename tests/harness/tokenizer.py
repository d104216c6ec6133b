"""A small SentencePiece model with UMT5's special tokens, as a text encoder's file holds it."""

import io
from collections.abc import Iterable

import sentencepiece
import torch


def train_tokenizer(sentences: Iterable[str], kind: str, most_tokens: int) -> torch.Tensor:
    """`kind` is `char`, which spells anything, or `word`."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type=kind,
        vocab_size=most_tokens,
        hard_vocab_limit=False,
        byte_fallback=kind == "char",
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    return torch.tensor(list(model.getvalue()), dtype=torch.uint8)
