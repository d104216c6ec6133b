"""The server's part of Compare with stock. test_canvas has the command."""

import json
import urllib.error
from functools import partial

import pytest
from safetensors.torch import load_file, save_file
from studio import fuse, mentions, stock_lora, through

from harness.examples import FIRST, load_example
from harness.graph import Graph
from harness.tiny_files import shrink, write_start_image
from wansprint.util.noise import differ, spread_of

pytestmark = pytest.mark.core


def written(studio, prompt):
    return studio.request("/wansprint/compare_with_stock", {"prompt": prompt})


def refusal(studio, prompt):
    with pytest.raises(urllib.error.HTTPError) as raised:
        written(studio, prompt)
    assert raised.value.code == 400
    return json.load(raised.value)["error"]


def kinds(prompt):
    return [entry["class_type"] for entry in prompt.values()]


def ancestors(prompt, link):
    entry = prompt[link[0]]
    sources = (value for value in entry["inputs"].values() if isinstance(value, list))
    return {link[0]: entry} | {node: found for source in sources for node, found in ancestors(prompt, source).items()}


def workflow(change, stock_low=False):
    graph = Graph()
    positive, negative, latent = graph.random_inputs((64, 48, 9))
    stock = graph.load("fp16.safetensors")
    ours = change(graph, stock)
    for model, steps in ((ours, range(2)), (stock if stock_low else ours, range(2, 4))):
        latent = graph.sampler(model, (positive, negative, latent), steps, 4, seed=5)
    vae = graph.add("VAELoader", vae_name="tiny_vae.safetensors")
    frames = graph.add("VAEDecode", "decode", samples=latent, vae=vae)
    graph.add("CreateVideo", "video", images=frames, fps=24.0)
    graph.add("SaveVideo", "save", video=["video", 0], filename_prefix="mine", format="auto", codec="auto")
    return graph


def compared(studio, prompt):
    answer = written(studio, prompt)
    [video] = answer["videos"]
    result = studio.run(answer["prompt"])
    return result.output(video)["comparison"][0], result, answer


@pytest.mark.smoke
def test_stocks_side_keeps_the_loras_and_the_seeds_and_both_sides_sample_each_time(studio):
    prompt = workflow(partial(through, [stock_lora("lightning"), fuse("no_modulation", 2.0)]))
    for _ in range(2):
        figures, result, answer = compared(studio, prompt)
        assert figures["psnr"] > (90 if "--cpu" in studio.flags else 35)
        job = result.entry["wansprint"]
        samplers = [row for row in job["times"] if row["class_type"] == "KSamplerAdvanced"]
        assert [row["cached"] for row in samplers if not row["node"].startswith("seed_")] == [False] * 4
    assert (figures["fps"], answer["notes"]) == (24, [])
    assert "SaveVideo" not in kinds(answer["prompt"])
    speed = job["against_stock"]
    assert speed["times_as_fast"] == speed["stock"]["sampling_s"] / speed["wansprint"]["sampling_s"]
    for side, compared_as in (("stock", "reference"), ("wansprint", "candidate")):
        nodes = ancestors(answer["prompt"], answer["prompt"][answer["videos"][0]]["inputs"][compared_as])
        whole = sum(row["seconds"] for row in job["times"] if row["node"] in nodes)
        assert speed[side]["job_s"] + speed[side]["one_off_s"] == pytest.approx(whole)
    assert "first comparison" not in speed["text"]
    assert figures["other_seed_psnr"] < 25
    assert mentions(result.text(answer["videos"][0]), "Another seed", f"{figures['other_seed_psnr']:.1f} dB")


def test_with_only_the_vae_sped_up_the_shared_sampling_runs_and_counts_for_both_sides(cpu):
    prompt = workflow(lambda _, model: model)
    decoder = prompt["decode"]["inputs"]
    decoder["vae"] = prompt.add("WanSprintVAE", vae=decoder["vae"])
    cpu.run(prompt)
    _, result, _ = compared(cpu, prompt)
    speed = result.entry["wansprint"]["against_stock"]
    times = {row["node"]: row["seconds"] for row in result.entry["wansprint"]["times"]}
    assert mentions(speed["text"], "The whole job", "This workflow does not speed up sampling.")
    assert speed["stock"]["sampling_s"] == speed["wansprint"]["sampling_s"] > 0
    assert {"name": "Decoding", "stock": times["stock_decode"], "wansprint": times["decode"]} in speed["stages"]
    assert speed["stock"]["job_s"] - speed["wansprint"]["job_s"] == pytest.approx(
        times["stock_decode"] - times["decode"]
    )


# Each has stock's steps, ours, whether some are forecast, and whether the difference counts.
STEPS = {
    "a slow step on one side": ([2, 2.8, 2, 2], [2, 2, 2, 2], False, False),
    "a long stall on one side": ([2, 9, 2, 2], [2, 2, 2, 2], False, False),
    "a tenth in four even steps": ([2.2] * 4, [2] * 4, False, False),
    "a tenth in twenty even steps": ([2.2] * 20, [2] * 20, False, True),
    "milliseconds": ([0.02] * 4, [0.01] * 4, False, False),
    "a gain": ([3.7, 3.7, 3.8, 3.8], [1.7, 1.7, 1.8, 1.8], False, True),
    "a gain in steps of two sizes": ([8, 8, 4, 4], [6, 6, 3, 3], False, True),
    "a loss": ([2] * 4, [3] * 4, False, True),
    "the forecast alone": ([4] * 20, [4, 0.01] * 10, True, True),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_difference_within_the_spread_of_the_steps_does_not_count(name):
    stock, ours, has_forecast, counts = STEPS[name]
    assert differ(sum(stock), sum(ours), spread_of(list(zip(stock, ours, strict=True)), has_forecast)) == counts


def test_a_compile_is_not_counted_and_stock_samplers_after_ours_are(cpu):
    prompt = workflow(lambda graph, model: graph.compile(graph.quantize(model)), stock_low=True)
    figures, result, _ = compared(cpu, prompt)
    assert 25 < figures["psnr"] < 70
    job = result.entry["wansprint"]
    runs = [run for node in job["nodes"].values() for run in node.get("samplers", ()) if run.get("side") == "wansprint"]
    assert len(runs) == 2
    steps = [run["steps_s"] for run in runs]
    assert job["against_stock"]["wansprint"]["sampling_s"] == pytest.approx(sum(min(s) + s[1] for s in steps))


@pytest.mark.parametrize("name", ["wan22_i2v_4step", "wan22_i2v_stock_vs_wansprint", "wan22_5b", "wan22_i2v_12gb"])
def test_in_an_example_stocks_side_has_no_speed_up_and_ours_is_as_wired(cpu, name):
    prompt = shrink(load_example(name))
    answer = written(cpu, prompt)
    [compare] = (answer["prompt"][node]["inputs"] for node in answer["videos"])
    stock, ours = (ancestors(answer["prompt"], compare[side]) for side in ("reference", "candidate"))
    allowed = {"WanSprintStepTimer", *(["WanSprintFuseLightx2v"] if answer["notes"] else [])}
    assert {kind for kind in kinds(stock) if kind.startswith("WanSprint")} == allowed
    assert {node for node in ours if node in prompt} == set(ancestors(prompt, compare["candidate"]))
    assert "WanSprintOptimize" in kinds(ours)


def test_a_lora_that_stock_reads_in_part_stays_with_our_node_and_that_is_said(cpu):
    write_start_image(cpu.base / "input")
    prompt = shrink(load_example(FIRST))
    next(entry for entry in prompt.values() if "quality" in entry["inputs"])["inputs"]["quality"] = "exact"
    figures, _, answer = compared(cpu, prompt)
    assert figures["psnr"] > 90
    assert answer["notes"] == [
        "WanSprint Fuse Lightx2v #5 runs on stock's side too, since stock's loader may leave out part of its LoRA."
    ]


SPELLINGS = {
    "kohya": (lambda key: "lora_unet_" + key.removeprefix("diffusion_model.").replace(".", "_", 3), {}, True),
    "A and B": (lambda key: key.replace("lora_up", "lora_B").replace("lora_down", "lora_A"), {}, True),
    "no prefix": (lambda key: key.removeprefix("diffusion_model."), {}, False),
    "diffusers' names": (lambda key: key.replace("self_attn.q", "attn1.to_q"), {}, False),
    "alpha in the metadata": (lambda key: key, {"lora_alpha": "8"}, False),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_lora_has_the_same_effect_on_both_sides_however_it_is_spelled(cpu, models, spelling):
    respell, metadata, by_stock = SPELLINGS[spelling]
    lora = load_file(models / "loras/lightning.safetensors")
    tensors = {respell(key): tensor for key, tensor in lora.items() if not (metadata and key.endswith("alpha"))}
    save_file(tensors, models / f"loras/compared, {spelling}.safetensors", metadata)
    prompt = workflow(lambda graph, model: graph.fuse(model, f"compared, {spelling}.safetensors"))
    figures, _, answer = compared(cpu, prompt)
    assert figures["psnr"] > 90
    assert ("LoraLoaderModelOnly" in kinds(answer["prompt"])) == by_stock


def test_it_compares_the_videos_that_are_saved_and_stills_only_if_there_is_none(cpu):
    def candidates():
        answer = written(cpu, prompt)
        return [answer["prompt"][node]["inputs"]["candidate"][0] for node in answer["videos"]]

    prompt = workflow(lambda graph, model: graph.quantize(model))
    last = prompt.add("ImageFromBatch", "last", image=["decode", 0], batch_index=8, length=1)
    prompt.add("PreviewImage", images=last)
    assert candidates() == ["decode"]
    prompt.add("SaveWEBM", "webm", images=prompt.add("ImageInvert", "inverted", image=["decode", 0]))
    assert candidates() == ["decode", "inverted"]
    del prompt["save"], prompt["webm"]
    assert candidates() == ["last"]


def test_broken_nodes_that_do_not_lead_to_the_video_are_left_out(cpu):
    prompt = workflow(lambda graph, model: graph.quantize(model))
    unwired = prompt.add("WanSprintCompile", "unwired", backend="auto")
    prompt.add("WanSprintSave", model=prompt.fuse(unwired, "gone.safetensors"), filename_prefix="baked")
    assert {"WanSprintCompile", "WanSprintSave"}.isdisjoint(kinds(compared(cpu, prompt)[2]["prompt"]))


def test_a_workflow_that_cannot_be_compared_is_refused_with_the_cause(cpu):
    assert "no active WanSprint speed-up" in refusal(cpu, workflow(lambda _, model: model))
    assert "No video in this workflow" in refusal(cpu, shrink(load_example("wan22_profile")))
    unwired = workflow(lambda graph, _: graph.add("WanSprintQuantize", "q", format="fp8"))
    assert mentions(refusal(cpu, unwired), "#q", "input model")
    assert "gone.safetensors is not in" in refusal(cpu, workflow(lambda g, model: g.fuse(model, "gone.safetensors")))
    assert "Absent #a is not installed" in refusal(cpu, workflow(lambda graph, _: graph.add("Absent", "a")))
    assert "in a circle" in refusal(cpu, workflow(lambda graph, _: graph.quantize(["q", 0], "q")))
    assert "API format" in refusal(cpu, {"nodes": [], "links": []})
    assert "API format" in refusal(cpu, None)
