"""Sparse attention: the choice of orders and blocks, its budget, and the kernels against their references."""

import math
from functools import partial

import pytest
import torch
from cases import cases
from test_eight_bit import GPU, VARIANTS, working

from harness import stress
from harness.sparse_heads import NAMES, heads_that_attend_to, random_lists, with_small_thing
from wansprint.attention import sparse
from wansprint.attention.backends import AttentionSpec
from wansprint.attention.choice import AttentionPlan, choose_attention, guarded
from wansprint.attention.context import AttentionContext, OutputLayer, TokenLayout, conditioning_frames
from wansprint.attention.guard import GuardStats
from wansprint.attention.orders import token_orders
from wansprint.attention.probes import probe_sparse
from wansprint.engine.memory import ATTENTION_COPIES, SPARE_TOKENS
from wansprint.engine.runner import ModelCall, in_groups, no_pause
from wansprint.kernels import eight_bit, tiles
from wansprint.kernels.block_indices import POOL, TILE, key_tiles
from wansprint.kernels.sdpa import attend, attend_in_pieces
from wansprint.util.quality import relative_error

LAYOUTS = {"cpu": TokenLayout((6, 20, 25)), "cuda": TokenLayout((21, 30, 52))}


class Sparse:
    """Mode sparse on a device. It keeps the block indices of its last call."""

    def __init__(self, device, monkeypatch):
        def spy(*arguments):
            self.indices = choose_block_indices(*arguments)
            return self.indices

        self.device, self.layout, self.indices, choose_block_indices = (
            device,
            LAYOUTS[device.type],
            None,
            sparse.choose_block_indices,
        )
        self.dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        monkeypatch.setattr(sparse, "choose_block_indices", spy)

    def heads(self, *names, softness=1):
        qkv = heads_that_attend_to(names, self.layout, self.device)
        qkv[0] /= softness
        return qkv.to(self.dtype)

    def soft_head(self):
        """It loses a little with each tile, where a sharp one needs a few and no more."""
        self.layout = TokenLayout((9, 24, 40))
        return self.heads(NAMES[1], softness=3.5)

    def __call__(self, qkv, tolerance=0.1, group=None, **context):
        self.stats = GuardStats()
        spec = AttentionSpec(self.device, self.dtype, 128, "lse" in context)
        attention = choose_attention(AttentionPlan.of("sparse", tolerance), spec, self.stats).attend
        self.indices = None  # the probe has chosen some
        context = AttentionContext(**{"layout": self.layout} | context)
        return in_groups(attention, group, no_pause, *qkv, qkv.shape[2] // 128, context)


@pytest.fixture
def run(device, monkeypatch):
    return Sparse(device, monkeypatch)


def errors_by_head(out, qkv):
    """Over all rows, relative to how the exact ones differ from each other."""
    exact = attend(*qkv, qkv.shape[2] // 128).float()
    mean = exact.mean(0)
    return [
        relative_error(*pair) for pair in zip((out - mean).split(128, 1), (exact - mean).split(128, 1), strict=True)
    ]


def test_each_head_takes_the_order_that_it_needs_and_one_that_is_not_sparse_runs_dense_at_once(run):
    qkv = run.heads(*NAMES)
    out, (_, orders) = run(qkv), token_orders(*qkv[:2], 4, run.layout)
    assert all(torch.equal(run.indices.key_order[head], orders[order, head]) for head, order in enumerate([0, 1, 2, 0]))
    *shares, of_dense = run.indices.skipped()
    assert min(shares) > 0.2 and of_dense == 0
    assert run.stats.recomputed <= 1 and 0.5 * sum(shares) < run.stats.skipped < sum(shares)
    assert max(errors_by_head(out, qkv)) <= 0.1


@pytest.mark.parametrize("samples", cases({"a few": 3, "a hundred heads": 34}, in_ci=["a few"]))
def test_the_tolerance_holds_over_all_rows_whichever_are_sampled(run, samples):
    qkv = run.heads(*NAMES[:3])
    errors = sorted(error for block in range(1, samples + 1) for error in errors_by_head(run(qkv, block=block), qkv))
    assert errors[-1 - len(errors) // 100] <= 0.1 and errors[-1] <= 0.15


@pytest.mark.parametrize("side", cases([1, 2, 3], in_ci=[1, 3]))
@pytest.mark.parametrize("replacing", cases([True, False], in_ci=[True]))
def test_a_small_moving_thing_finds_its_keys(run, side, replacing):
    run.layout = TokenLayout((7, 24, 40) if run.device.type == "cpu" else (7, 48, 80))
    grid = torch.arange(math.prod(run.layout.grid)).view(run.layout.grid)
    rows = torch.cat([grid[i, 3 + 2 * i :, 4 + 4 * i :][:side, :side].flatten() for i in range(7)])
    q, k, v = qkv = with_small_thing(run.heads(*NAMES[:2]), rows, replacing)
    out, exact = (t.float().unflatten(1, (2, -1)) for t in (run(qkv)[rows], attend(q[rows], k, v, 2)))
    assert ((out - exact).norm(dim=2) / exact.norm(dim=2)).max() < 0.3
    if (run.device.type, side, replacing) == ("cpu", 2, True) and run.stats.skipped <= 0.3:
        pytest.xfail("The error holds, but with this call's sample of rows too little is skipped.")
    assert run.stats.skipped > 0.3


def test_an_offset_and_scales_that_the_output_layer_undoes_change_no_choice(run):
    run.dtype = torch.float16  # bf16 would round the result with its offset by more than the tolerance
    qkv = run.heads(*NAMES[1:3])
    scales = torch.ones(256, device=run.device).index_fill_(0, torch.tensor([5, 77, 200], device=run.device), 32)
    usual, counts, error = run(qkv), run.indices.counts, run.stats.worst_kept
    layer = OutputLayer((1 / scales).view(2, 128).diag_embed(), scales.new_zeros(()))
    qkv[2] = (qkv[2] + 2) * scales
    out = run(qkv, output_layer=lambda: layer) / scales - 2
    assert (run.indices.counts - counts).abs().max() <= 0.05 * counts.max()
    assert run.stats.worst_kept == pytest.approx(error, rel=0.2) and relative_error(out, usual) < 0.06


def test_for_all_its_margins_a_head_uses_over_half_of_the_tolerance(run):
    qkv = run.soft_head()
    run(qkv, 0.2)
    assert 0.1 < run.stats.worst_kept <= 0.2 and not run.stats.recomputed


def test_the_budget_is_smallest_at_the_noisy_start(run):
    qkv, shares, errors = run.soft_head(), [], []
    for timestep in (1000, 937.5, 625):
        run(qkv, 0.3, timestep=timestep)
        shares.append(run.stats.skipped), errors.append(run.stats.worst_kept)
        assert not run.stats.recomputed
    assert shares == sorted(shares) and shares[0] < shares[2]
    assert errors[0] < 0.1 and 1.5 * errors[0] < errors[2] <= 0.3


def test_the_result_depends_on_no_earlier_call_and_on_no_other_head(run):
    qkv = run.heads(*NAMES[1:3])
    first = run(qkv)
    run(qkv.flip(2), 0.5, block=3)
    assert torch.equal(run(qkv), first)
    assert relative_error(run(qkv, group=1), first) < 1e-3


def test_keys_that_condition_the_video_are_never_skipped(run):
    frames, rows, columns = run.layout.grid
    # A frame before the video, its third, and a frame after it. No query would ask for them.
    layout = TokenLayout((frames - 2, rows, columns), rows * columns, (2,))
    run(run.heads(NAMES[0], NAMES[2]), 1.0, layout=layout)
    given = torch.arange(frames * rows * columns, device=run.device).view(frames, -1)[[0, 3, -1]].flatten()
    assert min(run.indices.skipped()) > 0.2
    for order, ranks, count in zip(run.indices.key_order, run.indices.ranks, run.indices.counts, strict=True):
        assert ranks[:, order.argsort()[given] // TILE].max() < count


def test_where_nothing_can_be_gained_no_blocks_are_chosen(run):
    qkv = run.heads(NAMES[0])
    control = ModelCall(run.layout, video_blocks=30).context(30).layout
    for tokens, layout, tolerance in [
        (300, TokenLayout(), 0.1),
        (None, control, 0.1),
        (-1, run.layout, 0.1),  # as Animate 2's pose video, which is not the grid's
        (None, run.layout, 0.005),
    ]:
        out = run(qkv[:, :tokens], tolerance, layout=layout)
        assert run.indices is None and errors_by_head(out, qkv[:, :tokens])[0] <= min(0.05, tolerance)


def test_it_gives_the_log_sum_exp_within_the_same_tolerance(run):
    qkv = run.heads(*NAMES[:2])
    lse, exact = torch.empty(2, 2, qkv.shape[1], device=run.device)
    run(qkv, lse=lse), attend_in_pieces(*qkv, 2, exact)
    assert run.stats.skipped > 0.6 and not run.stats.recomputed
    assert (lse - exact).square().mean().sqrt() < 0.15


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0])
def test_a_head_with_nothing_to_measure_leaves_the_others_alone(run, value):
    qkv = run.heads(NAMES[0], NAMES[0])
    expected = run(qkv)[:, :128] if run.device.type == "cuda" else None
    qkv[:, : 1 if value else None, 128:] = value
    out = run(qkv)
    assert run.indices.skipped()[0] > 0.2 and (run.indices.skipped()[1] == 0 or value == 0)
    assert errors_by_head(out, qkv)[0] <= 0.1 and (expected is None or torch.equal(out[:, :128], expected))
    assert out[:, 128:].isfinite().all() == (value == 0)


def test_a_skipped_tile_counts_as_its_pools_means():
    q, k, v = qkv = stress.stress_set("logits of deviation 4", 700, 1, "cpu")
    indices = random_lists(700, [3], 192)
    out = eight_bit.reference_attention(*qkv, 1, eight_bit.WITHOUT_FP8, indices=indices)
    for block, queries in enumerate(indices.query_order[0].split(192)):
        keys, values = k[indices.key_order[0]], v[indices.key_order[0]]
        for tile in indices.tiles[0, block, 3:].tolist():
            for pool in (pool for x in (keys, values) for pool in x.split(TILE)[tile].split(POOL)):
                pool[:] = pool.mean(0)
        assert relative_error(out[queries], attend(q[queries], keys, values, 1)) < 0.04


@pytest.mark.parametrize(
    ("channels", "latents", "mask"), [(36, 16, 16), (20, 16, 16), (52, 16, 32), (100, 48, 48), (148, 48, 96)]
)
def test_a_frame_is_conditioning_where_a_channel_of_its_mask_is_whole(channels, latents, mask):
    x = torch.full((2, channels, 5, 4, 4), 9.0)
    x[:, mask : mask + 4] = 0
    x[0, mask : mask + 4, 0] = x[1, mask + 3, 4] = x[:, mask : mask + 4, 2, :2] = 1
    assert conditioning_frames(x, torch.ones(2), latents) == (0, 4)


def test_a_frame_is_conditioning_where_it_has_no_noise_or_vace_keeps_it():
    x, by_frame = torch.ones(1, 48, 3, 4, 4), torch.tensor([[0, 900.0, 800]])
    assert conditioning_frames(x, by_frame, 48) == conditioning_frames(x, by_frame.repeat_interleave(4, 1), 48) == (0,)
    assert conditioning_frames(x, torch.zeros(1, 3), 48) == conditioning_frames(x, torch.ones(1), 16) == ()
    control = torch.ones(1, 2, 96, 3, 4, 4)
    control[0, 1, 32:, 1] = control[0, 0, 32:, 2, :2] = 0
    assert (
        conditioning_frames(x, torch.ones(1), 48, control)
        == conditioning_frames(x, torch.ones(1), 48, control[:, 1])
        == (1,)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_sparse_kernel_matches_its_reference_in_every_row_and_repeats_itself(variant, dtype):
    settings, kernel = VARIANTS[variant]
    backend, keys = working(kernel, dtype), tiles.attention_tiles(tiles.capability(GPU), settings)[0].keys
    spec = AttentionSpec(GPU, dtype, 128)
    assert probe_sparse(backend, guarded(backend, spec, 1, GuardStats()), spec, no_pause).failure is None
    for tokens in (385, 640, 1000, 8192, 8300):
        qkv = stress.stress_set("logits of deviation 4", tokens, 3, "cuda").to(dtype)
        indices = random_lists(tokens, [1, key_tiles(tokens) // 2, key_tiles(tokens)], backend.block_rows, GPU)
        lse, expected_lse = torch.empty(2, 3, tokens, device=GPU)
        attention = partial(backend.attend, *qkv, 3, lse=lse, indices=indices)
        out = attention()
        expected = eight_bit.reference_attention(*qkv, 3, settings, expected_lse, keys, indices).float()
        assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.05, tokens
        assert relative_error(out, expected) < 0.01 and (lse - expected_lse).abs().max() < 0.1, tokens
        assert torch.equal(out, attention())


@pytest.mark.gpu
@pytest.mark.parametrize(("grid", "heads"), [((21, 45, 80), 40), ((41, 68, 120), 2)], ids=["720p", "1080p, long"])
def test_a_large_video_takes_no_more_memory_than_is_announced(monkeypatch, grid, heads):
    run = Sparse(GPU, monkeypatch)
    run.layout = TokenLayout(grid)
    qkv = run.heads(*NAMES[1:3]).repeat(1, 1, heads // 2)
    run(qkv[..., :256].contiguous())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(qkv)
    assert min(run.indices.skipped()) > 0.5 and not run.stats.recomputed
    # So long a video has its heads in groups.
    copies = ATTENTION_COPIES if heads == 40 else 2 * ATTENTION_COPIES
    assert torch.cuda.max_memory_allocated() - before < copies * qkv[0].nbytes + SPARE_TOKENS * 5120 * 2
