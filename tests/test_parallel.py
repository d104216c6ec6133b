"""Ulysses on real processes against one process, and ComfyUI's own nodes for several GPUs."""

import multiprocessing
import os
import signal
import socket
import time
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from pipelines import EXACT, bare, call, sample
from studio import compile_, patch, quantize, stock

from harness.client import PromptError
from harness.environment import ROOT
from harness.random_wan import Size
from harness.tiny_pipelines import pipeline, transformer
from wansprint import WanSprintError, optimize
from wansprint.attention import choice
from wansprint.attention.backends import SDPA
from wansprint.engine.ulysses import Ranks
from wansprint.forecast import track
from wansprint.quant import choice as matmul_choice
from wansprint.quant.table import format_for
from wansprint.util.quality import relative_error

FORTY_HEADS = Size(640, 128, 2)
ON_CPU = {"quantize": None, "compile": None, "attention": "exact", "device": "cpu"}


def as_rank(job, rank, size, port, results):
    """Runs the job as one rank, with the variables that torchrun sets."""
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.set_num_threads(1)
    try:
        result = job(rank)
    except WanSprintError as error:
        result = str(error)
    torch.save(result, results / f"{rank}.pt")


@pytest.fixture
def on_ranks(tmp_path, monkeypatch):
    """Gives each rank's result or error, or None. No launcher ends a rank, so one that hangs fails the test."""
    paths = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))

    def run(job, size, method="forkserver"):
        context = multiprocessing.get_context(method)
        context.set_forkserver_preload([__name__, "torchao.quantization"])
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        processes = [context.Process(target=as_rank, args=(job, rank, size, port, tmp_path)) for rank in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 400
        try:
            for process in processes:
                process.join(deadline - time.monotonic())
            assert not any(process.is_alive() for process in processes)
        finally:
            for process in processes:
                process.kill()
        files = [tmp_path / f"{rank}.pt" for rank in range(size)]
        return [torch.load(file) if file.exists() else None for file in files]

    return run


def forty_heads(**settings):
    """45 tokens, which divide by none of 2, 4 and 8, with one timestep and with one for each token."""
    model = transformer(FORTY_HEADS, 1, image_layers=True, heads=40)
    if settings:
        optimize(model, **settings)
    image = {"encoder_hidden_states_image": torch.randn(2, 9, 1280, generator=torch.Generator().manual_seed(0))}
    scattered = torch.arange(90).view(2, 45) % 7 * 150
    return torch.stack([call(model, timestep, 2, 512, **image) for timestep in (None, scattered)])


def in_groups_of_each_size(rank):
    Ranks.join(torch.device("cpu"))
    groups = {size: dist.new_group(range(8 - size, 8)) for size in (2, 3, 4, 8)}
    return {size: forty_heads(**ON_CPU, parallel=group) for size, group in groups.items() if rank >= 8 - size}


@pytest.mark.core
def test_forty_heads_and_uneven_tokens_on_2_3_4_and_8_ranks(on_ranks):
    reference, results = forty_heads(), on_ranks(in_groups_of_each_size, 8)
    assert sorted(size for result in results for size in result) == [2] * 2 + [3] * 3 + [4] * 4 + [8] * 8
    for result in results:
        for size, video in result.items():
            assert relative_error(video, reference) < EXACT
            assert torch.equal(video, results[-1][size])


def forecast_with_other_sums_on_rank_1(rank):
    """Another card may round a sum differently. This one is off by so much that it would decide otherwise alone."""
    pipe, dot = pipeline("t2v"), track._dot
    report = optimize(pipe, **ON_CPU, parallel=True, forecast=1.0)
    with mock.patch.object(track, "_dot", lambda first, second: dot(first, second) + 1e5 * rank):
        return sample(pipe, (32, 32, 5), num_inference_steps=20, guidance_scale=2.0), report.forecast.computed


def test_all_ranks_forecast_the_same_steps(on_ranks):
    (first, computed), (second, also_computed) = on_ranks(forecast_with_other_sums_on_rank_1, 2)
    assert torch.equal(first, second)
    assert computed == also_computed < 40


def eight_bit(parallel):
    """Five heads, so that the ranks' shares differ."""
    model = bare(width=640, blocks=1)
    report = optimize(model, **ON_CPU | {"quantize": "fp8", "attention": "8bit", "tolerance": 1.0}, parallel=parallel)
    return call(model), report.guard.heads


def heads_told(_):
    told = []

    def attend(_, q, k, v, heads, context):
        told.append((context.first_head, heads, len(q), context.layout.grid))
        return SDPA.attend(q, k, v, heads)

    with mock.patch.object(choice, "BACKENDS", [SDPA]), mock.patch.object(type(SDPA), "__call__", attend):
        optimize(model := bare(width=640, blocks=1), **ON_CPU, parallel=True)
        call(model)
    return told[-1]


def test_each_ranks_attention_is_told_its_first_head(on_ranks):
    assert list(on_ranks(heads_told, 2)) == [(0, 3, 45, (3, 5, 3)), (3, 2, 45, (3, 5, 3))]


def in_eight_bits(_):
    return eight_bit(parallel=True)


def test_three_ranks_in_fp8_with_8_bit_attention_under_the_guard(on_ranks):
    alone, _ = eight_bit(parallel=False)
    loss = relative_error(alone, call(bare(width=640, blocks=1)))
    videos, guarded = zip(*on_ranks(in_eight_bits, 3), strict=True)
    assert guarded == (2, 2, 1)
    assert all(relative_error(video, alone) < loss / 4 for video in videos)


def sparsely(parallel):
    """Three heads, on enough tokens to skip some, with a clean first frame."""
    model, generator = bare(width=384, blocks=1), torch.Generator().manual_seed(0)
    report = optimize(model, **ON_CPU | {"attention": "sparse", "tolerance": 0.5}, parallel=parallel)
    video, context = (torch.randn(shape, generator=generator) for shape in ((1, 36, 5, 26, 30), (1, 20, 4096)))
    with torch.no_grad():
        return model(video, torch.tensor([[0] * 195 + [700] * 780]), context).sample, report.guard.skipped


def sparsely_on_a_rank(_):
    return sparsely(parallel=True)


def test_two_ranks_skip_what_one_does_and_give_its_result(on_ranks):
    alone, skipped = sparsely(parallel=False)
    videos, shares = zip(*on_ranks(sparsely_on_a_rank, 2), strict=True)
    assert min(shares) > 0 and sum(shares) == pytest.approx(skipped)
    assert all(relative_error(video, alone) < 1e-3 for video in videos)


def with_int8_fastest_on_rank_1(rank):
    def seconds(kernels, *_):
        fastest = "int8" if rank == 1 else "fp8"
        return {kernel.name: 1.0 if format_for(kernel).name == fastest else 99.0 for kernel in kernels}

    with mock.patch.object(matmul_choice, "matmul_seconds", seconds):
        settings = ON_CPU | {"quantize": "auto"}
        return [optimize(bare(blocks=1), **settings, parallel=parallel).quantize for parallel in (False, True)]


def test_ranks_whose_timings_differ_take_one_format(on_ranks):
    assert list(on_ranks(with_int8_fastest_on_rank_1, 2)) == [["fp8", "int8"], ["int8", "int8"]]


def compiled_pipeline(_):
    pipe = pipeline("i2v")
    report = optimize(pipe, quantize=None, device="cpu")
    for model in (pipe.transformer, pipe.transformer_2):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
    return (
        sample(pipe, (48, 48, 9), guidance_scale=2.0),
        str(report),
        pipe.transformer.blocks[0].state.own_tokens.start,
    )


def test_a_pipeline_on_two_ranks_through_diffusers_own_call_uses_the_packages_of_one(on_ranks):
    optimize(bare(), quantize=None, device="cpu")
    reference = sample(pipeline("i2v"), (48, 48, 9), guidance_scale=2.0)
    for (video, report, start), expected in zip(on_ranks(compiled_pipeline, 2), (0, 14), strict=True):
        assert relative_error(video, reference) < EXACT
        assert "loaded from the cache" in report and start == expected


def misuses(rank):
    model, errors = bare(), []
    optimize(model, **ON_CPU, parallel=True)
    video, context, timestep = torch.ones(1, 36, 1, 4, 4), torch.ones(1, 4, 4096), torch.tensor([5])

    def with_cache():
        model.enable_cache(diffusers.FirstBlockCacheConfig())
        call(model)

    for attempt in (
        lambda: model(torch.randn(video.shape, generator=torch.Generator().manual_seed(rank)), timestep, context),
        lambda: model(video[..., : 2 + 2 * rank], timestep, context),
        lambda: model(video, timestep, context * rank),
        lambda: model(video[..., :2, :2], timestep, context),
        lambda: optimize(transformer(replace(FORTY_HEADS, width=128), 1), **ON_CPU, parallel=True),
        lambda: model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=4)),
        with_cache,
    ):
        with pytest.raises(WanSprintError) as caught:
            attempt()
        errors.append(str(caught.value))
    return errors


def test_what_would_give_a_wrong_video_or_a_hang_fails_on_every_rank(on_ranks):
    causes = ["other latents", "other latents", "other prompt", "share 1 tokens", "share 1 heads", "2 ranks", "cache"]
    for errors in on_ranks(misuses, 2):
        assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors


def one_dies(rank):
    model = transformer(FORTY_HEADS, 1, heads=40)
    optimize(model, **ON_CPU, parallel=True)
    if rank == 1:
        model.blocks[1].register_forward_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    return call(model)


def one_stalls(rank):
    Ranks.join(torch.device("cpu"))
    group = dist.new_group(timeout=timedelta(seconds=2))
    optimize(model := bare(), **ON_CPU, parallel=group)
    try:
        return None if rank == 1 else call(model)
    finally:
        dist.barrier()


def test_a_rank_that_dies_or_stalls_is_an_error_on_the_others(on_ranks):
    first, dead, last = on_ranks(one_dies, 3)
    assert dead is None and "Another rank has ended" in first and "Another rank has ended" in last
    assert "Timed out" in on_ranks(one_stalls, 2)[0]


def on_the_card(parallel):
    """Long enough for 8-bit attention, and 5 heads and 4185 tokens do not divide by 2."""
    model = transformer(Size(640, 512, 2), 1).bfloat16()
    report = optimize(model, compile=None, device="cuda", parallel=parallel)
    generator = torch.Generator().manual_seed(0)
    video, context = (
        torch.randn(shape, generator=generator).cuda().bfloat16() for shape in ((1, 36, 5, 54, 62), (1, 20, 4096))
    )
    with torch.no_grad():
        result = model(video, torch.tensor([700], device="cuda"), context).sample.cpu()
    return result, report.guard.heads, dist.get_backend() if parallel else None


def on_nccl(_):
    return on_the_card(parallel=True)


def on_gloo(_):
    dist.init_process_group("gloo")
    return on_the_card(parallel=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("job", "heads"), [(on_nccl, [10]), (on_gloo, [6, 4])])
def test_on_one_card(on_ranks, job, heads):
    """NCCL takes one rank a card, so two share it through gloo."""
    alone, *_ = on_the_card(parallel=False)
    for (video, guarded, backend), expected in zip(on_ranks(job, len(heads), "spawn"), heads, strict=True):
        assert (guarded, f"on_{backend}") == (expected, job.__name__)
        assert relative_error(video, alone) < (0.03 if job is on_gloo else 1e-9)


def test_comfyuis_nodes_for_several_gpus_pass_our_model_on_with_one_device(studio):
    ours = [quantize(), compile_()]
    theirs = [stock("SelectModelDevice", device="default"), stock("MultiGPU_WorkUnits", max_gpus=2)]
    if torch.cuda.device_count() > 1:
        theirs.pop()
    for chain in ([*theirs, *ours], [*ours, *theirs]):
        assert studio.sample(chain).distance(studio.sample(ours)) == 0


@pytest.mark.parametrize(
    ("chain", "cause"),
    [
        ([quantize(), patch("copy to another device")], "cannot be copied to another card. Put Select Model Device"),
        ([patch("copy to another device"), quantize()], "node quantize: MultiGPU CFG Split cannot"),
    ],
)
def test_a_copy_for_a_second_device_fails_with_the_reason(cpu, chain, cause):
    with pytest.raises(PromptError, match=cause):
        cpu.sample(chain)


@pytest.mark.gpu
def test_select_model_device_works_before_our_nodes_and_fails_with_the_reason_after(gpu):
    on_cpu = stock("SelectModelDevice", device="cpu")
    video = gpu.sample([on_cpu, quantize()])
    assert "onto cpu" in video.text("quantize") and video.distance(gpu.sample([])) < 0.1
    with pytest.raises(PromptError, match=r"quantized for another device than cpu\. Put Select Model Device"):
        gpu.sample([quantize(), on_cpu])
