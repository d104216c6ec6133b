"""An estimate of a step on cards that are not here, from their makers' rates. It measures nothing, and needs no GPU."""

from harness.cards import CARDS, GIGA, TERA, Card
from wansprint.kernels.select import WAN_14B, BlockWork

SIZES = {"480p": WAN_14B, "720p": WAN_14B._replace(tokens=75_600)}
# The bytes that a block's element-wise kernels read and write, for each token and each channel of the model's width.
STOCK_BYTES, OUR_BYTES = 98, 67
# The share of its rate that an INT8 kernel is taken to reach. Any other is taken to reach all of it.
EFFICIENCIES = 0.7, 1.0


def seconds(card: Card, work: BlockWork, matmul_rate: float, attention_rate: float, moved: int) -> float:
    arithmetic = (work.in_matmuls / matmul_rate + work.in_attention / attention_rate) / TERA
    return arithmetic + moved * work.tokens * work.width / (card.bandwidth * GIGA)


def ratios(card: Card, work: BlockWork, stock_has_int8: bool) -> str:
    found = []
    for int8 in (efficiency * card.int8 for efficiency in EFFICIENCIES):
        rates = (int8, int8) if stock_has_int8 else (card.fp8 or card.half, card.half)
        found.append(seconds(card, work, *rates, STOCK_BYTES) / seconds(card, work, int8, int8, OUR_BYTES))
    return " to ".join(dict.fromkeys(f"{ratio:.1f}" for ratio in found)) + "×"


if __name__ == "__main__":
    print(f"| | {' | '.join(f'{stock}, {size}' for stock in ('FP8 file', 'All in INT8') for size in SIZES)} |")
    for name, each in CARDS.items():
        print(f"| {name} | {' | '.join(ratios(each, w, best) for best in (False, True) for w in SIZES.values())} |")
