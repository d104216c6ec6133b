"""8-bit attention: the twin against exact attention, the kernels against the twin, and the guard over both."""

import pytest
import torch

from harness import stress
from wansprint.attention import backends
from wansprint.attention.backends import AttentionSpec
from wansprint.attention.choice import DENSE_TOLERANCE, guarded, probe
from wansprint.attention.guard import LAST_ROWS, SAMPLE_ROWS, Guard, GuardStats, sample_rows
from wansprint.kernels import eight_bit
from wansprint.kernels.sdpa import attend
from wansprint.util.quality import relative_error

VARIANTS = {
    "without FP8": (eight_bit.WITHOUT_FP8, backends.WITHOUT_FP8),
    "with FP8": (eight_bit.WITH_FP8, backends.WITH_FP8),
    "Hopper": (eight_bit.HOPPER, backends.HOPPER),
}
# Where logits are large, INT8 cannot tell which of two nearly tied keys wins.
TOO_SHARP = ("logits of deviation 16", "five tokens 30 times the rest", "Q, K and V times 2e3")
GPU = torch.device("cuda", 0)


def working(backend, dtype=torch.bfloat16):
    if backend is backends.HOPPER and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    assert probe(backend, AttentionSpec(GPU, dtype, 128)).failure is None
    return backend


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", stress.NAMES)
def test_the_error_stays_under_the_limit_and_the_guard_steps_in_only_where_it_must(device, name, variant):
    try:
        qkv = stress.stress_set(name, 1501 if device.type == "cpu" else 32_760, 4, str(device))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    (twin, kernel), tally, heads = VARIANTS[variant], GuardStats(), qkv.shape[2] // 128
    if device.type == "cpu":
        guard = Guard(lambda *inputs: eight_bit.attend(*inputs, twin), attend, attend, DENSE_TOLERANCE, tally)
    else:
        qkv, guard = (
            qkv.bfloat16(),
            guarded(working(kernel), AttentionSpec(GPU, torch.bfloat16, 128), DENSE_TOLERANCE, tally),
        )
    assert relative_error(guard(*qkv, heads), attend(*qkv.float(), heads)) < 0.05
    assert tally.recomputed == 0 or name in TOO_SHARP


@pytest.mark.parametrize("tokens", [1, 127, 128, 129])
def test_the_twin_takes_any_length_and_zeros(tokens):
    qkv = stress.stress_set(stress.NAMES[0], tokens, 2, "cpu")
    assert relative_error(eight_bit.attend(*qkv, 2), attend(*qkv, 2)) < 0.05
    assert torch.equal(eight_bit.attend(*torch.zeros_like(qkv), 2), torch.zeros(tokens, 256))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_kernel_matches_its_twin_in_every_row_and_repeats_itself(variant, dtype):
    twin, kernel = VARIANTS[variant]
    run = working(kernel, dtype).attend
    for tokens in (1, 63, 128, 129, 192, 193, 640, 4099):
        qkv = stress.stress_set("logits of deviation 4", tokens, 3, "cuda").to(dtype)
        out, expected = run(*qkv, 3), eight_bit.attend(*qkv, 3, twin).float()
        assert relative_error(out, expected) < 0.01, tokens
        assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.05, tokens
        assert torch.equal(out, run(*qkv, 3))
    zeros = torch.zeros(3, 200, 384, device=GPU, dtype=dtype)
    assert torch.equal(run(*zeros, 3), zeros[0])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_kernel_reaches_past_32_bit_offsets(variant):
    tokens, heads = 8200, 2100
    if torch.cuda.get_device_properties(0).total_memory < 70 << 30:
        pytest.skip("needs an 80 GB card")
    x = torch.randn(tokens, heads * 128, device=GPU, dtype=torch.bfloat16).mul_(0.5)
    last_head = x[:, -128:]
    out = working(VARIANTS[variant][1]).attend(x, x, x, heads)[-100:, -128:].clone()
    expected = attend(last_head[-100:], last_head, last_head, 1)
    del x, last_head
    torch.cuda.empty_cache()
    assert relative_error(out, expected) < 0.05


@pytest.mark.parametrize("tokens", [1, SAMPLE_ROWS, SAMPLE_ROWS + 1, 32_760])
def test_the_sample_has_no_row_twice_and_holds_the_first_and_the_last(tokens):
    rows = sample_rows(tokens, torch.device("cpu")).tolist()
    assert len(set(rows)) == min(tokens, SAMPLE_ROWS)
    assert (rows[0], rows[-LAST_ROWS:]) == (0, list(range(tokens))[-LAST_ROWS:])


@pytest.mark.parametrize(("wrong", "recomputed"), [([], []), ([1], [1]), ([0, 3], [0, 3]), ([0, 1, 3], [0, 1, 2, 3])])
def test_the_guard_recomputes_the_wrong_heads_or_all_if_most_are_wrong(wrong, recomputed):
    qkv = torch.randn(3, 500, 4 * 16, generator=torch.Generator().manual_seed(0))
    exact, tally = attend(*qkv, 4), GuardStats()
    factors = torch.tensor([1.2 if head in wrong else 1.01 for head in range(4)]).repeat_interleave(16)
    out = Guard(lambda *_: exact * factors, attend, attend, 0.05, tally)(*qkv, 4)
    errors = [relative_error(*pair) for pair in zip(out.split(16, 1), exact.split(16, 1), strict=True)]
    assert errors == pytest.approx([0 if head in recomputed else 0.01 for head in range(4)], abs=1e-5)
    assert (tally.heads, tally.recomputed, tally.worst) == (
        4,
        len(recomputed),
        pytest.approx(0.2 if wrong else 0.01, 1e-3),
    )
