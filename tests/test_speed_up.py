"""Speed up this workflow: in a browser on ComfyUI's own templates, and its route on prompts."""

import json
import re
import urllib.error
from importlib.resources import files
from operator import itemgetter

import pytest

pytest.importorskip("playwright")
pytest.importorskip("comfyui_workflow_templates_json")

from canvas import nodes_of, wiring
from cases import cases
from playwright.sync_api import expect
from studio import attention, compile_, mentions, optimize, quantize, stock, stock_lora

from harness.client import OPENER
from harness.examples import FIRST, load_example
from harness.graph import Graph
from harness.tiny_files import shrink

TEMPLATES = files("comfyui_workflow_templates_json") / "templates"
I2V, SIX_FRAMES = "video_wan2_2_14B_i2v", "templates-6-key-frames"
# By the text encoder, or by the nodes that only Wan has. Those that call a paid service have no sampler.
WAN = re.compile(r'umt5|"type": ?"Wan\w*ToVideo"')
NAMES = sorted(
    path.name[:-5]
    for path in TEMPLATES.iterdir()
    if path.name.endswith(".json") and "index" not in path.name and WAN.search(path.read_text("utf-8"))
)
SAMPLERS = ("KSampler", "SamplerCustom", "CFGGuider", "BasicGuider")
OPTIMIZE = "WanSprintOptimize"
in_browser = pytest.mark.usefixtures("no_error_in_our_scripts")


def open_official(canvas, name):
    canvas.load(json.loads((TEMPLATES / f"{name}.json").read_text("utf-8")), name)
    canvas.page.keyboard.press("Escape")  # it offers to download the models
    prompt = canvas.api_prompt()
    if not all(entry.get("class_type") for entry in prompt.values()):
        pytest.skip("this ComfyUI lacks some of its nodes")
    return prompt


def speed_up(canvas):
    canvas.command("WanSprint.SpeedUp")
    return canvas.page.get_by_role("region", name="Speed up this workflow")


def without_optimize(prompt):
    def source(value):
        if isinstance(value, list) and prompt[value[0]].get("class_type") == OPTIMIZE:
            return prompt[value[0]]["inputs"][("model", "model_low", "vae")[value[1]]]
        return value

    others = {node: entry for node, entry in prompt.items() if entry.get("class_type") != OPTIMIZE}
    return {
        node: {**entry, "inputs": {k: source(v) for k, v in entry["inputs"].items()}} for node, entry in others.items()
    }


def passes(prompt, link):
    """For each way from a loader to this link, how many Optimize nodes are on it."""
    entry = prompt[link[0]]
    if entry.get("class_type") == OPTIMIZE:
        return {count + 1 for count in passes(prompt, entry["inputs"][("model", "model_low")[link[1]]])}
    links = [value for name, value in entry["inputs"].items() if name in ("model", "on_true", "on_false")]
    return {count for each in links if isinstance(each, list) for count in passes(prompt, each)} or {0}


@in_browser
@pytest.mark.parametrize("name", cases(NAMES, in_ci=[SIX_FRAMES, "video_wan2_2_14B_s2v"]))
def test_every_sampler_of_an_official_template_gets_it_once_and_nothing_else_changes(canvas, name):
    before = open_official(canvas, name)
    expect(speed_up(canvas).locator(".result")).to_contain_text("Added")
    after = canvas.api_prompt()
    assert without_optimize(after) == before
    models = [
        e["inputs"]["model"]
        for e in after.values()
        if e.get("class_type", "").startswith(SAMPLERS) and "model" in e["inputs"]
    ]
    assert models and all(passes(after, link) == {1} for link in models)
    added = [entry["inputs"] for entry in after.values() if entry.get("class_type") == OPTIMIZE]
    loaders = [entry["inputs"].get("unet_name", "") for entry in before.values()]
    if any("low_noise" in file for file in loaders):
        for inputs in added:
            assert "high_noise" in after[inputs["model"][0]]["inputs"]["unet_name"]
            assert "low_noise" in after[inputs["model_low"][0]]["inputs"]["unet_name"]
    assert name != SIX_FRAMES or len(added) == 5

    expect(speed_up(canvas)).to_contain_text("Nothing was added")
    assert canvas.api_prompt() == after
    canvas.command("Comfy.Undo")
    assert canvas.api_prompt() == before


@in_browser
@pytest.mark.core
def test_the_image_to_video_template_is_sped_up_from_the_menu_and_runs(canvas):
    def with_lightx2v(prompt):
        for entry in (prompt := shrink(prompt)).values():
            entry["inputs"] |= {"LoadImage": {"image": "example.png"}, "PrimitiveBoolean": {"value": True}}.get(
                entry["class_type"], {}
            )
        return prompt

    before = open_official(canvas, I2V)
    canvas.page.mouse.click(1300, 850, button="right")
    canvas.page.get_by_role("menuitem", name="Speed up this workflow").click()
    dialog = canvas.page.get_by_role("region", name="Speed up this workflow")
    expect(dialog).to_contain_text(re.compile("Added one node.*high_noise.*, .*low_noise.* and .*vae", re.DOTALL))
    canvas.screenshot("speed_up")
    [node] = nodes_of(canvas.api_prompt(), OPTIMIZE)
    dialog.get_by_role("button", name="WanSprint Optimize").click()
    canvas.page.wait_for_function("id => app.canvas.graph.getNodeById(id)?.selected", arg=(inner := node.split(":")[1]))
    covered = canvas.page.evaluate(
        """id => {
            const ours = app.canvas.graph.getNodeById(id);
            const reaches = (a, b, i) => b.pos[i] < a.pos[i] + a.size[i];
            const meets = (node, i) => reaches(node, ours, i) && reaches(ours, node, i);
            return app.canvas.graph.nodes.filter((node) => node !== ours && meets(node, 0) && meets(node, 1)).length;
        }""",
        inner,
    )
    assert covered == 0
    canvas.change = with_lightx2v
    assert canvas.run().entry["wansprint"]["warnings"] == []
    expect(canvas.box(inner)).to_contain_text(["Balanced: 8-bit weights, compiled"])
    expect(canvas.box(inner)).to_contain_text("LoRA for low noise: tiny_4steps.safetensors at 1")
    expect(canvas.box(inner)).to_contain_text(re.compile("Encoding in node.*Decoding in node", re.DOTALL))
    expect(dialog).to_have_count(0)
    canvas.screenshot("speed_up_run")

    canvas.bypass(node)
    assert canvas.wiring() == wiring(before)
    bypassed = canvas.run()
    canvas.delete(node)
    assert canvas.wiring() == wiring(before)
    assert wiring(bypassed.entry["prompt"][2]) == wiring(with_lightx2v(before))


@in_browser
@pytest.mark.core
def test_a_wire_that_is_refused_leaves_the_workflow_as_it_was(canvas):
    prompt, workflow = open_official(canvas, I2V), canvas.workflow()
    [decoder] = nodes_of(prompt, "VAEDecode")
    canvas.on_node(decoder, "node.onConnectInput = () => false")
    expect(speed_up(canvas).locator(".error")).to_contain_text(re.compile("VAE Decode refused.*as it was"))
    assert canvas.api_prompt() == prompt
    [before], [after] = (each["definitions"]["subgraphs"] for each in (workflow, canvas.workflow()))
    for part in ("nodes", "links"):
        assert sorted(after[part], key=itemgetter("id")) == sorted(before[part], key=itemgetter("id"))
    expect(speed_up(canvas)).to_contain_text("Added one node")


@in_browser
@pytest.mark.core
def test_a_workflow_whose_optimize_lacks_wires_is_mended(canvas):
    open_official(canvas, I2V)
    speed_up(canvas)
    [node] = nodes_of(whole := canvas.api_prompt(), OPTIMIZE)
    canvas.on_node(node, "['model_low', 'vae'].forEach((name) => node.disconnectInput(node.findInputSlot(name)))")
    assert canvas.api_prompt()[node]["inputs"].keys() == {"model", "quality", "strict"}
    expect(speed_up(canvas)).to_contain_text(re.compile("Added 2 missing wires.*low_noise.*vae", re.DOTALL))
    assert canvas.api_prompt() == whole


@in_browser
@pytest.mark.core
def test_loaders_in_a_subgraph_reroutes_and_a_bypassed_optimize(canvas):
    canvas.open(FIRST)
    [node] = nodes_of(load_example(FIRST), OPTIMIZE)
    canvas.page.evaluate("id => { app.graph.getNodeById(id).mode = 4 }", node)
    expect(speed_up(canvas)).to_contain_text(f"#{node} is bypassed")
    canvas.page.evaluate(
        """id => {
            const [graph, fuse] = [app.graph, app.graph.getNodeById(5)];
            graph.remove(graph.getNodeById(id));
            const links = [0, 1].map((slot) => graph.getNodeById(slot + 1).connect(0, fuse, slot));
            graph.createReroute([600, 0], links[0]);
            const { subgraph } = graph.convertToSubgraph(new Set([1, 2].map((loader) => graph.getNodeById(loader))));
            subgraph.createReroute([600, 0], [...subgraph.links.values()].at(-1));
        }""",
        node,
    )
    before = canvas.api_prompt()
    expect(speed_up(canvas)).to_contain_text("Added one node")
    after = canvas.api_prompt()
    [node] = nodes_of(after, OPTIMIZE)
    assert ":" in node and without_optimize(after) == before
    assert [after["5"]["inputs"][f"model_{expert}"] for expert in ("high", "low")] == [[node, 0], [node, 1]]
    canvas.delete(node)
    assert canvas.api_prompt() == before
    assert canvas.page.evaluate("[...app.graph.subgraphs.values()][0].reroutes.size") == 1


def planned(cpu, prompt):
    answer = cpu.request("/wansprint/speed_up", {"prompt": prompt})
    return [{name: each["source"][0] for name, each in node.items()} for node in answer["nodes"]], answer["notes"]


def test_the_file_tells_whether_it_is_wan_and_the_order_which_expert(cpu, models):
    graph = Graph()
    second, first = graph.load("fp16.safetensors", "second"), graph.load("bf16.safetensors", "first")
    assert planned(cpu, cpu.in_stages(graph, [first, second])) == ([{"model": "first", "model_low": "second"}], [])
    (models / "diffusion_models/wan_by_name.safetensors").write_bytes(
        (models / "vae/tiny_vae.safetensors").read_bytes()
    )
    for name, is_wan in (("wan_by_name", False), ("swan lake", False), ("absent_Wan2_2", True)):
        nodes, notes = planned(cpu, cpu.prompt([], model=name))
        assert (len(nodes), "No Wan model" in "".join(notes)) == (is_wan, not is_wan)


def test_it_takes_the_vae_that_decodes_the_video_unless_that_is_sped_up(cpu):
    graph = cpu.prompt([])
    for node in ("stills", "video"):
        vae = graph.add("VAELoader", node, vae_name="tiny_vae.safetensors")
        latent = ["sampler", 0] if node == "video" else graph.add("EmptyLatentImage", width=8, height=8, batch_size=1)
        graph.add("VAEDecode", f"decode {node}", samples=latent, vae=vae)
    assert planned(cpu, graph)[0] == [{"model": "loader", "vae": "video"}]
    graph["decode video"]["inputs"]["vae"] = graph.add("WanSprintVAE", vae=["video", 0])
    assert planned(cpu, graph)[0] == [{"model": "loader"}]


def test_a_missing_wire_is_added_only_where_its_source_is_certain(cpu):
    def answer(*spare):
        graph = Graph()
        graph.optimize(graph.load("wan_high.safetensors"), "optimize")
        for name in spare:
            graph.load(f"{name}.safetensors", f"{name} {len(graph)}")
        found = cpu.request("/wansprint/speed_up", {"prompt": cpu.in_stages(graph, [["optimize", 0], ["optimize", 1]])})
        return [(wire["name"], wire["file"]) for wire in found["wires"]], "\n".join(found["notes"])

    for spare in (["wan_low"], ["wan_low", "wan_low"], ["other_wan_high", "flux", "wan_low"]):
        assert answer(*spare)[0] == [("model_low", "wan_low.safetensors")]
    wires, notes = answer("wan_low", "wan_low_fp8")
    assert wires == [] and mentions(notes, "#optimize", "model_low", "wan_low.safetensors", "wan_low_fp8.safetensors")
    wires, notes = answer()
    assert wires == [] and mentions(notes, "#optimize", "model_low", "its loader")


def test_what_is_sped_up_or_cannot_be_is_left_and_named(cpu):
    for chain, note in (
        ([optimize()], "sped up already"),
        ([quantize(), stock_lora("lightning"), compile_(), attention("auto")], "sped up already"),
        ([stock("MultiGPU_WorkUnits")], "MultiGPU_WorkUnits #"),
    ):
        nodes, [said] = planned(cpu, cpu.prompt(chain))
        assert nodes == [] and note in said
    for step in (compile_(), stock("TorchCompileModel", backend="inductor")):
        assert planned(cpu, cpu.prompt([step]))[0] == [{"model": "loader"}]
    assert "WanVideoWrapper" in planned(cpu, {"1": {"class_type": "WanVideoModelLoader", "inputs": {}}})[1][0]
    with pytest.raises(urllib.error.HTTPError, match="400"):
        planned(cpu, {"nodes": []})


def test_it_goes_after_a_merge_spares_other_users_of_a_loader_and_takes_many_switches(cpu):
    def merge(graph, model):
        return graph.add("ModelMergeSimple", "merge", model1=model, model2=graph.load("low.safetensors"), ratio=0.5)

    def switch(graph, model):
        return graph.add("ComfySwitchNode", switch=True, on_false=model, on_true=stock_lora("lightning")(graph, model))

    assert planned(cpu, cpu.prompt([merge]))[0] == [{"model": "merge"}]
    graph = cpu.prompt([switch] * 40)
    graph.add("ModelSave", "save", model=["loader", 0], filename_prefix="m")
    [node] = cpu.request("/wansprint/speed_up", {"prompt": graph})["nodes"]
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


def test_a_long_chain_of_segments_is_planned_up_to_the_limit(cpu):
    nodes, notes = planned(cpu, chain_of_segments(1400))
    assert nodes == [{"model": f"high {n}", "model_low": f"low {n}", "vae": f"vae {n}"} for n in range(1400)]
    assert notes == []
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        planned(cpu, chain_of_segments(1500))
    assert "10,501 nodes, and WanSprint's limit is 10,000" in refusal.value.read().decode()


@pytest.mark.parametrize("route", ["speed_up", "compare_with_stock"])
@pytest.mark.parametrize("depth", [900, 100_000])
def test_deeply_nested_json_is_refused_as_bad_input(cpu, route, depth):
    nested = "[" * depth + "]" * depth
    body = f'{{"prompt": {{"1": {{"class_type": "WanSprintOptimize", "inputs": {{"model": {nested}}}}}}}}}'
    try:
        status = OPENER.open(f"{cpu.url}/wansprint/{route}", body.encode()).status
    except urllib.error.HTTPError as error:
        status = error.code
        assert json.load(error)["error"]
    assert status == 400 or (depth, status) == (900, 200)
