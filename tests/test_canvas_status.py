"""Status in a browser: that it is seen, that it is true, and that it stays with its tab."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

pytest.importorskip("playwright")

from canvas import Canvas, nodes_of
from cases import cases
from playwright.sync_api import expect
from test_contract import CONTRACT

from harness import random_wan
from harness.examples import FIRST, load_example
from harness.tiny_files import shrink, write_start_image

pytestmark = pytest.mark.usefixtures("no_error_in_our_scripts")

[OPTIMIZE], [FUSE] = (nodes_of(load_example(FIRST), f"WanSprint{kind}") for kind in ("Optimize", "Fuse"))
OVERFLOW = "page => Math.max(...[page, ...page.querySelectorAll('table')].map((e) => e.scrollWidth - e.clientWidth))"
IS_BELOW_THE_CANVAS = """() => {
    const [bar, graph] = [".wansprint-job", "#graph-canvas-container"].map((name) => document.querySelector(name));
    const { top, bottom } = bar.getBoundingClientRect();
    return top >= graph.getBoundingClientRect().bottom - 1 && bottom <= innerHeight + 1;
}"""
IS_CUT_OFF = "box => box.firstChild.scrollHeight > box.firstChild.clientHeight + 1"


def changed(canvas, **by_kind):
    """From now on, the nodes whose class ends in a key get those inputs."""

    def change(prompt):
        prompt = shrink(prompt)
        for entry in prompt.values():
            for kind, inputs in by_kind.items():
                entry["inputs"] |= inputs if entry["class_type"].endswith(kind) else {}
        return prompt

    canvas.change = change


ENDLESS = {"KSamplerAdvanced": {"steps": 10_000, "end_at_step": 10_000}}
# It draws a warning.
TOO_STRONG = {"FuseLightx2v": {"lora_high": "lightning.safetensors", "lora_low": "lightning.safetensors"}}


def compiling(models, vue=False):
    """A model whose graphs no other test has compiled, and a LoRA for it that draws a warning."""
    size = replace(random_wan.TINY, feed_forward=256 + 128 * vue, channels=44 + vue, blocks=1)
    name = f"to compile {vue}.safetensors"
    save_file(random_wan.model(size, 0, torch.float16), models / "diffusion_models" / name)
    save_file(random_wan.lightning(size, 0, change=0.1), models / "loras" / name)
    return {"UNETLoader": {"unet_name": name}, "FuseLightx2v": {"lora_high": name, "lora_low": name}}


@pytest.mark.compiles
@pytest.mark.parametrize("vue", cases({"litegraph": False, "vue": True}, in_ci=["litegraph"]))
def test_warnings_and_progress_from_nested_subgraphs_show_at_the_top_and_lead_to_their_node(canvas, models, vue):
    canvas.set("Comfy.VueNodes.Enabled", vue)
    canvas.open(FIRST)
    for _ in range(2):
        canvas.page.evaluate(
            """() => {
                const nodes = app.graph.nodes.filter((node) => node.isSubgraphNode() || /^WanSprint/.test(node.type));
                app.graph.convertToSubgraph(new Set(nodes));
            }"""
        )
    prompt = canvas.api_prompt()
    [fuse], [optimize] = (nodes_of(prompt, f"WanSprint{kind}") for kind in ("Fuse", "Optimize"))
    canvas.look_at(host := fuse.split(":")[0])
    size = canvas.page.evaluate("id => [...app.graph.getNodeById(id).size]", host)
    changed(canvas, **compiling(models, vue))
    prompt_id, above = canvas.start(), canvas.page.locator(".wansprint-subgraphs > :visible")
    for place in (above, canvas.panel):
        expect(place.locator(".progress")).to_contain_text(re.compile(r"Compiling, [1-9]\d* s"))
        expect(place.locator(".warning")).to_contain_text("want strength 1.0")
        expect(place.locator(".warning")).to_be_in_viewport(ratio=1)
        assert place.locator(".warning").evaluate("text => text.scrollHeight <= text.clientHeight")
    canvas.screenshot("subgraph" + "_vue" * vue)
    assert canvas.page.evaluate("id => [...app.graph.getNodeById(id).size]", host) == size

    above.locator(".progress").click()
    inner = optimize.split(":")[-1]
    canvas.page.wait_for_function("id => app.canvas.graph.getNodeById(id)?.selected", arg=inner)
    expect(canvas.box(inner).locator(".progress")).to_be_in_viewport(ratio=1)
    expect(above.locator(".warning:visible")).to_have_count(0)
    canvas.server.request("/interrupt", {})
    canvas.server.wait(prompt_id)
    expect(canvas.panel).to_contain_text("The job was cancelled")
    expect(canvas.page.locator(":is(.wansprint-box, .wansprint-notices) .progress")).to_have_count(0)

    canvas.page.evaluate("app.canvas.setGraph(app.graph)")
    canvas.panel.locator(".warning").click()
    canvas.page.wait_for_function("id => app.canvas.graph.getNodeById(id)?.selected", arg=fuse.split(":")[-1])
    expect(canvas.box(fuse.split(":")[-1]).locator(".warning")).to_be_in_viewport(ratio=1)
    canvas.screenshot("subgraph_inside" + "_vue" * vue)
    canvas.set("Comfy.VueNodes.Enabled", False)


def test_the_cause_of_a_failure_takes_the_place_of_the_earlier_text(canvas, models):
    (models / "loras/half.safetensors").write_bytes((models / "loras/lightning.safetensors").read_bytes()[:9000])
    canvas.open("wan22_bake")
    canvas.look_at("3", "4", "6")
    canvas.run()
    expect(canvas.box("3")).to_contain_text("layers changed")
    expect(canvas.box("6")).to_contain_text("Saved")
    for kind, inputs, nodes, cause in (
        ("FuseLightx2v", {"lora_low": "half.safetensors"}, "3", "half.safetensors is cut off"),
        ("Quantize", {"keep_blocks": "99"}, "45", "'99' is not among"),
        ("Save", {"filename_prefix": "../out"}, "67", "must stay inside the output folder"),
    ):
        changed(canvas, **{kind: inputs})
        node = canvas.run("execution_error").events["execution_error"]["node_id"]
        assert node in nodes
        expect(canvas.box(node).locator(".wansprint-status > *")).to_have_text([re.compile(cause)])
        expect(canvas.panel).to_contain_text("The job failed")
        expect(canvas.panel.locator(".error")).to_contain_text(cause)
        expect(canvas.box("6")).not_to_contain_text("Saved")
    canvas.screenshot("failure")

    changed(canvas, FuseLightx2v={"lora_low": "gone.safetensors"})
    canvas.page.get_by_test_id("queue-button").click()
    expect(canvas.box("3").locator(".wansprint-status > *")).to_have_text([re.compile("'gone.safetensors' not in")])
    expect(canvas.box(node)).not_to_contain_text(cause)


def test_what_still_holds_stays_and_a_bypassed_node_says_nothing(canvas):
    canvas.open(FIRST)
    canvas.look_at(OPTIMIZE, FUSE)
    changed(canvas, KSamplerAdvanced={"noise_seed": 5}, **TOO_STRONG)
    canvas.run()
    box = canvas.box(FUSE)
    canvas.page.evaluate("app.graph.getNodeById(16).widgets[0].value = 6")  # the low-noise expert's shift
    assert "15" in canvas.run().events["execution_cached"]["nodes"]
    expect(box.locator(".earlier ~ div")).to_contain_text(["High noise: lightning"])
    expect(box.locator(".wansprint-status > *")).to_contain_text(["want strength 1.0", "Low noise", "earlier run"])
    canvas.screenshot("earlier_run")

    canvas.page.evaluate("id => app.canvas.selectNode(app.graph.getNodeById(id))", OPTIMIZE)
    canvas.command("Comfy.Canvas.ToggleSelectedNodes.Bypass")
    canvas.page.mouse.click(1400, 750)
    expect(canvas.box(OPTIMIZE).locator(".wansprint-status")).to_be_empty()
    assert OPTIMIZE not in canvas.run().entry["wansprint"]["nodes"]
    expect(box).to_contain_text("High noise: lightning")


@pytest.mark.core
@pytest.mark.parametrize("is_promoted", [False, True])
def test_the_bar_starts_with_one_sentence_and_sets_the_quality_inside_a_subgraph(canvas, is_promoted):
    canvas.open(FIRST)
    canvas.page.evaluate("id => { app.graph.convertToSubgraph(new Set([app.graph.getNodeById(id)])) }", OPTIMIZE)
    [node] = nodes_of(canvas.api_prompt(), "WanSprintOptimize")
    if is_promoted:
        canvas.on_node(node, "node.graph.addInput('mine', 'COMBO').connect(node.inputs.find((i) => i.widget), node)")
    changed(canvas, KSamplerAdvanced={"noise_seed": 70 + is_promoted})
    job = canvas.run().entry["wansprint"]
    sentence = canvas.panel.get_by_role("button", name="the job took")
    expect(sentence).to_have_text(job["summary"])
    if sentence.get_attribute("aria-expanded") == "true":  # Another test has unfolded it.
        sentence.click()
    expect(canvas.panel.locator("table:visible")).to_have_count(0)
    canvas.page.wait_for_function(IS_BELOW_THE_CANVAS)  # An older frontend resizes that for a moment, to add a video.

    canvas.panel.get_by_label("Quality").select_option("exact")
    assert canvas.api_prompt()[node]["inputs"]["quality"] == "exact"
    expect(sentence).to_have_text(re.compile("^Exact gains the least.* Earlier: At balanced quality"))
    sentence.click()
    expect(canvas.panel.locator(".wansprint-qualities > *")).to_contain_text(["Exact", "Balanced", "Fastest"])
    expect(canvas.panel).to_contain_text(f"What would help most: {job['advice']['text']}")
    canvas.panel.get_by_role("button", name="Decoding").click()
    canvas.page.wait_for_function("app.graph.getNodeById(18).selected")
    canvas.panel.locator("summary").evaluate("summary => { summary.parentElement.open = true }")
    canvas.panel.get_by_role("button", name=f"WanSprint Optimize #{node}").click()
    box = canvas.box(node.split(":")[1])
    expect(box.locator(".wansprint-status > *")).to_contain_text(["Exact gains", "earlier run", job["summary"]])
    canvas.screenshot("other_quality")
    canvas.command("Comfy.Undo")
    expect(sentence).to_have_text(job["summary"])
    sentence.click()


def test_a_queued_job_shows_no_result_and_a_deleted_node_no_warning(canvas):
    canvas.open(FIRST)
    changed(canvas, **TOO_STRONG)
    summary = canvas.run().entry["wansprint"]["summary"]
    expect(canvas.panel.locator(".warning")).to_contain_text("want strength 1.0")
    changed(canvas, **ENDLESS)
    other = canvas.server.queue(canvas.change(load_example(FIRST)))
    try:
        waiting = canvas.start()
        expect(canvas.panel).to_contain_text("The job is waiting in the queue.")
        expect(canvas.panel.locator(".warning, td")).to_have_count(0)
        expect(canvas.box(OPTIMIZE).locator(".earlier ~ .summary")).to_have_text(summary)
        canvas.server.request("/queue", {"delete": [waiting]})
        expect(canvas.panel).to_contain_text(summary)
    finally:
        canvas.server.request("/queue", {"clear": True})
        canvas.server.request("/interrupt", {})
    canvas.server.wait(other)

    expect(canvas.panel.locator(".warning")).to_have_count(1)
    canvas.delete(FUSE)
    expect(canvas.panel.locator(".warning")).to_have_count(0)


@pytest.mark.core
def test_two_tabs_of_one_workflow_each_keep_their_own_status_and_panel(canvas):
    canvas.open(FIRST)
    workflow = canvas.workflow()
    canvas.load(workflow, "first")
    canvas.run()
    canvas.load(workflow, "second")  # as from one of its videos. Older frontends keep its id
    canvas.look_at(FUSE)
    expect(canvas.panel).not_to_contain_text("took")
    expect(canvas.box(FUSE).locator(".wansprint-status")).to_be_empty()

    changed(canvas, **ENDLESS, **TOO_STRONG)
    prompt_id = canvas.start()
    expect(canvas.panel).to_contain_text("The job is running")
    canvas.switch_to("first")
    canvas.look_at(FUSE)
    canvas.server.request("/interrupt", {})
    canvas.server.wait(prompt_id)
    expect(canvas.box(FUSE)).to_contain_text("tiny_lightx2v.safetensors at 3")
    expect(canvas.panel).to_contain_text("job took")
    expect(canvas.page.locator(":is(.wansprint-box, .wansprint-notices) .warning")).to_have_count(0)
    canvas.switch_to("second")
    expect(canvas.box(FUSE)).to_contain_text("lightning.safetensors at 3")
    expect(canvas.panel).to_contain_text("cancelled")


def test_the_panel_stays_clear_of_the_console(canvas):
    canvas.command("WanSprint.ShowTimes")
    canvas.command("Workspace.ToggleBottomPanel")
    expect(console := canvas.page.locator(".bottom-panel")).to_be_visible()
    place = canvas.panel.bounding_box()
    assert place["y"] >= console.bounding_box()["y"] + console.bounding_box()["height"] - 1
    canvas.screenshot("console")
    canvas.command("Workspace.ToggleBottomPanel")
    canvas.panel.get_by_role("button", name="Close").click()


@pytest.mark.long
def test_a_restart_of_the_server_ends_the_progress_and_marks_the_text(canvas, models, restart, copied_cache):
    with (server := restart(copied_cache())):
        write_start_image(server.base / "input")
        other = Canvas(canvas.page.context.browser, server, canvas.screenshots)
        other.open(FIRST)
        changed(other, **compiling(models))
        other.start()
        expect(other.box(OPTIMIZE).locator(".progress")).to_contain_text("Compiling")
    expect(other.panel).to_contain_text("no connection to the server")
    with server:
        expect(other.panel).to_contain_text("The server restarted")
        expect(other.page.locator(":is(.wansprint-box, .wansprint-notices) .progress")).to_have_count(0)
        expect(other.box(FUSE).locator(".earlier ~ div")).to_contain_text(["High noise"])
        other.screenshot("restart")
    other.page.close()


def test_a_job_that_ends_while_the_connection_is_lost_is_shown_afterwards(canvas):
    canvas.open(FIRST)
    changed(canvas, **ENDLESS, **TOO_STRONG)
    prompt_id = canvas.start()
    expect(canvas.panel).to_contain_text("The job is running")
    canvas.page.evaluate("app.api.socket.close()")
    canvas.server.request("/interrupt", {})
    canvas.server.wait(prompt_id)
    expect(canvas.panel).to_contain_text("The job was cancelled")


def test_a_new_node_has_room_for_all_its_text(canvas):
    canvas.open("wan22_i2v_separate_nodes")
    ours = nodes_of(load_example("wan22_i2v_separate_nodes"), "WanSprint")
    ours += canvas.page.evaluate(
        """ids => {
            const [optimize, doctor] = ["Optimize", "Doctor"].map((kind) => LiteGraph.createNode(`WanSprint${kind}`));
            const nodes = ids.map((id) => app.graph.getNodeById(id));
            for (const node of nodes) node.setSize(LiteGraph.createNode(node.type).size);
            [optimize, doctor].forEach((node, i) => app.graph.add(Object.assign(node, { pos: [600 * i, 1100] })));
            [0, 1].forEach((slot) => app.graph.getNodeById(slot + 1).connect(0, optimize, slot));
            [0, 1].forEach((slot) => optimize.connect(slot, app.graph.getNodeById(5), slot));
            optimize.connect(0, doctor, 0);
            return [`${optimize.id}`, `${doctor.id}`];
        }""",
        ours,
    )
    changed(canvas, FuseLightx2v={"strength_high": 3.0})
    result = canvas.run()
    # The Doctor's report grows with the machine, and has its advice at the top.
    assert result.text(ours.pop()).startswith("Next step")
    for node in ours:
        canvas.look_at(node)
        expect(canvas.box(node)).to_contain_text(result.text(node).splitlines()[-1])
        expect(canvas.box(node)).to_be_visible()
        canvas.screenshot(f"new_{node}")
        assert not canvas.box(node).evaluate(IS_CUT_OFF), node


def test_every_help_page_fits_its_panel(canvas):
    canvas.command("Comfy.NewBlankWorkflow")
    too_wide = {}
    for kind in CONTRACT:
        canvas.page.evaluate(
            """kind => {
                app.graph.clear();
                app.canvas.selectNode(app.graph.add(Object.assign(LiteGraph.createNode(kind), { pos: [300, 300] })));
            }""",
            kind,
        )
        if not (tab := canvas.page.get_by_role("tab", name="Info")).is_visible():
            canvas.page.get_by_role("button", name="Toggle properties panel").click()
        if kind == "WanSprintOptimize":
            canvas.page.get_by_role("tab", name="Parameters").click()
            inputs = canvas.page.get_by_test_id("properties-panel")
            expect(inputs.get_by_text("quality", exact=True).first).to_be_visible()
            expect(inputs.get_by_text("status", exact=True)).to_have_count(0)
        tab.click()
        title = canvas.server.request(f"/object_info/{kind}")[kind]["display_name"]
        expect(heading := canvas.page.get_by_role("heading", name=title, level=1, exact=True)).to_be_visible()
        page = heading.locator("..")
        too_wide[kind] = page.evaluate(OVERFLOW)
        canvas.screenshot(f"help_{kind}")
    canvas.page.get_by_role("button", name="Toggle properties panel").click()
    assert {kind: pixels for kind, pixels in too_wide.items() if pixels > 1} == {}
