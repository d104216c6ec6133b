"""A job in an artist's words: its sentence, its stages and its advice, on a real server."""

import itertools
import re

import pytest
from official import without_optimize
from studio import mentions

from harness.examples import load_example
from harness.tiny_files import shrink, write_start_image
from wansprint.util.errors import figure

pytestmark = pytest.mark.core

OPTIMIZE = "24"
SEEDS = itertools.count(1000)
SHIFTS = itertools.count(6)


@pytest.fixture
def prompt(cpu):
    """Gives the 4-step example as work that no other test has run."""
    write_start_image(cpu.base / "input")
    prompt = shrink(load_example("wan22_i2v_4step"))
    prompt["14"]["inputs"]["shift"] = next(SHIFTS)
    return prompt


def run(cpu, prompt, quality=None):
    """Runs the prompt with a new seed and a new text, and returns its report."""
    prompt["15"]["inputs"]["noise_seed"] = seed = next(SEEDS)
    prompt["10"]["inputs"]["text"] = f"take {seed}"
    if quality:
        prompt[OPTIMIZE]["inputs"]["quality"] = quality
    return cpu.run(prompt).entry.get("wansprint")


def test_the_sentence_names_the_last_run_of_the_same_work_in_another_setting(cpu, prompt):
    first = run(cpu, prompt, "balanced")
    assert first["summary"].startswith(f"At balanced quality the job took {figure(first['seconds'])} s")
    assert first["summary"].endswith("and the checks on the picture held.")
    assert first["nodes"][OPTIMIZE]["lines"][0]["text"] == first["summary"]

    assert run(cpu, without_optimize(prompt)) is None
    balanced = run(cpu, prompt, "balanced")
    assert "; the last run without Optimize took" in balanced["summary"]
    exact = run(cpu, prompt, "exact")
    assert mentions(exact["summary"], "At exact quality", f"at balanced quality took {figure(balanced['seconds'])} s")
    assert re.match("Try the quality balanced|Run it again", exact["advice"]["text"])

    prompt["13"]["inputs"]["length"] = 5
    assert "last run" not in run(cpu, prompt, "balanced")["summary"]


def test_a_job_from_the_cache_claims_nothing_and_is_not_remembered(cpu, prompt):
    sampled = run(cpu, prompt, "balanced")
    cached = cpu.run(prompt).entry["wansprint"]
    assert (
        cached["summary"] == f"The job took {figure(cached['seconds'])} s, and reused the sampling of an earlier run."
    )
    assert sampled["summary"] not in [line["text"] for line in cached["nodes"][OPTIMIZE]["lines"]]
    assert f"at balanced quality took {figure(sampled['seconds'])} s" in run(cpu, prompt, "exact")["summary"]


def test_the_stages_hold_every_nodes_time_and_a_slow_node_goes_by_its_title(cpu, prompt):
    size = {"upscale_method": "bicubic", "width": 1536, "height": 1024, "crop": "disabled"}
    for node, source, inputs in (("large", "18", size), ("small", "large", size | {"width": 96, "height": 64})):
        inputs = {"image": [source, 0], **inputs}
        prompt[node] = {"class_type": "ImageScale", "inputs": inputs, "_meta": {"title": "Upscaling"}}
    prompt["19"]["inputs"]["images"] = ["small", 0]
    run(cpu, prompt)
    job = run(cpu, prompt)
    stages = {stage["name"]: stage for stage in job["stages"]}
    times = {row["node"]: row["seconds"] for row in job["times"]}
    assert list(stages)[:4] == ["Prompt", "Loading and compiling", "Sampling", "Decoding"]
    assert sum(stage["seconds"] for stage in stages.values()) == pytest.approx(sum(times.values()))
    assert stages["Upscaling"]["seconds"] == pytest.approx(times["large"] + times["small"])
    assert (stages["Decoding"]["node"], stages["Decoding"]["seconds"]) == ("18", times["18"])
    assert stages["Sampling"]["node"] in ("15", "17")


def test_a_stock_decoder_after_cached_sampling_gets_the_advice_to_wire_the_vae(cpu, prompt):
    del prompt[OPTIMIZE]["inputs"]["vae"]
    prompt["13"]["inputs"]["vae"] = prompt["18"]["inputs"]["vae"] = ["4", 0]
    run(cpu, prompt)
    prompt["18"]["inputs"]["again"] = 1
    assert cpu.run(prompt).entry["wansprint"]["advice"] == {
        "text": "Wire the VAE through Optimize, which decodes faster.",
        "node": "18",
    }
