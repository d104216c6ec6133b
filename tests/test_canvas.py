"""The nodes in a browser. With --full, screenshots go to .dev/screenshots."""

import re
import shutil

import pytest

pytest.importorskip("playwright")

from canvas import nodes_of
from cases import cases
from playwright.sync_api import expect
from test_contract import CONTRACT
from test_examples import NAMES

from harness.environment import ROOT
from harness.examples import FIRST, load_example
from harness.server import PACK_FOLDER
from harness.small_wan import job
from harness.small_wan.scenes import Clip, Scene
from harness.tiny_files import shrink

TITLES = dict(re.findall(r'(wan22_\w+): "(.+)"', (ROOT / "web/examples.js").read_text(encoding="utf-8")))
CONTRAST = """element => {
    const luminance = (colour) => {
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.fillStyle = colour;
        context.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((value) => (value / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    let behind = element;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const ratio = luminance(getComputedStyle(element).color) / luminance(getComputedStyle(behind).backgroundColor);
    return Math.max(ratio, 1 / ratio);
}"""


pytestmark = pytest.mark.usefixtures("no_error_in_our_scripts")


def column(table, number):
    return table.locator(f"tbody td:nth-child({number})").all_text_contents()


def test_each_node_is_found_in_the_search_box(canvas):
    canvas.command("Comfy.NewBlankWorkflow")
    for kind in CONTRACT:
        info = canvas.server.request(f"/object_info/{kind}")[kind]
        if info["dev_only"]:  # Compare with stock adds it by itself
            continue
        canvas.add_by_search(info["display_name"])
        [node] = canvas.workflow()["nodes"]
        [entry] = canvas.api_prompt().values()
        assert node["type"] == kind
        assert "status" not in entry["inputs"]
        assert [value for value in node.get("widgets_values", ()) if value is not None] == [*entry["inputs"].values()]
        assert "undefined" not in map(str, canvas.page.evaluate("app.graph.nodes[0].widgets.map((w) => `${w.value}`)"))
        canvas.screenshot(kind)
        for name, (options, *more) in {**info["input"]["required"], **info["input"].get("optional", {})}.items():
            if options == "COMBO" and more[0]["options"]:
                assert entry["inputs"][name] in more[0]["options"]
        canvas.page.evaluate("app.graph.remove(app.graph.nodes[0])")


def as_exported(canvas):
    """Returns the API prompt without the input that Save Video gains in ComfyUI 0.33."""
    prompt = canvas.api_prompt()
    for node in prompt.values():
        node["inputs"].pop("format.codec", None)
    return prompt


@pytest.mark.parametrize("name", NAMES)
def test_an_example_gives_its_api_prompt(canvas, name):
    canvas.open(name)
    assert canvas.page.evaluate("app.graph.nodes.filter((n) => !LiteGraph.registered_node_types[n.type]).length") == 0
    assert as_exported(canvas) == load_example(name)
    assert "wansprint_view" not in canvas.workflow()["extra"]


@pytest.mark.parametrize("name", cases(NAMES, in_ci=[FIRST]))
def test_an_example_opens_from_the_templates_gives_its_api_prompt_runs_and_shows_what_happened(canvas, name):
    prompt = load_example(name)
    ours = nodes_of(prompt, "WanSprint")
    with canvas.on_a_laptop():
        canvas.open_template(TITLES[name])
        assert as_exported(canvas) == prompt
        before = canvas.workflow()
        result = canvas.run()
        assert not canvas.page.evaluate("app.canvas.low_quality")
        expect(canvas.page.locator(".comfy-markdown h2")).to_be_in_viewport(ratio=0.99)
        expect(canvas.panel).to_contain_text(result.entry["wansprint"]["summary"])
        if nodes_of(prompt, "SaveVideo"):
            shown = ".wansprint-player" if nodes_of(prompt, "WanSprintCompare") else ".dom-widget video"
            expect(canvas.page.locator(shown)).to_be_in_viewport(ratio=0.99)
        canvas.screenshot(f"{name}_as_opened")
    for node in ours:
        canvas.look_at(node)
        for line in result.text(node).splitlines():
            expect(canvas.box(node)).to_contain_text(line)
    # Of two equal nodes, such as Load Image with one file, only one runs.
    timed = [row["node"] for row in result.entry["wansprint"]["times"]]
    assert {prompt[node]["class_type"] for node in prompt.keys() - timed} <= {"LoadImage"}
    titles = [f"{prompt[node]['_meta']['title']} #{node}" for node in timed]
    expect(canvas.panel.locator("details tbody tr")).to_have_count(len(titles))
    assert sorted(column(canvas.panel.locator("details"), 1)) == sorted(titles)
    assert [node for node in canvas.workflow()["nodes"] if str(node["id"]) in ours] == [
        node for node in before["nodes"] if str(node["id"]) in ours
    ]
    canvas.look_at(*ours)
    canvas.screenshot(name)


def test_every_example_has_a_card_with_a_title_and_its_own_picture(canvas):
    assert sorted(TITLES) == NAMES
    canvas.command("Comfy.BrowseTemplates")
    dialog = canvas.page.get_by_role("dialog")
    dialog.get_by_text(PACK_FOLDER, exact=True).first.click()
    cards = dialog.get_by_test_id(re.compile("^template-workflow-(?!content)"))
    expect(cards).to_contain_text(["Image to video in 4 steps", *list(TITLES.values())[1:]])
    expect(cards.first.locator("img").first).to_have_js_property("naturalWidth", 400)
    canvas.screenshot("templates")
    canvas.page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)


def test_the_doctors_report_is_copied_whole(canvas):
    canvas.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    canvas.open("wan22_i2v_12gb")
    [node] = nodes_of(load_example("wan22_i2v_12gb"), "WanSprintDoctor")
    canvas.look_at(node)
    report = canvas.run().text(node)
    expect(canvas.box(node)).to_contain_text(report.splitlines()[-1])
    canvas.box(node).get_by_role("button", name="Copy the report").click()
    assert canvas.page.evaluate("navigator.clipboard.readText()") == report
    # Its tables are aligned with spaces.
    expect(canvas.box(node).locator(".wansprint-status")).to_have_css("font-family", "monospace")


@pytest.mark.long
@pytest.mark.parametrize("vue", [False, True], ids=["litegraph", "vue"])
def test_the_table_sorts_and_all_is_readable_in_both_themes(canvas, vue):
    canvas.set("Comfy.VueNodes.Enabled", vue)
    canvas.open("wan22_profile")
    [optimize] = nodes_of(load_example("wan22_profile"), "WanSprintOptimize")
    canvas.look_at(optimize, "6", "7")
    before = next(node for node in canvas.workflow()["nodes"] if node["id"] == 6)
    canvas.server.forget()
    canvas.run()
    canvas.unfold()
    box = canvas.box("6")
    expect(box.get_by_label("Size")).to_contain_text("96×64×9")
    expect(box.locator("tbody tr")).to_have_count(17)
    shares = [float(text[:-1]) for text in column(box, 4)]
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(100, abs=1)
    for palette in ("light", "dark"):
        canvas.set("Comfy.ColorPalette", palette)
        canvas.screenshot(f"profile_{palette}" + "_vue" * vue)
        texts = [box.locator(kind).first for kind in (".info", ".warning", "td", "select")]
        for text in (*texts, canvas.box(optimize).locator(".summary"), canvas.panel.locator("td").first):
            expect(text).to_be_in_viewport()
            assert text.evaluate(CONTRAST) > 4.5
    expect(box.locator(".wansprint-status > :first-child.warning")).to_contain_text("Profiled on the CPU")

    box.get_by_role("button", name="Name").click()
    assert column(box, 1) == sorted(column(box, 1), key=str.lower)
    for descending in (True, False):
        box.get_by_role("button", name="GB/s").click()
        rates = list(map(float, column(box, 6)))
        assert rates == sorted(rates, reverse=descending)
    box.get_by_label("Detail").select_option("nodes")
    expect(box).to_contain_text("INT8 product, in 6 parts (×6)")
    box.locator("tbody tr").first.click()
    canvas.page.mouse.wheel(0, 2000)
    expect(box.locator("tbody tr").last).to_be_in_viewport()
    assert next(node for node in canvas.workflow()["nodes"] if node["id"] == 6) == before
    canvas.set("Comfy.VueNodes.Enabled", False)


def test_markup_in_a_file_name_or_a_title_stays_text(canvas, models):
    name = "<img src=x onerror=window.hit=1><b>bold.safetensors"
    shutil.copy(models / "loras/tiny_4steps.safetensors", models / "loras" / name)

    def with_that_file(prompt):
        prompt = shrink(prompt)
        prompt["2"]["inputs"]["lora_name"] = prompt["2"]["_meta"]["title"] = name
        return {node: entry for node, entry in prompt.items() if node not in ("7", "9", "10")}

    canvas.open("wan22_profile")
    canvas.look_at("2")
    canvas.change = with_that_file
    canvas.run()
    for place in (canvas.box("2"), canvas.panel):
        expect(place).to_contain_text(name)
        expect(place.locator("img, b")).to_have_count(0)
    assert canvas.page.evaluate("window.hit") is None


def test_the_panel_closes_can_be_turned_off_and_comes_back_by_its_command(canvas):
    canvas.open("wan22_bake")
    canvas.run()
    canvas.panel.get_by_role("button", name="Close").click()
    canvas.set("WanSprint.Job.ShowTimes", False)
    canvas.run()
    canvas.page.wait_for_timeout(500)
    expect(canvas.panel).to_have_count(0)
    canvas.command("WanSprint.ShowTimes")
    expect(canvas.panel).to_contain_text("cached")
    canvas.set("WanSprint.Job.ShowTimes", True)


SCENE = Scene(0, Clip(192, 128, 9))
# The sum of each colour in the player's left and right half.
HALVES = """picture => [0, picture.width / 2].map((left) => {
    const { data } = picture.getContext("2d").getImageData(left + 4, 0, picture.width / 2 - 8, picture.height);
    return [0, 1, 2].map((colour) => data.reduce((sum, value, i) => sum + value * (i % 4 === colour), 0));
})"""


def use_small_wan(canvas, change=lambda prompt: prompt):
    job.write_start_image(SCENE, canvas.server.base / "input")
    canvas.change = lambda prompt: change(job.on_small_wan(prompt, SCENE))


def is_evening(player):
    """Tells whether the player shows evening light on its left and on its right."""
    return [red > 1.2 * green for red, green, _ in player.locator("canvas").evaluate(HALVES)]


def expect_evening(player, halves):
    """The picture may follow the frame's number by a moment."""
    for _ in range(100):
        player.page.wait_for_timeout(300)
        if is_evening(player) == halves:
            break
    assert is_evening(player) == halves


def compare_with_stock(canvas):
    canvas.command("WanSprint.CompareWithStock")
    return canvas.page.get_by_role("region", name="Compare with stock")


@pytest.mark.long
@pytest.mark.parametrize("vue", [False, True], ids=["litegraph", "vue"])
def test_the_compare_node_shows_its_verdict_and_a_player_whose_wipe_moves(canvas, vue):
    def without_loras_on_stock(prompt):
        for node in ("22", "23"):
            prompt[node]["inputs"]["strength_model"] = 0
        return prompt

    canvas.set("Comfy.VueNodes.Enabled", vue)
    canvas.open("wan22_i2v_stock_vs_wansprint")
    use_small_wan(canvas, without_loras_on_stock)
    canvas.look_at("34")
    [before] = (node for node in canvas.workflow()["nodes"] if node["id"] == 34)
    [figures] = canvas.run().output("34")["comparison"]
    box = canvas.box("34")
    expect(box.locator(".warning")).to_have_text(re.compile("differ"))
    expect(box).to_contain_text(f"PSNR {figures['psnr']:.1f} dB")
    expect(box.locator("output")).to_have_text(str(figures["worst_frame"]))
    expect_evening(box, [False, True])
    canvas.screenshot("compare_node" + "_vue" * vue)

    place = box.locator("canvas").bounding_box()
    for end, seen in ((place["x"] - 20, [True, True]), (place["x"] + place["width"] + 20, [False, False])):
        canvas.page.mouse.move(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
        canvas.page.mouse.down()
        canvas.page.mouse.move(end, place["y"] + place["height"] / 2, steps=2)
        canvas.page.mouse.up()
        assert is_evening(box) == seen
    box.get_by_label("View").select_option("both")
    assert is_evening(box) == [False, True]
    box.get_by_label("Frame").fill("0")
    box.get_by_role("button", name="Play").click()
    expect(box.locator("output")).not_to_have_text("0")
    box.get_by_role("button", name="Worst frame").click()
    expect(box.get_by_role("button", name="Play")).to_be_visible()
    expect(box.locator("output")).to_have_text(str(figures["worst_frame"]))
    assert before in canvas.workflow()["nodes"]
    canvas.set("Comfy.VueNodes.Enabled", False)


@pytest.mark.parametrize("depth", cases({"plain": 0, "in subgraphs": 2}, in_ci=["in subgraphs"]))
def test_compare_with_stock_shows_both_videos_and_the_speed_and_leaves_the_graph_alone(canvas, depth):
    canvas.open(FIRST)
    use_small_wan(canvas)
    for _ in range(depth):
        canvas.page.evaluate(
            """() => {
                const kept = ["LoadImage", "MarkdownNote", "SaveVideo"];
                app.graph.convertToSubgraph(new Set(app.graph.nodes.filter((node) => !kept.includes(node.type))));
            }"""
        )
    prompt = canvas.api_prompt()  # first, since it numbers the nodes of a new subgraph in their order
    before, saved = canvas.workflow(), list(canvas.server.base.glob("output/**/*"))
    assert {node.count(":") for node in nodes_of(prompt, "WanSprint")} == {depth}
    dialog = compare_with_stock(canvas)
    expect(dialog).to_contain_text("The same to the eye.", timeout=300_000)
    expect(dialog.locator("header")).to_contain_text(f"{FIRST}, at balanced quality")
    expect(dialog).to_contain_text("Another seed changes the video")
    with canvas.on_a_laptop():
        for control in ("Close", "Play", "Worst frame"):
            expect(dialog.get_by_role("button", name=control)).to_be_in_viewport(ratio=0.99)
    [entry] = canvas.server.request("/history?max_items=1").values()
    speed, ran = entry["wansprint"]["against_stock"], entry["prompt"][2]
    expect(dialog).to_contain_text(speed["text"])
    assert re.match(r"The whole job (is|shows).* Sampling (is|shows)", speed["text"])
    on_stock = dict(zip(column(dialog, 1), column(dialog, 2), strict=True))
    assert {"Decoding", "WanImageToVideo", "Loading and compiling, not counted"} < on_stock.keys()
    for row, key in (("Sampling", "sampling_s"), ("The whole job, without saving", "job_s")):
        assert float(on_stock[row]) == pytest.approx(speed["stock"][key], rel=0.01, abs=0.001)
    assert float(re.search(r"PSNR ([\d.]+) dB", dialog.inner_text())[1]) > 42
    # Our side has really been rounded. How little that costs the picture varies with the CPU.
    checks = [check for node in entry["wansprint"]["nodes"].values() for check in node.get("blocks", ())]
    assert len(checks) == 4 and all(min(check["errors"].values()) > 0.005 for check in checks)
    expect(dialog.locator("output")).to_have_text(re.compile(r"\d"))
    canvas.screenshot("compare_with_stock")
    dialog.get_by_label("View").select_option("both")
    for frame, evening in ((0, False), (8, True), (8, True)):
        dialog.get_by_label("Frame").fill(str(frame))
        expect(dialog.locator("output")).to_have_text(str(frame))
        expect_evening(dialog, [evening] * 2)

    def seeds(prompt):
        return sorted(prompt[node]["inputs"]["noise_seed"] for node in nodes_of(prompt, "KSampler"))

    assert seeds({node: ran[node] for node in ran if not node.startswith("seed_")}) == sorted(2 * seeds(prompt))
    assert canvas.workflow() == before
    assert canvas.api_prompt() == prompt
    assert list(canvas.server.base.glob("output/**/*")) == saved
    dialog.get_by_role("button", name="Close").click()
    expect(dialog).to_have_count(0)


def test_a_comparison_shows_its_warnings_stays_in_its_tab_and_hides_no_later_error(canvas):
    def with_a_lora_twice(prompt):
        prompt["26"]["inputs"]["model"] = ["25", 0]
        return prompt

    canvas.open("wan22_bake")
    canvas.open("wan22_i2v_4step")
    use_small_wan(canvas, with_a_lora_twice)
    dialog = compare_with_stock(canvas)
    expect(dialog.get_by_role("button", name="Play")).to_be_visible(timeout=300_000)
    expect(dialog.locator(".wansprint-notices .warning")).to_contain_text([re.compile("Optimize: .*twice")])
    canvas.screenshot("compare_with_warning")
    canvas.switch_to("wan22_bake")
    expect(dialog).to_have_count(0)
    canvas.switch_to("wan22_i2v_4step")
    expect(dialog).to_contain_text("PSNR")

    canvas.change = lambda prompt: shrink(prompt) | {"24": {**prompt["24"], "inputs": {"model": ["1", 0]}}}
    canvas.run("execution_error")
    error = canvas.panel.locator(".error")
    expect(error).to_contain_text("nothing is wired")
    assert error.bounding_box()["y"] > sum(dialog.bounding_box()[key] for key in ("y", "height"))


def test_a_cancelled_comparison_leaves_nothing_queued_and_spares_other_prompts(canvas):
    def endless(prompt):
        prompt = job.on_small_wan(prompt, SCENE)
        for node in nodes_of(prompt, "KSampler"):
            prompt[node]["inputs"] |= {"steps": 10_000, "end_at_step": 10_000}
        return prompt

    def queued():
        return [item[1] for items in canvas.server.request("/queue").values() for item in items]

    def cancel(dialog):
        dialog.get_by_role("button", name="Cancel").click()
        expect(dialog).to_contain_text("Cancelled. Nothing is left in the queue.")

    canvas.open(FIRST)
    use_small_wan(canvas, endless)
    dialog = compare_with_stock(canvas)
    expect(dialog).to_contain_text("Running Sampler (high noise)", timeout=120_000)
    compare_with_stock(canvas)
    assert len(queued()) == 1
    cancel(dialog)
    assert queued() == []

    other = canvas.server.queue(endless(load_example(FIRST)))
    with canvas.page.expect_response("**/api/prompt"):
        compare_with_stock(canvas)
    assert len(queued()) == 2
    cancel(dialog)
    assert queued() == [other]

    with canvas.page.expect_response("**/api/prompt"):
        compare_with_stock(canvas)
    canvas.server.request("/queue", {"clear": True})  # as ComfyUI's own button does
    expect(dialog).to_contain_text("Cancelled.")
    canvas.server.request("/interrupt", {})
    canvas.server.wait(other)
    dialog.get_by_role("button", name="Close").click()


def test_the_canvas_menu_has_the_command_and_it_says_why_it_cannot_compare(canvas):
    canvas.command("Comfy.NewBlankWorkflow")
    canvas.page.mouse.click(200, 150, button="right")  # clear of what newer frontends offer on an empty canvas
    canvas.page.get_by_role("menuitem", name="Compare with stock").click()
    dialog = canvas.page.get_by_role("region", name="Compare with stock")
    expect(dialog.locator(".error")).to_contain_text("no active WanSprint speed-up")

    def with_missing_file(prompt):
        prompt["1"]["inputs"]["unet_name"] = "<b>gone.safetensors"
        return prompt

    canvas.open(FIRST)
    use_small_wan(canvas, with_missing_file)
    expect(compare_with_stock(canvas).locator(".error")).to_contain_text("'<b>gone.safetensors' not in")

    canvas.page.route("**/api/wansprint/*", lambda route: route.abort(), times=2)
    expect(compare_with_stock(canvas).locator(".error")).to_contain_text("server does not answer")
    canvas.command("WanSprint.SpeedUp")
    expect(canvas.page.get_by_role("region", name="Speed up")).to_contain_text("server does not answer")


@pytest.mark.long
def test_a_workflow_saved_after_a_run_reloads_with_the_same_prompt_and_none_of_the_text(canvas):
    canvas.open(FIRST)
    canvas.run()
    prompt = canvas.api_prompt()  # with the seed for the next run
    canvas.page.evaluate("() => { app.extensionManager.command.execute('Comfy.SaveWorkflowAs') }")
    name = canvas.page.get_by_role("dialog").get_by_role("textbox")
    name.fill("mine")
    with canvas.page.expect_response(
        lambda response: "mine.json" in response.url and response.request.method == "POST"
    ):
        name.press("Enter")
    saved = canvas.server.base / "user/default/workflows/mine.json"
    assert "8-bit weights" not in saved.read_text(encoding="utf-8")
    canvas.reload()
    canvas.command("Comfy.NewBlankWorkflow")
    canvas.page.set_input_files("#comfy-file-input", saved)
    canvas.page.wait_for_function("app.graph.nodes.length > 0")
    assert canvas.api_prompt() == prompt
