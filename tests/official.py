"""Reads ComfyUI's own Wan templates, and turns them into prompts without a browser."""

import json
import re
from importlib.resources import files

TEMPLATES = files("comfyui_workflow_templates_json") / "templates"
SIX_FRAMES = "templates-6-key-frames"
# A template uses Wan if it has its text encoder or a node that only Wan has. Those of paid services have no sampler.
WAN = re.compile(r'umt5|"type": ?"Wan\w*ToVideo"')
NAMES = sorted(
    path.name.removesuffix(".json")
    for path in TEMPLATES.iterdir()
    if path.name.endswith(".json") and "index" not in path.name and WAN.search(path.read_text("utf-8"))
)
SAMPLERS = ("KSampler", "SamplerCustom", "CFGGuider", "BasicGuider")
OPTIMIZE = "WanSprintOptimize"
OPTIMIZE_INPUTS = ("model", "model_low", "vae", "clip")
# Placement reads these widgets, which are listed in their order.
WIDGETS = {
    "UNETLoader": ["unet_name"],
    "CheckpointLoaderSimple": ["ckpt_name"],
    "VAELoader": ["vae_name"],
    "CLIPLoader": ["clip_name", "type"],
}
ONLY_ON_CANVAS = ("Note", "MarkdownNote", "PrimitiveNode", "Reroute")
ACTIVE, BYPASSED = 0, 4
INPUT_NODE, OUTPUT_NODE = -10, -20


def template(name):
    return json.loads((TEMPLATES / f"{name}.json").read_text("utf-8"))


def prompt_of(workflow):
    """Returns the nodes and wires that the frontend would send, with only the widgets that placement reads."""
    subgraphs = {graph["id"]: graph for graph in workflow.get("definitions", {}).get("subgraphs", [])}
    return dict(SavedGraph(workflow, subgraphs).entries())


class SavedGraph:
    """A workflow, or one use of a subgraph by the node `host` of the graph `parent`."""

    def __init__(self, saved, subgraphs, parent=None, host=None):
        self.saved = saved
        self.parent = parent
        self.host = host
        self.prefix = f"{parent.prefix}{host['id']}:" if parent else ""
        self.nodes = {node["id"]: node for node in saved["nodes"]}
        fields = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
        links = [link if isinstance(link, dict) else dict(zip(fields, link, strict=False)) for link in saved["links"]]
        self.links = {link["id"]: link for link in links}
        hosts = [node for node in saved["nodes"] if node["type"] in subgraphs]
        self.inner = {node["id"]: SavedGraph(subgraphs[node["type"]], subgraphs, self, node) for node in hosts}

    def entries(self):
        for number, node in self.nodes.items():
            if node["mode"] != ACTIVE or node["type"] in ONLY_ON_CANVAS:
                continue
            if number in self.inner:
                yield from self.inner[number].entries()
                continue
            widgets = dict(zip(WIDGETS.get(node["type"], ()), node.get("widgets_values") or (), strict=False))
            sources = {slot["name"]: self.source(slot.get("link")) for slot in node.get("inputs", ())}
            wires = {name: source for name, source in sources.items() if source}
            yield f"{self.prefix}{number}", {"class_type": node["type"], "inputs": widgets | wires}

    def source(self, link_id):
        """Follows a link through subgraphs, reroutes and bypassed nodes to an active node's output, if there is one."""
        if link_id not in self.links:
            return None
        number, slot = self.links[link_id]["origin_id"], self.links[link_id]["origin_slot"]
        if number == INPUT_NODE:
            outside = {each["name"]: each.get("link") for each in self.host["inputs"]}
            return self.parent.source(outside.get(self.saved["inputs"][slot]["name"]))
        node = self.nodes[number]
        if node["type"] == "Reroute":
            return self.source(node["inputs"][0]["link"])
        if node["mode"] == BYPASSED:
            alike = [each for each in node.get("inputs", ()) if each["type"] == node["outputs"][slot]["type"]]
            in_line = [each for each in node.get("inputs", ())[slot : slot + 1] if each in alike]
            return self.source((in_line or alike)[0].get("link")) if alike else None
        if node["mode"] != ACTIVE or node["type"] in ONLY_ON_CANVAS:
            return None
        if number in self.inner:
            inner = self.inner[number]
            ends = {
                link["target_slot"]: link["id"] for link in inner.links.values() if link["target_id"] == OUTPUT_NODE
            }
            return inner.source(ends.get(slot))
        return [f"{self.prefix}{number}", slot]


def passes(prompt, link):
    """Returns how many Optimize nodes there are on each path from a loader to this link."""
    entry = prompt[link[0]]
    if entry.get("class_type") == OPTIMIZE:
        return {count + 1 for count in passes(prompt, entry["inputs"][("model", "model_low")[link[1]]])}
    links = [value for name, value in entry["inputs"].items() if name in ("model", "on_true", "on_false")]
    return {count for each in links if isinstance(each, list) for count in passes(prompt, each)} or {0}


def without_optimize(prompt):
    def source(value):
        if isinstance(value, list) and prompt[value[0]].get("class_type") == OPTIMIZE:
            return prompt[value[0]]["inputs"][OPTIMIZE_INPUTS[value[1]]]
        return value

    others = {node: entry for node, entry in prompt.items() if entry.get("class_type") != OPTIMIZE}
    return {
        node: {**entry, "inputs": {k: source(v) for k, v in entry["inputs"].items()}} for node, entry in others.items()
    }


def check_sped_up(name, before, after):
    """Checks that every sampler of a template gets Optimize once, with the experts in order, and no other change."""
    assert without_optimize(after) == before
    samplers = [entry["inputs"] for entry in after.values() if entry.get("class_type", "").startswith(SAMPLERS)]
    models = [inputs["model"] for inputs in samplers if "model" in inputs]
    assert models and all(passes(after, link) == {1} for link in models)
    added = [entry["inputs"] for entry in after.values() if entry.get("class_type") == OPTIMIZE]
    if any("low_noise" in entry["inputs"].get("unet_name", "") for entry in before.values()):
        for inputs in added:
            assert "high_noise" in after[inputs["model"][0]]["inputs"]["unet_name"]
            assert "low_noise" in after[inputs["model_low"][0]]["inputs"]["unet_name"]
    assert any("clip" in inputs for inputs in added)
    assert name != SIX_FRAMES or len(added) == 5
