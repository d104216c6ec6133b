"""Where Speed up this workflow puts its nodes, by direct calls. test_speed_up.py has its route and the canvas."""

import copy
import importlib
import os
import sys
from types import ModuleType
from unittest.mock import patch

import pytest

pytest.importorskip("comfyui_workflow_templates_json")

from official import NAMES, OPTIMIZE, OPTIMIZE_INPUTS, check_sped_up, prompt_of, template
from studio import attention, compile_, forecast, mentions, optimize, quantize, stock, stock_lora

import wansprint.lora.match  # noqa: F401
from harness.environment import ROOT
from harness.graph import Graph
from wansprint.util.errors import WanSprintError

WAN_FILES = dict.fromkeys(["fp16.safetensors", "bf16.safetensors", "low.safetensors"], True)


def import_speed_up():
    """Imports the module without the pack's `__init__` files, which need a server, and on this process's engine."""
    modules = {f"pack.{name}": module for name, module in list(sys.modules.items()) if name.startswith("wansprint")}
    for name, folder in (("pack", ROOT), ("pack.nodes", ROOT / "nodes")):
        modules[name] = ModuleType(name)
        modules[name].__path__ = [str(folder)]
    with patch.dict(sys.modules, modules), patch.object(sys, "path", [*sys.path, os.environ["COMFYUI_DIR"]]):
        return importlib.import_module("pack.nodes.host.speed_up")


@pytest.fixture(scope="module")
def plan(cpu):
    """The server is only asked once, for the outputs of its node classes."""
    outputs = {kind: list(map(str, info["output"])) for kind, info in cpu.request("/object_info").items()}
    speed_up = import_speed_up()
    return lambda prompt: speed_up.plan(prompt, lambda kind: outputs.get(kind, []), WAN_FILES.get)


def planned(plan, prompt):
    answer = plan(prompt)
    return [{name: each["source"][0] for name, each in node.items()} for node in answer["nodes"]], answer["notes"]


def with_nodes(prompt, nodes):
    """Adds and wires the planned nodes as the canvas does."""
    after = copy.deepcopy(prompt)
    for number, inputs in enumerate(nodes):
        for name, planned_input in inputs.items():
            for node in prompt.keys() - planned_input["others"]:
                for key, value in prompt[node]["inputs"].items():
                    if value == planned_input["source"]:
                        after[node]["inputs"][key] = [f"added {number}", OPTIMIZE_INPUTS.index(name)]
        sources = {name: planned_input["source"] for name, planned_input in inputs.items()}
        after[f"added {number}"] = {"class_type": OPTIMIZE, "inputs": sources}
    return after


@pytest.mark.parametrize("name", NAMES)
def test_every_sampler_of_an_official_template_gets_it_once_and_nothing_else_changes(plan, name):
    before = prompt_of(template(name))
    after = with_nodes(before, plan(before)["nodes"])
    check_sped_up(name, before, after)
    again = plan(after)  # It would refuse wires that form a cycle.
    assert (again["nodes"], again["wires"]) == ([], [])


def test_the_order_of_the_samplers_tells_which_expert_a_file_is(cpu, plan):
    graph = Graph()
    second, first = graph.load("fp16.safetensors", "second"), graph.load("bf16.safetensors", "first")
    assert planned(plan, cpu.in_stages(graph, [first, second])) == ([{"model": "first", "model_low": "second"}], [])


def test_it_takes_the_vae_that_decodes_the_video_unless_that_is_sped_up(cpu, plan):
    graph = cpu.prompt([])
    for node in ("stills", "video"):
        vae = graph.add("VAELoader", node, vae_name="tiny_vae.safetensors")
        latent = ["sampler", 0] if node == "video" else graph.add("EmptyLatentImage", width=8, height=8, batch_size=1)
        graph.add("VAEDecode", f"decode {node}", samples=latent, vae=vae)
    assert planned(plan, graph)[0] == [{"model": "loader", "vae": "video"}]
    graph["decode video"]["inputs"]["vae"] = graph.add("WanSprintVAE", vae=["video", 0])
    assert planned(plan, graph)[0] == [{"model": "loader"}]


def test_it_takes_the_samplers_text_encoder_unless_a_node_needs_the_loaders_own(cpu, plan):
    def encoder_of(between=lambda graph, clip: clip, chain=()):
        graph = cpu.prompt(chain)
        graph.add("CLIPLoader", "unused", clip_name="umt5.safetensors", type="wan")
        clip = between(graph, graph.add("CLIPLoader", "used", clip_name="umt5.safetensors", type="wan"))
        graph["sampler"]["inputs"]["positive"] = graph.add("CLIPTextEncode", clip=clip, text="snow")
        answer = plan(graph)
        plan(with_nodes(graph, answer["nodes"]))  # It would refuse wires that form a cycle.
        return [each["source"][0] for each in [*answer["wires"], *(n["clip"] for n in answer["nodes"] if "clip" in n)]]

    def lora_on_both(graph, model):
        return graph.add("LoraLoader", "lora", model=model, clip=["used", 0])

    assert encoder_of() == encoder_of(chain=[optimize()]) == ["used"]
    assert encoder_of(lambda graph, clip: ["lora", 1], [lora_on_both]) == ["used"]
    assert encoder_of(lambda graph, clip: ["lora", 1], [lora_on_both, optimize()]) == []
    assert encoder_of(lambda graph, clip: graph.add("SelectCLIPDevice", clip=clip)) == []


def test_a_missing_wire_is_added_only_where_its_source_is_certain(cpu, plan):
    def answer(*spare):
        graph = Graph()
        graph.optimize(graph.load("wan_high.safetensors"), "optimize")
        for name in spare:
            graph.load(f"{name}.safetensors", f"{name} {len(graph)}")
        found = plan(cpu.in_stages(graph, [["optimize", 0], ["optimize", 1]]))
        return [(wire["name"], wire["file"]) for wire in found["wires"]], "\n".join(found["notes"])

    for spare in (["wan_low"], ["wan_low", "wan_low"], ["other_wan_high", "flux", "wan_low"]):
        assert answer(*spare)[0] == [("model_low", "wan_low.safetensors")]
    wires, notes = answer("wan_low", "wan_low_fp8")
    assert wires == [] and mentions(notes, "#optimize", "model_low", "wan_low.safetensors", "wan_low_fp8.safetensors")
    wires, notes = answer()
    assert wires == [] and mentions(notes, "#optimize", "model_low", "its loader")


def test_what_is_sped_up_or_cannot_be_is_left_and_named(cpu, plan):
    for chain, note in (
        ([optimize()], "sped up already"),
        ([quantize(), stock_lora("lightning"), compile_(), attention("auto")], "sped up already"),
        ([stock("MultiGPU_WorkUnits")], "MultiGPU_WorkUnits #"),
    ):
        nodes, [said] = planned(plan, cpu.prompt(chain))
        assert nodes == [] and note in said
    for step in (compile_(), stock("TorchCompileModel", backend="inductor")):
        assert planned(plan, cpu.prompt([step]))[0] == [{"model": "loader"}]
    assert "WanVideoWrapper" in planned(plan, {"1": {"class_type": "WanVideoModelLoader", "inputs": {}}})[1][0]
    with pytest.raises(WanSprintError, match="API format"):
        plan({"nodes": []})


def test_it_goes_after_a_merge_spares_other_users_of_a_loader_and_takes_many_switches(cpu, plan):
    def merge(graph, model):
        return graph.add("ModelMergeSimple", "merge", model1=model, model2=graph.load("low.safetensors"), ratio=0.5)

    def switch(graph, model):
        return graph.add("ComfySwitchNode", switch=True, on_false=model, on_true=stock_lora("lightning")(graph, model))

    assert planned(plan, cpu.prompt([merge]))[0] == [{"model": "merge"}]
    graph = cpu.prompt([switch] * 40)
    graph.add("ModelSave", "save", model=["loader", 0], filename_prefix="m")
    [node] = plan(graph)["nodes"]
    assert (node["model"]["source"], node["model"]["others"]) == (["loader", 0], ["save"])


def chain_of_segments(count):
    """Each has its own two experts and VAE, and goes on from the last one's latents."""
    graph = Graph()
    *prompts, latent = graph.random_inputs((32, 32, 1))
    for segment in range(count):
        for steps, expert in ((range(2), "high"), (range(2, 4), "low")):
            model = graph.load(f"wan_{expert}.safetensors", f"{expert} {segment}")
            latent = graph.sampler(model, (*prompts, latent), steps, 4, seed=0)
        vae = graph.add("VAELoader", f"vae {segment}", vae_name="tiny_vae.safetensors")
        latent = graph.add("VAEEncode", pixels=graph.add("VAEDecode", samples=latent, vae=vae), vae=vae)
    return graph


def test_a_long_chain_of_segments_is_planned_up_to_the_limit(plan):
    nodes, notes = planned(plan, chain_of_segments(1400))
    assert nodes == [{"model": f"high {n}", "model_low": f"low {n}", "vae": f"vae {n}"} for n in range(1400)]
    assert notes == []
    with pytest.raises(WanSprintError, match="10,501 nodes, and WanSprint's limit is 10,000"):
        plan(chain_of_segments(1500))


def test_a_long_job_is_told_of_fastest_until_it_has_a_forecast(cpu, plan):
    def is_told(prompt):
        return any(mentions(note, "fastest", "steps") for note in plan(prompt)["notes"])

    assert [is_told(cpu.prompt([], steps=steps)) for steps in (8, 9)] == [False, True]
    chains = [optimize()], [optimize("fastest")], [optimize(), forecast()]
    assert [is_told(cpu.prompt(chain, steps=20)) for chain in chains] == [True, False, False]
    for with_loras in (False, True):
        graph = cpu.prompt([], steps=20)
        few, many = (graph.add("PrimitiveInt", value=steps) for steps in (4, 20))
        switch = graph.add("PrimitiveBoolean", value=with_loras)
        graph["sampler"]["inputs"]["steps"] = graph.add("ComfySwitchNode", switch=switch, on_true=few, on_false=many)
        assert is_told(graph) != with_loras
