"""Rewrites a prompt for Compare with stock, so that it makes its video with and without our speed-ups.

Both sides share what comes before our nodes, seeds included. WanSprint's side keeps the ids of the user's nodes, so
they show their status as in any run. Nodes that do not lead to the video, such as those that save it, are left out.
WanSprint's side makes the video once more with other seeds, to give the figures a scale.
"""

import uuid
from typing import Any

from comfy_execution.graph_utils import is_link

from ...wansprint.util.errors import WanSprintError
from . import loading
from .comparing import MAX_FPS, MIN_FPS
from .prompt import (
    ANY_TYPE,
    COMPARE,
    SPEED_UPS,
    TIMER,
    Link,
    Prompt,
    class_of,
    in_order,
    input_types,
    input_wire_types,
    is_ours,
    name_of,
    output_nodes,
    output_types,
    sources_of,
    title_of,
    type_of,
    with_ancestors,
)
from .ui.against_stock import ON_STOCK, RUN
from .ui.finished_job import LOADED_TYPES
from .ui.step_time import BOTH, STOCK, WANSPRINT

ROUTE = "/wansprint/compare_with_stock"
# Stock's side replaces each output of these nodes with a stock LoRA loader, which gets these inputs.
FUSES = {
    "WanSprintFuseLora": (("model", "lora_name", "strength"),),
    "WanSprintFuseLightx2v": (("model_high", "lora_high", "strength_high"), ("model_low", "lora_low", "strength_low")),
}
SEEDS = ("seed", "noise_seed")
OTHER_SEED = 20_220_728
SHOW_STILLS = ("SaveImage", "PreviewImage", COMPARE)


def comparison(prompt: Any) -> dict[str, Any]:
    """Returns the `prompt` to queue, the ids of its Compare nodes as `videos`, and `notes` for the user."""
    order = in_order(prompt)
    for node, entry in prompt.items():
        if class_of(entry.get("class_type")) is None:
            raise WanSprintError(f"{name_of(prompt, node)} is not installed. Install its node pack, or remove it.")
    doubled: set[str] = set()  # It holds our nodes and their descendants.
    for node in order:
        if prompt[node]["class_type"] in SPEED_UPS | FUSES or doubled.intersection(sources_of(prompt, node)):
            doubled.add(node)
    if not doubled:
        raise WanSprintError("This workflow has no active WanSprint speed-up. Add one, or take it out of bypass.")
    videos = _videos(prompt, doubled)
    if not videos:
        raise WanSprintError(
            "No video in this workflow comes from a WanSprint speed-up. Wire it to a sampler, decode the result, and "
            "save or preview it."
        )
    needed = set(with_ancestors(prompt, (source for (source, _), _ in videos)))
    sides = BothSides(prompt, {node: prompt[node] for node in order if node in needed})
    for node in order:
        if node in needed:
            (sides.double if node in doubled else sides.share)(node)
            sides.reseed(node)
    compares = [sides.compare(link, user) for link, user in videos]
    return {"prompt": sides.nodes, "videos": compares, "notes": sides.notes}


class BothSides:
    """Builds the new prompt in `nodes`, which starts as the needed part of the user's `prompt`."""

    def __init__(self, prompt: Prompt, nodes: Prompt) -> None:
        self.prompt = prompt
        self.nodes = nodes
        self.run = uuid.uuid4().hex
        self.on_stock: dict[tuple[str, int], Link] = {}
        """Maps each output of a doubled node to its counterpart on stock's side."""
        self.reseeded: dict[str, str] = {}
        """Maps each node that depends on a seed to its copy with another."""
        self.notes: list[str] = []

    def share(self, node: str) -> None:
        """Keeps a node that both sides need as it is, but times it."""
        self.nodes[node] = {**self.prompt[node], "inputs": self._timed(node, self.prompt[node]["inputs"], BOTH)}

    def reseed(self, node: str) -> None:
        """Copies a node that makes noise, or depends on one. The nodes before it must have been handled before."""
        entry = self.prompt[node]
        inputs = {name: self._reseeded_value(value) for name, value in entry["inputs"].items()}
        if set(output_types(entry["class_type"])) & {"LATENT", "NOISE"}:
            inputs |= {name: OTHER_SEED + (inputs[name] == OTHER_SEED) for name in SEEDS if name in inputs}
        if inputs != entry["inputs"]:
            title = f"{title_of(self.prompt[node])}, with another seed"
            self.reseeded[node] = self._new(f"seed_{node}", entry["class_type"], inputs, title)

    def double(self, node: str) -> None:
        """Puts a node on both sides. The nodes that it depends on must have been doubled before."""
        entry = self.prompt[node]
        self.nodes[node] = {**entry, "inputs": self._timed(node, entry["inputs"], WANSPRINT)}
        inputs = {name: self._stock_value(value) for name, value in entry["inputs"].items()}
        for output, link in enumerate(self._stock_outputs(node, inputs)):
            self.on_stock[node, output] = link

    def compare(self, link: Link, user: str) -> str:
        inputs = {"reference": self._stock_value(link), "candidate": link}
        if link[0] in self.reseeded:
            inputs["other_seed"] = self._reseeded_value(link)
        for rate in (self.prompt[user]["inputs"].get(name) for name in ("fps", "frame_rate")):
            if isinstance(rate, int | float) and MIN_FPS <= rate <= MAX_FPS:
                inputs["fps"] = rate
        return self._new(f"compare_{user}", COMPARE, inputs, f"The video of {name_of(self.prompt, user)}")

    def _stock_outputs(self, node: str, inputs: dict[str, Any]) -> list[Link]:
        """Adds a node's counterpart to stock's side, and returns the links that replace its outputs."""
        title = name_of(self.prompt, node)

        def wired(name: str) -> Any:
            if name not in inputs:
                raise WanSprintError(f"{title} has nothing at its input {name}.")
            return inputs[name]

        kind = self.prompt[node]["class_type"]
        if kind in SPEED_UPS:
            first, *optional = SPEED_UPS[kind]
            # An output with no input stays ours, which says what is wrong if it is used.
            return [wired(first), *(inputs.get(name, [node, output]) for output, name in enumerate(optional, 1))]
        if kind in FUSES:
            loaders = [
                {"model": wired(model), "lora_name": wired(lora), "strength_model": wired(strength)}
                for model, lora, strength in FUSES[kind]
            ]
            names = [loader["lora_name"] for loader in loaders]
            if all(isinstance(name, str) for name in names) and all(map(loading.is_read_whole_by_stock, set(names))):
                return [[self._new(f"{STOCK}_{node}", "LoraLoaderModelOnly", loader), 0] for loader in loaders]
            self.notes.append(f"{title} runs on stock's side too, since stock's loader may leave out part of its LoRA.")
        copy = self._new(
            f"{STOCK}_{node}", kind, self._timed(node, inputs, STOCK), title_of(self.prompt[node]) + ON_STOCK
        )
        return [[copy, output] for output in range(len(output_types(kind)))]

    def _timed(self, node: str, inputs: dict[str, Any], side: str) -> dict[str, Any]:
        """Returns the inputs with which a node that uses a model runs anew, with a Step Timer if it may sample."""
        kind = self.prompt[node]["class_type"]
        timed = dict(inputs)
        if not is_ours(self.prompt[node]) and set(output_types(kind)) - LOADED_TYPES - set(ANY_TYPE):
            if input_wire_types(self.prompt, node) & {*LOADED_TYPES, *ANY_TYPE}:
                timed[RUN] = f"{self.run} {side}"
            for name, value in inputs.items():
                if is_link(value) and input_types(kind).get(name) == "MODEL":
                    timer = {"model": value, "side": side, "run": self.run}
                    timed[name] = [self._new(f"timer_{side}_{node}", TIMER, timer), 0]
        return timed

    def _stock_value(self, value: Any) -> Any:
        return self.on_stock.get(tuple(value), value) if is_link(value) else value

    def _reseeded_value(self, value: Any) -> Any:
        return [self.reseeded.get(value[0], value[0]), value[1]] if is_link(value) else value

    def _new(self, node: str, kind: str, inputs: dict[str, Any], title: str | None = None) -> str:
        node = node.replace(":", "_")  # The canvas takes a colon for a subgraph's path.
        while node in self.prompt or node in self.nodes:
            node += "_"
        self.nodes[node] = {"class_type": kind, "inputs": inputs, "_meta": {"title": title or kind}}
        return node


def _videos(prompt: Prompt, doubled: set[str]) -> list[tuple[Link, str]]:
    """Returns the frames that depend on our speed-ups, each with a node that shows them or makes a video of them."""
    outputs = set(output_nodes(prompt))
    used = set(with_ancestors(prompt, outputs))
    videos: dict[tuple[str, int], str] = {}
    stills: dict[tuple[str, int], str] = {}
    for node, entry in prompt.items():
        kind = entry["class_type"]
        if node in used and (node in outputs or "VIDEO" in output_types(kind)):
            for name, link in entry["inputs"].items():
                if is_link(link) and link[0] in doubled and _carries_frames(prompt, link, input_types(kind).get(name)):
                    found = stills if kind in SHOW_STILLS else videos
                    found.setdefault(tuple(link), node)
    return [(list(link), node) for link, node in (videos or stills).items()]


def _carries_frames(prompt: Prompt, link: Link, wanted: str | None) -> bool:
    # A switch's output has no type of its own, and some video nodes also take latents. Our own images are charts.
    given = type_of(prompt, link)
    return "IMAGE" in (given, wanted) and given != "LATENT" and not is_ours(prompt[link[0]])
