"""The forecast in diffusers' pipelines, and the one call of an expert at cfg 1."""

import gc
import weakref

import diffusers
import pytest
import torch
from pipelines import EXACT, IMAGE, sample

from harness.tiny_pipelines import parts, pipeline
from wansprint import optimize
from wansprint.util.quality import relative_error

STEPS = 16
JOB = {"size": (32, 32, 5), "num_inference_steps": STEPS, "guidance_scale": 2.0}
ONLY_THE_FORECAST = {"quantize": None, "compile": None, "attention": None, "vae": False, "forecast": 0.4}


def counted(pipe, **changes):
    """Returns the latents, and the number of calls that each expert computed."""
    models = [model for model in (pipe.transformer, pipe.transformer_2) if model]
    seen = []
    handles = [model.proj_out.register_forward_hook(lambda *_, model=model: seen.append(model)) for model in models]
    latents = sample(pipe, **JOB | changes)
    for handle in handles:
        handle.remove()
    return latents, [seen.count(model) for model in models]


@pytest.fixture
def pipe(device):
    return pipeline("t2v").to(device)


@pytest.mark.parametrize(("kind", "with_image"), [("i2v", True), ("5b", True)])
def test_it_saves_calls_says_so_and_repeats_itself(device, kind, with_image):
    pipe = pipeline(kind, with_image).to(device)
    size = {"size": (64, 64, 5)}
    reference, _ = counted(pipe, **size)
    report = optimize(pipe, quantize=None, compile=None, attention="exact", forecast=0.4)
    video, calls = counted(pipe, **size)
    assert sum(calls) == report.forecast.computed < report.forecast.calls == 2 * STEPS
    assert f"{sum(calls)} of {2 * STEPS} calls computed" in str(report)
    assert report.as_dict()["forecast"]["worst_error"] > 0
    assert relative_error(video, reference) < 0.2
    counted(pipe, **size, prompt="a blue boat", num_inference_steps=10)
    assert torch.equal(counted(pipe, **size)[0], video)


def video_to_video():
    pipe = diffusers.WanVideoToVideoPipeline(**parts("t2v"), transformer=pipeline("t2v").transformer)
    return pipe, {"video": [IMAGE] * 5, "strength": 0.8}


def vace():
    model = diffusers.WanVACETransformer3DModel(num_attention_heads=2, ffn_dim=64, num_layers=1, vace_layers=[0])
    return diffusers.WanVACEPipeline(**parts("t2v"), transformer=model), {"num_frames": 5}


@pytest.mark.parametrize("make", [video_to_video, vace])
def test_it_follows_the_loops_of_the_other_pipelines(make):
    def run():
        job = {"width": 32, "height": 32, "num_inference_steps": 20, "guidance_scale": 2.0, "max_sequence_length": 16}
        generator = torch.Generator().manual_seed(0)
        return pipe(prompt="a kite", generator=generator, output_type="latent", **job, **inputs)[0]

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        pipe, inputs = make()
    pipe.set_progress_bar_config(disable=True)
    reference = run()
    report = optimize(pipe, **ONLY_THE_FORECAST)
    assert relative_error(run(), reference) < 0.2
    assert report.forecast.computed < report.forecast.calls == 2 * pipe.num_timesteps


def test_only_fastest_has_it_unless_it_is_given():
    def has_it(**settings):
        return optimize(pipeline("5b").transformer, quantize=None, compile=None, attention=None, **settings).forecast

    assert has_it(quality="fastest") and has_it(forecast=True)
    assert not has_it() and not has_it(quality="fastest", forecast=None)


def test_a_job_of_8_steps_and_a_scheduler_that_adds_noise_are_left_alone_bit_for_bit(pipe):
    def videos():
        pipe.scheduler = usual
        short = counted(pipe, num_inference_steps=8)[0]
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, stochastic_sampling=True)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return torch.stack([short, counted(pipe)[0]])

    usual = pipe.scheduler
    reference = videos()
    report = optimize(pipe, **ONLY_THE_FORECAST)
    assert torch.equal(videos(), reference)
    assert "No step is forecast: this sampler adds noise" in str(report)


def test_an_expert_at_cfg_1_is_called_once_a_step_without_a_forecast_too(pipe):
    job = {"num_inference_steps": 4, "guidance_scale_2": 1.0}
    reference, (high, low) = counted(pipe, **job)
    optimize(pipe, quantize=None, compile=None, attention="exact")
    video, calls = counted(pipe, **job)
    assert calls == [high, low // 2] and high and low
    assert relative_error(video, reference) < (EXACT if pipe.device.type == "cpu" else 2e-3)


def test_a_callback_may_change_the_prompt_and_call_the_model_itself(pipe):
    def on_step(pipe, step, timestep, tensors):
        if step == 9:
            own.append(pipe.transformer_2(tensors["latents"] * 0, timestep[None], tensors["prompt_embeds"]).sample)
            tensors["prompt_embeds"] = -tensors["prompt_embeds"]
        steps.append(len(computed))
        return tensors

    own, steps, computed = [], [], []
    job = {"callback_on_step_end": on_step, "callback_on_step_end_tensor_inputs": ["latents", "prompt_embeds"]}
    reference, _ = counted(pipe, **job)
    optimize(pipe, **ONLY_THE_FORECAST)
    pipe.transformer_2.proj_out.register_forward_hook(lambda *_: computed.append(None))
    video, calls = counted(pipe, **job)
    assert torch.equal(*own)
    assert steps[STEPS + 11] - steps[STEPS + 9] == 4 and sum(calls) < 2 * STEPS
    assert relative_error(video, reference) < 0.2


def test_a_cache_of_diffusers_runs_in_its_place(pipe):
    report = optimize(pipe, **ONLY_THE_FORECAST)
    for model in (pipe.transformer, pipe.transformer_2):
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
    assert sum(counted(pipe)[1]) == 2 * STEPS
    assert "No step is forecast: another cache" in str(report)


def test_it_follows_a_bare_transformer_into_another_pipeline():
    pipe = pipeline("5b")
    report = optimize(pipe.transformer, **ONLY_THE_FORECAST)
    other = diffusers.WanPipeline(
        **pipe.components | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)}
    )
    other.set_progress_bar_config(disable=True)
    assert sum(counted(other, size=(64, 64, 5))[1]) == report.forecast.computed < 2 * STEPS


def test_torch_compile_after_it_changes_nothing():
    pipe = pipeline("t2v")
    optimize(pipe, **ONLY_THE_FORECAST)
    video = sample(pipe, **JOB)
    pipe.transformer.compile(backend="eager")
    pipe.transformer_2 = torch.compile(pipe.transformer_2, backend="eager")
    assert torch.equal(sample(pipe, **JOB), video)


def test_it_keeps_no_model_alive():
    model = pipeline("5b").transformer
    optimize(model, **ONLY_THE_FORECAST)
    held = weakref.ref(model)
    gc.collect()
    gc.disable()
    try:
        del model
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("is_first", [True, False], ids=["offload first", "optimize first"])
def test_it_outlives_the_offloads_hooks(is_first):
    pipe = pipeline("t2v")
    if is_first:
        pipe.enable_model_cpu_offload()
    optimize(pipe, **ONLY_THE_FORECAST)
    pipe.enable_model_cpu_offload()
    assert sum(counted(pipe)[1]) == sum(counted(pipe)[1]) < 2 * STEPS
