"""In a browser: a node of ours that is bypassed or deleted leaves stock's wiring, and released workflows still open."""

from copy import deepcopy

import pytest

pytest.importorskip("playwright")

from cases import cases
from test_contract import RELEASES, examples

from harness.examples import FIRST

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("no_error_in_our_scripts")]

SOURCES = {"MODEL": "UNETLoader", "VAE": "VAELoader", "CLIP": "CLIPLoader"}
TAKERS = {"MODEL": "ModelSave", "VAE": "VAESave", "CLIP": "CLIPSave"}
# Each wire gets a loader of its own and a node that takes the matching output. It gives the node, and those pairs.
BUILD = """([kind, wires, inSubgraph]) => {
    const add = (type) => { const node = LiteGraph.createNode(type); app.graph.add(node); return node; };
    const node = add(kind);
    const pairs = wires.map(([name, sourceType, takerType], slot) => {
        const [source, taker] = [add(sourceType), add(takerType)];
        source.connect(0, node, name);
        node.connect(slot, taker, 0);
        return [String(source.id), String(taker.id)];
    });
    if (!inSubgraph) return [String(node.id), pairs];
    // A wire cannot go straight through a subgraph, so each has a node after ours in there.
    const inside = wires.map((_, slot) => app.graph.getNodeById(pairs[slot][1]));
    const host = app.graph.convertToSubgraph(new Set([node, ...inside])).node;
    return [`${host.id}:${node.id}`, pairs.map(([source, taker]) => [source, `${host.id}:${taker}`])];
}"""


def passing_nodes(server):
    """Our nodes that pass something on. Each has the name and type of the input for each such output."""
    found = {}
    for kind, info in server.request("/object_info").items():
        inputs = info["input"].get("required", {}) | info["input"].get("optional", {})
        wires = [(name, spec[0]) for name, spec in inputs.items() if spec[0] in [*SOURCES]]
        if kind.startswith("WanSprint") and wires and info["output"][:1] == [wires[0][1]]:
            found[kind] = wires
    return found


def test_every_node_that_is_bypassed_or_deleted_hands_each_input_to_its_own_output(canvas):
    nodes = passing_nodes(canvas.server)
    assert [name for name, _ in nodes["WanSprintOptimize"]] == ["model", "model_low", "vae", "clip"] and len(
        nodes
    ) == 12
    for kind, in_subgraph in [*((kind, False) for kind in nodes), ("WanSprintOptimize", True)]:
        canvas.page.evaluate("() => { app.canvas.setGraph(app.graph); app.graph.clear() }")
        wires = [(name, SOURCES[wire], TAKERS[wire]) for name, wire in nodes[kind]]
        node, pairs = canvas.page.evaluate(BUILD, [kind, wires, in_subgraph])
        for take_out in (canvas.bypass, canvas.delete):
            take_out(node)
            wiring = canvas.wiring()
            assert [[*wiring[taker].values()] for _, taker in pairs] == [[[source, 0]] for source, _ in pairs], kind


RELEASED = {
    f"{name} of {release.folder.name}": (workflow, prompt)
    for release in RELEASES
    for name, workflow, prompt in examples(release)
}


def inputs_of(prompt):
    return {node: entry["inputs"] for node, entry in prompt.items() if entry["class_type"].startswith("WanSprint")}


@pytest.mark.parametrize("released", cases(RELEASED, in_ci=[f"{FIRST} of {each.folder.name}" for each in RELEASES]))
def test_a_released_workflow_opens_with_each_value_and_wire_at_its_input(canvas, released):
    workflow, prompt = released
    canvas.load(workflow, "released")
    opened = inputs_of(canvas.api_prompt())
    assert {node: {name: opened[node][name] for name in inputs} for node, inputs in inputs_of(prompt).items()} == (
        inputs_of(prompt)
    )


def test_a_workflow_that_was_saved_with_widgets_among_the_wires_opens_whole(canvas):
    """That is how frontend 1.62 stored the Optimize of release 962785b."""
    [(workflow, prompt)] = [each for name, each in RELEASED.items() if name == f"{FIRST} of 962785b"]
    workflow, order = deepcopy(workflow), ["model", "quality", "model_low", "strict", "vae"]
    [node] = [node for node in workflow["nodes"] if node["type"] == "WanSprintOptimize"]
    node["inputs"].sort(key=lambda slot: order.index(slot["name"]))
    for link in workflow["links"]:
        if link[3] == node["id"]:
            link[4] = [slot["link"] for slot in node["inputs"]].index(link[0])
    canvas.load(workflow, "released")
    assert inputs_of(canvas.api_prompt()) == inputs_of(prompt)
