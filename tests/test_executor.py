"""The Executor node, on a real server."""

import json
import re

import pytest
from studio import attention, compile_, executor, fuse, patch, quantize

from harness.client import PromptError
from harness.environment import ROOT

HELP_PAGE = (ROOT / "web/docs/WanSprintExecutor.md").read_text(encoding="utf-8")
PLAN = re.search(r"```json(.*?)```", HELP_PAGE, re.DOTALL)[1]
"""Users' plans name the same parts, so it must keep working."""
WAYS = {
    "raw": executor("raw"),
    "streams": executor("streams"),
    "one node a stage": executor("staged"),
    "all in one": executor("staged", plan="all_in_one"),
    "the help page's plan": executor("staged", plan_json=PLAN),
}
# Two blocks differ from the third, and cfg makes a batch of 2.
RECIPE, SETTINGS = [fuse("lightx2v"), quantize(keep_blocks="1")], {"cfg": 2.0}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_gives_the_plain_blocks_latents_bit_for_bit(studio, way):
    video = studio.sample([way, *RECIPE], **SETTINGS)
    assert video.distance(studio.sample(RECIPE, **SETTINGS)) == 0
    assert re.search(r"Runs \d{3} graph nodes a block", video.text("executor"))


@pytest.mark.parametrize("settings", [{"size": (16, 16, 1)}, {"size": (17 * 16, 241 * 16, 1), "steps": 1}], ids=str)
def test_a_stock_model_matches_stock_from_one_token_to_several_chunks(studio, settings):
    video = studio.sample([executor("streams")], **settings)
    assert video.distance(studio.sample([], **settings)) < studio.rounding
    assert "on 4 streams" in video.text("executor")
    assert ("the schedule runs in order" in video.text("executor")) == ("--cpu" in studio.flags)


@pytest.mark.parametrize(
    "way",
    [
        *list(WAYS.values())[:3],
        executor("staged", plan_json='["before", {"nodes": "self-attention", "sms": 24}, "after"]'),
    ],
)
def test_with_compile_it_schedules_the_packages_in_either_wiring(studio, way):
    chain = [quantize(), compile_(), attention("8bit")]
    plain = studio.sample(chain)
    for video in (studio.sample([way, *chain]), studio.sample([*chain, way])):
        assert video.distance(plain) == 0
        assert "Runs 3 compiled parts a block" in video.text("executor")


def test_another_nodes_attention_patch_still_applies_and_is_named(studio):
    video = studio.sample([executor("staged"), patch("attn2_patch")])
    assert video.distance(studio.sample([patch("attn2_patch")])) < studio.rounding
    assert "outside the schedule" in video.text("executor")


def test_a_profile_wired_in_gives_a_plan_that_pairs_parts_and_can_be_pasted_back(studio):
    def by_profile(graph, model):
        graph.add(
            "WanSprintProfile", "profile", model=model, token_counts="1024", sm_counts="25%, all", runs=3, warmup=0
        )
        return executor("staged", profile=["profile", 1])(graph, model)

    video, plain = studio.sample([quantize(), by_profile]), studio.sample([quantize()])
    assert video.distance(plain) == 0
    [plan] = video.result.entry["wansprint"]["nodes"]["executor"]["plans"]
    pairs = [[lane["nodes"] for lane in stage] for stage in plan["stages"] if len(stage) > 1]
    assert any(
        "Q norm and RoPE" in light and heavy in (["self-attention K"], ["self-attention V"]) for heavy, light in pairs
    )
    assert ("granted" in video.text("executor")) != ("--cpu" in studio.flags)
    assert studio.sample([quantize(), executor("staged", plan_json=json.dumps(plan))]).distance(plain) == 0


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (
            {"plan_json": PLAN.replace(', "feed-forward down"', "")},
            r"Executor \(node executor\): The plan misses 'feed-forward down'",
        ),
        ({"plan_json": PLAN.replace("GELU", "Gelu")}, "Is it 'feed-forward GELU'"),
        ({"plan_json": PLAN.replace('"sms": 16', '"sms": 5000')}, "node executor: Stage 2 .* asks for 5001 SMs"),
        ({"plan_json": "{"}, "node executor: The plan is neither JSON"),
        ({"plan": "profile"}, "node executor: The profile is not the JSON of WanSprint Profile"),
        ({"profile": '{"format": "wansprint-profile", "version": 1}'}, "holds no measured parts"),
    ],
)
def test_a_bad_plan_is_refused_and_the_next_prompt_works(cpu, inputs, message):
    with pytest.raises(PromptError, match=message):
        cpu.sample([executor("staged", **inputs)])
    assert cpu.sample([executor("raw")]).distance(cpu.sample([])) < cpu.rounding


def test_a_setting_that_would_be_lost_is_named(cpu):
    assert "plan_json is not used" in cpu.sample([executor("raw", plan_json=PLAN)]).text("executor")
    with pytest.raises(PromptError, match="has passed WanSprint Executor"):
        cpu.sample([executor("raw"), executor("streams", "second")])


@pytest.mark.gpu
def test_sampling_again_and_again_on_green_contexts_gives_the_same_latents_even_after_a_cancel(gpu):
    settings, chain = {"size": (832, 480, 21), "steps": 4}, [quantize(), attention("8bit")]
    plain = gpu.sample(chain, **settings)
    for _ in range(10):
        for way in (WAYS["streams"], WAYS["the help page's plan"]):
            assert gpu.sample([*chain, way], **settings).distance(plain) == 0
        assert "execution_interrupted" in gpu.run(gpu.prompt([*chain, way, patch("cancel")])).events
        gpu.request("/free", {"unload_models": True})
