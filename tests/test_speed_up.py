"""Speed up this workflow from end to end, in a browser and through its route. test_placement.py has the plans."""

import json
import re
import shutil
import urllib.error
from operator import itemgetter

import pytest

pytest.importorskip("playwright")
pytest.importorskip("comfyui_workflow_templates_json")

from canvas import nodes_of, wiring
from official import OPTIMIZE, SIX_FRAMES, check_sped_up, prompt_of, template, without_optimize
from playwright.sync_api import expect
from test_contract import RELEASES

from harness.client import OPENER
from harness.examples import FIRST, load_example
from harness.tiny_files import shrink

I2V = "video_wan2_2_14B_i2v"
in_browser = pytest.mark.usefixtures("no_error_in_our_scripts")


def open_official(canvas, name):
    canvas.load(template(name), name)
    canvas.page.keyboard.press("Escape")  # it offers to download the models
    prompt = canvas.api_prompt()
    if not all(entry.get("class_type") for entry in prompt.values()):
        pytest.skip("this ComfyUI lacks some of its nodes")
    return prompt


def speed_up(canvas):
    canvas.command("WanSprint.SpeedUp")
    return canvas.page.get_by_role("region", name="Speed up this workflow")


def wires_by_class(prompt):
    """Lists the wires without the nodes' ids, since the frontend renumbers those that two subgraphs share."""
    return sorted(
        (prompt[source]["class_type"], slot, prompt[node]["class_type"], name)
        for node, links in wiring(prompt).items()
        for name, (source, slot) in links.items()
    )


@in_browser
@pytest.mark.parametrize("name", [SIX_FRAMES, "video_wan2_2_14B_s2v"])
def test_the_canvas_adds_the_planned_nodes_once_and_one_undo_takes_them_back(canvas, name):
    before = open_official(canvas, name)
    # test_placement.py relies on this conversion.
    assert wires_by_class(prompt_of(template(name))) == wires_by_class(before)
    expect(speed_up(canvas).locator(".result")).to_contain_text("Added")
    after = canvas.api_prompt()
    check_sped_up(name, before, after)

    canvas.panel.get_by_label("Quality").select_option("exact")
    assert {canvas.api_prompt()[node]["inputs"]["quality"] for node in nodes_of(after, OPTIMIZE)} == {"exact"}
    canvas.command("Comfy.Undo")

    expect(speed_up(canvas)).to_contain_text("Nothing was added")
    assert canvas.api_prompt() == after
    canvas.command("Comfy.Undo")
    assert canvas.api_prompt() == before
    expect(speed_up(canvas)).to_contain_text("Added")
    canvas.command("Comfy.Undo")
    expect(canvas.page.get_by_role("region", name="Speed up this workflow")).to_have_count(0)


# Like Anything Everywhere, this feeds empty inputs from some loaders, but only while app.queuePrompt runs.
BROADCASTING = """([ids, throughNode]) => {
    const { graph, queuePrompt, graphToPrompt } = app;
    class Broadcaster extends LGraphNode {
        isVirtualNode = true;
    }
    LiteGraph.registerNodeType("Broadcaster", Broadcaster);
    const sources = ids.map((id) => {
        const loader = graph.getNodeById(id);
        loader.disconnectOutput(0);
        if (!throughNode) return () => [loader, 0];
        const node = graph.add(LiteGraph.createNode("Broadcaster"));
        node.addInput("anything", "*");
        loader.connect(0, node, 0);
        return () => [node.getInputNode(0), node.getInputLink(0).origin_slot];
    });
    let isQueueing = false;
    app.queuePrompt = (...args) => {
        isQueueing = true;
        return queuePrompt.apply(app, args).finally(() => (isQueueing = false));
    };
    app.graphToPrompt = async (...args) => {
        const links = [];
        for (const [source, slot] of isQueueing ? sources.map((find) => find()) : []) {
            for (const node of graph.nodes.filter((node) => node !== source)) {
                const place = node.inputs.findIndex(({ type, link }) => !link && type === source.outputs[slot].type);
                if (place >= 0) links.push(source.connect(slot, node, place));
            }
        }
        return graphToPrompt.apply(app, args).finally(() => links.forEach(({ id }) => graph.removeLink(id)));
    };
    window.uninstall = () => Object.assign(app, { queuePrompt, graphToPrompt });
}"""


@in_browser
@pytest.mark.core
@pytest.mark.parametrize("through_node", [True, False])
def test_both_commands_see_the_wires_that_a_pack_adds_only_when_a_prompt_is_queued(canvas, through_node):
    example = load_example("wan22_i2v_4step")
    canvas.open("wan22_i2v_4step")
    canvas.delete(*nodes_of(example, OPTIMIZE))
    canvas.page.evaluate(BROADCASTING, [[1, 3, 4], through_node])
    try:
        unwired = canvas.api_prompt()
        assert "vae" not in unwired["18"]["inputs"]
        expect(speed_up(canvas)).to_contain_text(re.compile("Added one node.*high_noise_14B.*vae.*umt5", re.DOTALL))
        assert canvas.api_prompt()["15"] == unwired["15"]
        sent = canvas.run().entry["prompt"][2]
        assert wires_by_class(sent) == wires_by_class(shrink(example))
        canvas.command("WanSprint.CompareWithStock")
        expect(canvas.page.get_by_role("region", name="Compare with stock")).to_contain_text("PSNR", timeout=120_000)
    finally:
        canvas.page.evaluate("() => { uninstall() }")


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
    expect(dialog).to_contain_text(re.compile("Added one node.*high_noise.*, .*low_noise.*vae.* and umt5", re.DOTALL))
    expect(dialog).to_contain_text(re.compile("20 steps.*fastest"))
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
    job = canvas.run().entry["wansprint"]
    assert job["warnings"] == []
    for first in (canvas.box(inner).locator(".wansprint-status > *").first, canvas.panel.get_by_role("button").first):
        expect(first).to_have_text(job["summary"])
    expect(canvas.box(inner)).to_contain_text(["Balanced: 8-bit weights, compiled"])
    expect(canvas.box(inner)).to_contain_text("LoRA for low noise: tiny_4steps.safetensors at 1")
    expect(canvas.box(inner)).to_contain_text(re.compile("Encoding in node.*Decoding in node", re.DOTALL))
    expect(dialog).to_have_count(0)
    canvas.screenshot("speed_up_run")

    canvas.bypass(node)
    assert canvas.wiring() == wiring(before)
    bypassed = canvas.run()
    expect(canvas.panel).to_contain_text(re.compile("Without Optimize the job took .* at balanced quality took"))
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
    assert canvas.api_prompt()[node]["inputs"].keys() == {"model", "clip", "quality", "strict"}
    expect(speed_up(canvas)).to_contain_text(re.compile("Added 2 missing wires.*low_noise.*vae", re.DOTALL))
    assert canvas.api_prompt() == whole


@in_browser
@pytest.mark.core
def test_a_released_workflow_gets_its_text_encoder_wired(canvas):
    canvas.load(json.loads(RELEASES[-1].text(f"examples_workflows/{FIRST}.json")), "released")
    expect(speed_up(canvas)).to_contain_text(re.compile("Added one missing wire.*umt5", re.DOTALL))
    assert wiring(canvas.api_prompt()) == wiring(load_example(FIRST))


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


def test_the_route_tells_by_a_files_header_or_else_its_name_whether_it_is_wan(cpu, models):
    shutil.copy(models / "vae/tiny_vae.safetensors", models / "diffusion_models/wan_by_name.safetensors")
    for name, is_wan in (("fp16", True), ("wan_by_name", False), ("swan lake", False), ("absent_Wan2_2", True)):
        answer = cpu.request("/wansprint/speed_up", {"prompt": cpu.prompt([], model=name)})
        assert (len(answer["nodes"]), "No Wan model" in "".join(answer["notes"])) == (is_wan, not is_wan)


def test_the_route_refuses_what_is_no_prompt_with_the_reason(cpu):
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        cpu.request("/wansprint/speed_up", {"prompt": {"nodes": []}})
    assert "API format" in json.load(refusal.value)["error"]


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
