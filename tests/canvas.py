"""ComfyUI's real frontend in Chromium, used as a person uses it."""

import json
import shutil
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.environment import DEV
from harness.examples import EXAMPLES
from harness.server import PACK_FOLDER
from harness.tiny_files import shrink

SCREENSHOTS = DEV / "screenshots"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# With no card, Chromium emulates one, and that costs several times as much as drawing without.
NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False}
SETTINGS |= {"Comfy.VersionCompatibility.DisableWarnings": True}
SETTINGS |= {"Comfy.Appearance.DisableAnimations": True, "LiteGraph.Canvas.MaximumFps": 10}
expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome", "chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*OFFLINE, *NO_GPU])


def nodes_of(prompt, kind):
    return [node for node, entry in prompt.items() if entry["class_type"].startswith(kind)]


def wiring(prompt):
    """Returns each node's wires, without the values that change from run to run."""
    return {node: {k: v for k, v in entry["inputs"].items() if isinstance(v, list)} for node, entry in prompt.items()}


class Canvas:
    def __init__(self, browser, server, screenshots):
        self.server, self.screenshots, self.errors = server, screenshots, []
        server.request("/settings", SETTINGS)
        self.page = browser.new_page(viewport={"width": 1600, "height": 1000}, reduced_motion="reduce")
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on(
            "console", lambda said: said.type == "error" and self.errors.append(f"{said.location} {said.text}")
        )
        self.page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        # The workflow stays as it is, and its prompt gets the tiny files and sizes on the way.
        for route in ("prompt", "wansprint/compare_with_stock"):
            self.page.route(f"**/api/{route}", self._shrink)
        self.change = shrink
        self.reload()

    def _shrink(self, route):
        if route.request.method != "POST":
            return route.continue_()
        body = route.request.post_data_json
        return route.continue_(post_data=json.dumps({**body, "prompt": self.change(body["prompt"])}))

    def reload(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow")
        expect(self.page.locator("#splash-loader, .p-blockui-mask")).to_have_count(0)

    @contextmanager
    def on_a_laptop(self):
        size = self.page.viewport_size
        self.page.set_viewport_size({"width": 1366, "height": 650})
        try:
            yield
        finally:
            self.page.set_viewport_size(size)

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def set(self, setting, value):
        self.page.evaluate("([id, value]) => app.extensionManager.setting.set(id, value)", [setting, value])

    def open(self, name):
        """An example in a new tab, without the template browser, which is slow to draw."""
        self.load(json.loads((EXAMPLES / f"{name}.json").read_text(encoding="utf-8")), name)

    def load(self, workflow, name):
        self.page.evaluate(
            "async ([workflow, name]) => { await app.loadGraphData(workflow, true, true, name) }", [workflow, name]
        )

    def switch_to(self, tab):
        self.page.locator(".workflow-tab").get_by_text(tab, exact=True).click()
        self.page.mouse.move(800, 900)  # or the tab's preview covers the Run button
        self.page.wait_for_function("tab => app.extensionManager.workflow.activeWorkflow.filename === tab", arg=tab)

    def close_other_tabs(self):
        self.page.evaluate(
            """async () => {
                const store = app.extensionManager.workflow;
                const others = store.openWorkflows.filter((tab) => !store.isActive(tab));
                for (const tab of others) await store.closeWorkflow(tab);
            }"""
        )

    def open_template(self, title):
        self.command("Comfy.BrowseTemplates")
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_text(PACK_FOLDER, exact=True).first.click()
        dialog.get_by_test_id(f"template-workflow-{title}").click()
        expect(dialog).to_have_count(0)
        self.page.wait_for_function(
            "name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)", arg=title
        )

    def add_by_search(self, text):
        before = len(self.workflow()["nodes"])
        box = self.page.get_by_role("dialog").get_by_role("combobox")
        for _ in range(5):  # a busy browser takes a double click for two single ones
            self.page.mouse.dblclick(1300, 250)
            with suppress(AssertionError):
                expect(box).to_be_visible(timeout=10_000)
                break
        box.fill(text)
        self.page.get_by_role("option").filter(has=self.page.get_by_text(text, exact=True)).first.click()
        expect(box).to_have_count(0)
        self.page.mouse.click(500, 300)  # the new node follows the pointer until it is put down
        self.page.wait_for_function("count => app.graph.nodes.length > count", arg=before)

    def workflow(self):
        saved = self.page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
        saved["extra"].pop("ds", None)  # where the view stands
        return saved

    def api_prompt(self):
        prompt = self.page.evaluate("async () => JSON.parse(JSON.stringify((await app.graphToPrompt()).output))")
        for entry in prompt.values():
            entry["inputs"].pop("video-preview", None)  # the frontend adds it whenever a node's player has loaded
        return prompt

    def wiring(self):
        return wiring(self.api_prompt())

    def on_node(self, node, code):
        """Runs `code` with `node` set. Its id may lead into subgraphs, as in a prompt."""
        find = "id.split(':').reduce((host, part) => (host?.subgraph ?? app.graph).getNodeById(part), null)"
        self.page.evaluate(f"id => {{ const node = {find}; {code} }}", node)

    def bypass(self, node):
        self.on_node(node, "node.mode = 4")

    def delete(self, node):
        self.on_node(
            node, "app.canvas.setGraph(node.graph); app.canvas.selectItems([node]); app.canvas.deleteSelected()"
        )

    def start(self):
        with self.page.expect_response(lambda r: r.url.endswith("/api/prompt") and r.request.method == "POST") as sent:
            self.page.get_by_test_id("queue-button").click()
        assert sent.value.ok, sent.value.text()
        return sent.value.json()["prompt_id"]

    def run(self, end="execution_success"):
        result = self.server.wait(self.start())
        assert end in result.events, result.events
        return result

    def look_at(self, *nodes):
        """Fits these nodes into the part of the window that a command's panel leaves free."""
        self.page.evaluate(
            """ids => {
                const nodes = ids.map((id) => app.canvas.graph.getNodeById(id));
                const [left, top] = [0, 1].map((i) => Math.min(...nodes.map((node) => node.pos[i])));
                const [right, bottom] = [0, 1].map((i) => Math.max(...nodes.map((node) => node.pos[i] + node.size[i])));
                const scale = Math.min(1, 1480 / (right - left), 560 / (bottom - top));
                Object.assign(app.canvas.ds, { scale, offset: [90 / scale - left, 175 / scale - top] });
                app.canvas.draw(true, true);
            }""",
            nodes,
        )

    def box(self, node):
        """The node's status and table."""
        self.page.evaluate(
            """id => {
                app.canvas.graph.getNodeById(id).widgets.find((w) => w.name === "status").element.dataset.node = id;
            }""",
            node,
        )
        return self.page.locator(f'.wansprint-box[data-node="{node}"]')

    @property
    def panel(self):
        return self.page.get_by_role("region", name="Last job and quality")

    def unfold(self):
        """Shows the bar's stages and its details."""
        self.command("WanSprint.ShowTimes")
        self.panel.locator("details").evaluate("details => { details.open = true }")

    def screenshot(self, name):
        if self.screenshots:
            self.page.wait_for_timeout(400)  # the canvas draws in its own time
            self.page.screenshot(path=SCREENSHOTS / f"{name}.png")
