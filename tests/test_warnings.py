"""The mistakes that ruin a video, and the unusual workflows that are right."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from studio import eager, fuse, loader, mentions, stock, stock_lora, through
from test_save import save

from harness import random_wan
from harness.environment import ROOT
from harness.formats import write_gguf
from harness.graph import Graph
from wansprint.cli.main import main
from wansprint.engine.reporter import log_message
from wansprint.lora.match import expert_wanted
from wansprint.lora.stack import AddedLora, stack_warnings
from wansprint.util.codes import Code

HIGH, LOW = "wan2.2_i2v_high_noise_14B", "wan2.2_i2v_low_noise_14B"
LORAS = {"high": "style_high_noise", "low": "style_low_noise", "rank64": "lightx2v_T2V_14B_rank64"}
OURS = eager("ours")


@pytest.fixture(scope="module", autouse=True)
def files(models):
    for name, source in ((HIGH, "fp16"), (LOW, "low")):
        shutil.copy(models / f"diffusion_models/{source}.safetensors", models / f"diffusion_models/{name}.safetensors")
    for seed, name in enumerate(LORAS.values(), 40):
        save_file(random_wan.lightning(random_wan.TINY, seed, change=0.1), models / f"loras/{name}.safetensors")
    shutil.copy(models / "loras/lightx2v.safetensors", models / "loras/renamed.safetensors")


def staged(server, *stages, ends=(2, 4), graph=None):
    """Each stage is a model's file and the steps after it."""
    graph = Graph() if graph is None else graph
    links = [through(chain, graph, graph.load(f"{model}.safetensors")) for model, *chain in stages]
    return server.video(server.run(server.in_stages(graph, links, ends)))


def ours():
    return eager(None)


@pytest.mark.core
@pytest.mark.parametrize(
    "chain",
    [
        [stock_lora("lightx2v"), stock_lora("lightx2v", 0.5), OURS],
        [stock_lora("lightx2v"), OURS, stock_lora("lightx2v", 0.5)],
        [fuse("lightx2v"), fuse("lightx2v", 0.5), OURS],
        [fuse("lightx2v"), stock_lora("renamed", 0.5)],
        [stock("HarnessLoraText", text="<lora:renamed:0.5>"), fuse("lightx2v")],
    ],
)
def test_one_lora_twice_by_any_mix_of_loaders(studio, chain):
    [warning] = studio.sample(chain).result.entry["wansprint"]["warnings"]
    assert warning["code"] == "lora_twice"
    assert mentions(warning["text"], "lightx2v.safetensors at 1", "at 0.5")


def test_two_lightx2v_files(cpu):
    video = cpu.sample([stock_lora(LORAS["rank64"]), fuse("lightx2v", node="fuse")])
    assert video.codes == ["two_lightx2v"]
    assert mentions(video.warnings("fuse"), LORAS["rank64"], "lightx2v.safetensors")


@pytest.mark.parametrize(
    "chain",
    [
        [stock_lora("lightx2v"), stock_lora("no_modulation"), OURS],
        [stock_lora("lightx2v", 0), fuse("lightx2v", 0), fuse("lightx2v")],
    ],
)
def test_other_stacks_stay_quiet(cpu, chain):
    assert cpu.sample(chain).codes == []


@pytest.mark.parametrize(
    ("name", "is_lightx2v"),
    [
        ("wan2.2_i2v_lightx2v_4steps_lora_v1_high_noise.safetensors", True),
        ("Wan2.2-Lightning_I2V-A14B-4steps-lora_HIGH_fp16.safetensors", True),
        ("Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1\\low_noise_model.safetensors", True),
        ("Wan21_T2V_14B_cfg_step_distill_lora_rank32.safetensors", True),
        ("wan2.2_lightning_strike_high_noise.safetensors", False),
        ("blue lightning.safetensors", False),
        ("dance_2000steps.safetensors", False),
        ("dance_2000steps_lora.safetensors", False),
    ],
)
def test_a_lightx2v_file_is_known_by_its_name(name, is_lightx2v):
    found = list(stack_warnings([AddedLora("lightx2v.safetensors", 1, "a"), AddedLora(name, 1, "b")]))
    assert len(found) == is_lightx2v


def test_a_lora_that_save_has_baked_in_is_known_under_any_name_and_through_a_second_save(cpu, models):
    save(cpu, models, [stock_lora("lightx2v", 0.5)], "baked once", model=HIGH)
    save(cpu, models, [fuse("no_modulation")], "baked twice", model="baked once")
    for chain in ([stock_lora("renamed"), OURS], [OURS, stock_lora("lightx2v")], [fuse("no_modulation", node="ours")]):
        video = cpu.sample(chain, model="baked twice")
        assert video.codes == ["lora_already_baked"]
        assert "baked twice.safetensors" in video.warnings("ours")
    assert cpu.sample([fuse(LORAS["rank64"])], model="baked twice").codes == ["two_lightx2v"]
    assert cpu.sample([fuse(LORAS["high"])], model="baked twice").codes == []
    assert staged(cpu, (HIGH, ours()), ("baked twice", ours())).codes == ["wrong_expert"]


def test_a_file_of_the_first_release_knows_its_loras_by_name_and_a_damaged_record_is_passed_over(cpu, models):
    tensors = load_file(models / "diffusion_models/fp16.safetensors")
    records = {"released": {"format": 1, "loras": [{"name": "old\\lightx2v.safetensors", "strength": 3.0}]}}
    for name, record in {**records, "damaged": {"loras": [7]}}.items():
        save_file(tensors, models / f"diffusion_models/{name}.safetensors", {"wansprint": json.dumps(record)})
        assert cpu.sample([fuse("lightx2v")], model=name).codes == ["lora_already_baked"] * (name in records)


def test_bake_warns_alike_and_its_record_serves_the_nodes(cpu, models, capsys):
    folder, lora = models / "diffusion_models", str(models / "loras/lightx2v.safetensors")
    for source, target in (("fp16", "by bake"), ("by bake", "by bake again")):
        paths = [str(folder / f"{name}.safetensors") for name in (source, target)]
        assert main(["bake", paths[0], "--lora", lora, "--output", paths[1], "--device", "cpu"]) == 0
        assert ("baked in" in "".join(capsys.readouterr())) == (source == "by bake")
    with safe_open(paths[1], "pt") as file:
        assert len(json.loads(file.metadata()["wansprint_origin"])["loras"]) == 2
    assert cpu.sample([stock_lora("renamed"), OURS], model="by bake").codes == ["lora_already_baked"]


@pytest.mark.core
def test_crossed_experts_are_named_before_the_first_sampler_loads_anything(studio):
    logged = len(studio.log)
    video = staged(studio, (LOW, OURS), (HIGH, ours()))
    assert video.codes == ["wrong_expert"] * 2
    assert mentions(video.warnings("ours"), "Sampler stage 0", "needs the high-noise", LOW)
    log = studio.log[logged:]
    assert log.index("needs the high-noise") < log.index("Requested to load")


@pytest.mark.parametrize(("model", "sampler"), [(HIGH, "Sampler stage 1"), (LOW, "Sampler stage 0")])
def test_one_expert_on_both_samplers(cpu, model, sampler):
    [warning] = staged(cpu, (model, ours()), (model, ours())).result.entry["wansprint"]["warnings"]
    assert mentions(warning["text"], sampler, model)


@pytest.mark.parametrize("kind", ["WanSprintFuseLightx2v", "WanSprintOptimize"])
def test_crossed_outputs_are_found_where_no_name_tells(cpu, kind):
    for outputs, codes in (((1, 0), ["wrong_expert"] * 2), ((0, 1), [])):
        graph = Graph()
        high, low = graph.load("fp16.safetensors"), graph.load("fp8_scaled.safetensors")
        if kind == "WanSprintOptimize":
            graph.optimize(high, "both", model_low=low)
        else:
            loras = {"lora_high": "lightx2v.safetensors", "lora_low": "lightx2v.safetensors"}
            graph.add(kind, "both", model_high=high, model_low=low, **loras, strength_high=3, strength_low=1)
        assert cpu.video(cpu.run(cpu.in_stages(graph, [["both", output] for output in outputs]))).codes == codes


@pytest.mark.parametrize("experts", [(HIGH, LOW), ("fp16", "fp8_scaled")], ids=["named", "by the sigmas"])
def test_high_and_low_loras_crossed_in_stock_loaders(cpu, experts):
    for order, codes in ((("low", "high"), ["lora_wrong_expert"] * 2), (("high", "low"), [])):
        first, second = (stock_lora(LORAS[expert]) for expert in order)
        assert staged(cpu, (experts[0], first, ours()), (experts[1], ours(), second)).codes == codes


def test_gguf_files_crossed(cpu, models):
    names = [f"Wan2.2-I2V-A14B-{expert}Noise-Q8_0.gguf" for expert in ("High", "Low")]
    for seed, name in enumerate(names):
        write_gguf(models / "diffusion_models" / name, random_wan.model(random_wan.TINY, seed, torch.float16), "Q8_0")
    for order, codes in ((names[::-1], ["wrong_expert"] * 2), (names, [])):
        graph = Graph()
        high, low = (graph.add("HarnessLoadGguf", unet_name=name) for name in order)
        graph.optimize(graph.stock_lora(high, "lightning.safetensors"), "both", model_low=low)
        assert cpu.video(cpu.run(cpu.in_stages(graph, [["both", 0], ["both", 1]]))).codes == codes
    assert cpu.sample([OURS], model=loader("HarnessLoadGguf", unet_name=names[0])).codes == []


@pytest.mark.parametrize(
    ("experts", "ends"),
    [
        ([HIGH], [4]),
        ([LOW], [4]),
        ([HIGH, LOW], [1, 4]),
        ([HIGH, LOW], [3, 4]),
        ([HIGH, HIGH, LOW], [1, 3, 6]),
        ([HIGH, LOW, LOW], [2, 4, 6]),
    ],
)
def test_unusual_workflows_that_are_right_stay_quiet(cpu, experts, ends):
    assert staged(cpu, *((expert, ours()) for expert in experts), ends=ends).codes == []


def test_a_refiner_pass_and_a_merge_of_both_experts_stay_quiet(cpu):
    graph = Graph()
    cpu.in_stages(graph, [ours()(graph, graph.load(f"{expert}.safetensors")) for expert in (HIGH, LOW)])
    inputs = {name: graph["stage 1"]["inputs"][name] for name in ("model", "positive", "negative")}
    inputs |= {"seed": 1, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 0.3}
    graph["saved"]["inputs"]["samples"] = graph.add("KSampler", "refiner", latent_image=["stage 1", 0], **inputs)
    assert cpu.video(cpu.run(graph)).codes == []

    def merge(graph, model):
        return graph.add("ModelMergeSimple", model1=model, model2=graph.load(f"{LOW}.safetensors"), ratio=0.5)

    assert "wrong_expert" not in staged(cpu, (HIGH, merge, ours()), (HIGH, ours(), merge)).codes
    graph = Graph()
    graph.optimize(graph.load(f"{HIGH}.safetensors"), "both", model_low=graph.load(f"{LOW}.safetensors"))
    merged = graph.add("ModelMergeSimple", model1=["both", 0], model2=["both", 1], ratio=0.5)
    assert "wrong_expert" not in cpu.video(cpu.run(cpu.in_stages(graph, [merged, merged]))).codes


@pytest.mark.parametrize(
    ("first", "last", "adds_noise", "expert"),
    [
        (1.0, 0.833, True, "high"),
        (0.999, 0.5, True, "high"),
        (0.96, 0.0, False, "low"),
        (0.6, 0.0, True, "low"),
        (1.0, 0.0, True, None),
        (1.0, 0.01, True, None),
        (0.93, 0.0, True, None),  # video to video with one expert
        (0.93, 0.7, False, None),  # the middle one of three
        (0.0, 1.0, False, None),  # unsampling
    ],
)
def test_what_the_sigmas_ask_for(first, last, adds_noise, expert):
    assert expert_wanted(first, last, adds_noise) == expert


def test_a_name_that_is_not_unicode_is_logged_escaped(caplog):
    log_message("caf\udce9.safetensors", Code.LORA_TWICE)
    assert caplog.messages == ["WanSprint: caf\\udce9.safetensors"]


def test_the_docs_list_every_code_and_say_which_are_fallbacks():
    fallbacks, _, others = (ROOT / "docs/warnings.md").read_text(encoding="utf-8").partition("## Mistakes")
    assert [code for code in Code if f"| `{code.value}` |" not in (fallbacks if code.is_fallback else others)] == []
