"""The Forecast node on a real server: with each kind of sampler, condition and other node, and on the trained Wan."""

import re
from dataclasses import replace

import pytest
from cases import cases
from studio import forecast, mentions, optimize, stock
from test_stock_nodes import STOCK_NODES
from test_weight_patches import hooked

from harness.client import PromptError
from harness.graph import Graph
from harness.small_wan.scenes import Clip, Scene
from harness.small_wan.yardstick import REFERENCE, SCHEDULES, measure

STEPS = 12
JOB = {"steps": STEPS, "cfg": 2.0, "size": (32, 32, 5), "prompt_tokens": 16}
COUNT = stock("HarnessCountCalls")
SHIFT = stock("ModelSamplingSD3", shift=5.0)
# Random weights take a rough path, on which the default tolerance forecasts little.
LOOSE = forecast(tolerance=0.3)


def sample(studio, chain, change=lambda graph, sampler: None, **settings):
    """Returns the video, and the side and sigma of each call that reached the blocks."""
    graph = studio.prompt([*chain, COUNT], **JOB | settings)
    change(graph, graph["sampler"]["inputs"])
    logged = len(studio.log)
    video = studio.video(studio.run(graph))
    return video, re.findall(r"computed side (\d) at sigma (\S+)", studio.log[logged:])


def with_sampler(name):
    return lambda _, sampler: sampler.update(sampler_name=name)


def test_it_says_how_many_calls_it_computed_and_the_same_seed_gives_the_same_video(studio):
    reference, every = sample(studio, [])
    video, calls = sample(studio, [LOOSE])
    assert len(calls) < len(every) == 2 * STEPS
    assert {*every[:4], *every[-2:]} <= set(calls)
    assert mentions(video.text("forecast"), f"{len(calls)} of {len(every)} calls computed", "% off")
    [facts] = video.report("forecast")["forecasts"]
    assert (facts["computed"], facts["calls"], facts["left_alone"]) == (len(calls), len(every), None)
    assert 0 < video.distance(reference) < 0.15
    [timed] = video.report("forecast")["samplers"]
    assert timed["step_s"] * STEPS == pytest.approx(sum(timed["steps_s"][1:]) + min(timed["steps_s"][:2]))
    sample(studio, [LOOSE], size=(48, 32, 5), cfg=5.0)
    assert sample(studio, [LOOSE])[0].distance(video) == 0


def test_a_job_of_8_steps_is_left_alone_bit_for_bit(studio):
    video, calls = sample(studio, [LOOSE], steps=8)
    assert len(calls) == 16
    assert video.distance(sample(studio, [forecast(tolerance=1e-9)], steps=8)[0]) == 0
    assert video.distance(sample(studio, [], steps=8)[0]) < studio.rounding
    assert mentions(video.text("forecast"), "No step is forecast", 8)


def test_fastest_has_it_and_the_node_overrides_that_before_and_after(cpu):
    def computed(*chain):
        return len(sample(cpu, chain, steps=40, cfg=1.0)[1])

    strict = forecast(tolerance=1e-9)
    assert computed(optimize("fastest")) < 40 == computed(optimize("balanced"))
    assert computed(strict, optimize("fastest")) == computed(optimize("fastest"), strict) == 40
    with pytest.raises(PromptError, match=r"passed WanSprint Forecast .node forecast. with other settings"):
        computed(strict, forecast("second"))


def test_one_node_sums_up_both_experts_whose_first_calls_are_computed(cpu):
    graph = Graph()
    model = COUNT(graph, LOOSE(graph, SHIFT(graph, graph.load("fp16.safetensors"))))
    logged = len(cpu.log)
    text = cpu.run(cpu.in_stages(graph, [model, model], ends=(10, 20))).text("forecast")
    sigmas = re.findall(r"computed side 0 at sigma (\S+)", cpu.log[logged:])
    assert text.count("calls computed") == 1 and mentions(text, f"{len(sigmas)} of 20 calls")
    assert len(sigmas) < 20 and {"1.0000", "0.9896", "0.8333", "0.8036"} <= set(sigmas)


@pytest.mark.parametrize(
    "name", cases(["uni_pc", "dpmpp_2m", "res_multistep", "deis", "euler_cfg_pp", "sa_solver"], ["uni_pc"])
)
def test_a_multistep_sampler_gains(cpu, name):
    (reference, every), (video, calls) = (sample(cpu, chain, with_sampler(name)) for chain in ([], [LOOSE]))
    assert len(calls) < len(every)
    assert video.distance(reference) < 0.25


SAMPLERS = {"heun": "once a step", "dpm_2": "once a step", "euler_ancestral": "noise", "lcm": "noise"}
SAMPLERS |= {"dpmpp_2m_sde": "noise", "er_sde": "noise", "dpmpp_sde": "", "dpm_fast": ""}


@pytest.mark.parametrize("name", cases(list(SAMPLERS), ["heun", "dpm_2", "euler_ancestral"]))
def test_a_sampler_that_calls_twice_or_adds_noise_gets_every_call(cpu, name):
    (reference, every), (video, calls) = (sample(cpu, chain, with_sampler(name)) for chain in ([], [LOOSE]))
    assert calls == every
    assert video.distance(reference) < 4 * cpu.rounding
    assert mentions(video.text("forecast"), "No step is forecast", SAMPLERS[name])


@pytest.mark.parametrize(
    "name", cases(["EasyCache", "LazyCache", "Skip Layer Guidance"], ["EasyCache", "Skip Layer Guidance"])
)
def test_another_cache_or_further_calls_run_in_its_place(cpu, name):
    other = STOCK_NODES[name]
    reference, every = sample(cpu, [other])
    for chain in ([other, LOOSE], [LOOSE, other]):
        video, calls = sample(cpu, chain)
        assert calls == every
        assert video.distance(reference) < 4 * cpu.rounding
        assert mentions(video.text("forecast"), "No step is forecast", "cache" if "Cache" in name else name)


def test_a_hook_lora_is_forecast_unless_it_has_keyframes(cpu):
    for scheduled in (False, True):
        reference, video = (hooked(cpu, [SHIFT, *chain], scheduled=scheduled, **JOB) for chain in ([], [LOOSE]))
        assert ("keyframes" in video.text("forecast")) == scheduled
        assert (video.distance(reference) < 4 * cpu.rounding) == scheduled
        assert video.distance(reference) < 0.15


def test_a_change_of_prompt_starts_a_new_history(cpu):
    def change(graph, sampler):
        early = graph.add("ConditioningSetTimestepRange", conditioning=sampler["positive"], start=0.0, end=0.4)
        late = graph.add("ConditioningSetTimestepRange", conditioning=sampler["negative"], start=0.4, end=1.0)
        sampler["positive"] = graph.add("ConditioningCombine", conditioning_1=early, conditioning_2=late)

    (reference, every), (video, calls) = (sample(cpu, chain, change) for chain in ([], [LOOSE]))
    assert len(calls) < len(every)
    assert set(every[10:14]) <= set(calls)  # These are the new prompt's first two steps.
    assert video.distance(reference) < 0.15


def with_an_area(graph, sampler):
    box = {"width": 0.5, "height": 1.0, "temporal": 1.0, "x": 0.0, "y": 0.0, "z": 0.0, "strength": 1.0}
    area = graph.add("ConditioningSetAreaPercentageVideo", conditioning=sampler["negative"], **box)
    sampler["positive"] = graph.add("ConditioningCombine", conditioning_1=sampler["positive"], conditioning_2=area)


def with_a_given_frame(graph, sampler):
    """The 5B model's first frame is masked so, and has a timestep of its own."""
    image = graph.add("EmptyImage", width=64, height=64, batch_size=1, color=0x3366CC)
    vae = graph.add("HarnessTinyVae", vae_name="tiny_vae_22.safetensors")
    size = {"width": 64, "height": 64, "length": 9, "batch_size": 1}
    sampler["latent_image"] = graph.add("Wan22ImageToVideoLatent", vae=vae, start_image=image, **size)


PARTS = {
    "context windows": ([STOCK_NODES["context windows"]], {"size": (32, 32, 13)}),
    "an area": ([], {"change": with_an_area, "model": "t2v"}),
    "a batch": ([], {"batch": 2}),
    "per-frame timesteps": ([], {"change": with_a_given_frame, "model": "ti2v_5b"}),
    "CFGZeroStar": ([STOCK_NODES["CFGZeroStar"]], {}),
}


@pytest.mark.parametrize("part", cases(PARTS, in_ci=["context windows", "an area", "per-frame timesteps"]))
def test_the_parts_of_a_video_are_kept_apart(cpu, variants, part):
    others, settings = part
    (reference, every), (video, calls) = (sample(cpu, [*others, *ours], **settings) for ours in ([], [LOOSE]))
    assert len(calls) < len(every)
    assert video.distance(reference) < 0.15


@pytest.mark.core
def test_on_the_trained_wan_it_saves_45_percent_and_beats_fewer_steps_and_easycache(cpu):
    whole = replace(REFERENCE, **SCHEDULES["20 steps"])
    changes = {"forecast": 0.0}, {"steps": 12, "sampler": "dpmpp_2m"}, {"easycache": 0.2}
    case = [("plain", Scene(0, Clip(128, 128, 9)))]
    ours, fewer, cached = (measure(cpu, replace(whole, counts_calls=True, **each), case, whole) for each in changes)
    print(ours.calls, ours.psnr, fewer.calls, fewer.psnr, cached.calls, cached.psnr)
    assert ours.calls <= min(22, fewer.calls, cached.calls)
    assert ours.psnr > max(fewer.psnr + 2, cached.psnr + 4)
