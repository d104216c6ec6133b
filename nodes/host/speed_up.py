"""For Speed up this workflow: where a prompt needs an Optimize node. The canvas adds them.

The place is right after the loader. There, one node serves every sampler and both sides of a switch, a changed LoRA
leaves the other expert's result cached, and the patches that must follow our nodes do.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import folder_paths

from ...wansprint.lora.match import EXPERTS, expert_of
from ...wansprint.util.errors import WanSprintError
from ...wansprint.util.tensor_file import read_header
from .model.origin import MODEL_SUFFIXES
from .prompt import (
    ANY_TYPE,
    Prompt,
    in_order,
    is_ours,
    links_into,
    output_types,
    sources_of,
    texts_in,
    title_of,
    type_of,
    with_ancestors,
)
from .stock_prompt import SPEED_UPS

ROUTE = "/wansprint/speed_up"

OPTIMIZE = "WanSprintOptimize"
PARTS = frozenset({"WanSprintQuantize", "WanSprintCompile", "WanSprintAttention"})
# For each output, the input that it comes from.
TWO_EXPERTS = {OPTIMIZE: SPEED_UPS[OPTIMIZE], "WanSprintFuseLightx2v": ("model_high", "model_low")}
COMES_FIRST = re.compile(r"SelectModelDevice|ModelMerge")
REFUSED = re.compile(r"MultiGPU_WorkUnits")
WAN_NAME = re.compile(r"(?<![a-z])wan(video|(?![a-z]))", re.IGNORECASE)
# A node that gives nothing else only passes a model on, or reads its schedule.
NOT_SAMPLED = {"MODEL", "CLIP", "SIGMAS", *ANY_TYPE}

Output = tuple[str, int]


@dataclass(frozen=True)
class ModelPath:
    """From a loader to some output, as far as it matters here. Paths that differ in nothing else count as one."""

    loader: Output
    place: Output
    """What Optimize would take."""
    first: str | None = None
    """The node that takes `place` now."""
    parts: frozenset[str] = frozenset()
    obstacle: str | None = None


@dataclass
class Place:
    file: str
    takers: set[str] = field(default_factory=set)
    """The nodes that are to take Optimize's output in its stead."""
    samplers: set[str] = field(default_factory=set)
    is_needed_always: bool = True
    """False behind a switch between loaders, where a shared node would load both."""


def plan(prompt: Any) -> dict[str, Any]:
    """The `nodes` to add, each as its inputs, the `wires` that Optimize nodes lack, and `notes` on what is left."""
    paths: dict[Output, set[ModelPath]] = {}
    places: dict[Output, Place] = {}
    notes: list[str] = []
    for node in in_order(prompt):
        inputs = {name: link for name, link in links_into(prompt, node).items() if tuple(link) in paths}
        arriving = {name: {_taken(path, node) for path in paths[link[0], link[1]]} for name, link in inputs.items()}
        if not is_ours(prompt[node]) and set(output_types(prompt[node].get("class_type"))) - NOT_SAMPLED:
            for found in arriving.values():
                notes += _add_sampler(prompt, node, found, places)
        paths |= _passed_on(prompt, node, arriving)
    if any(str(entry.get("class_type")).startswith("WanVideoModelLoader") for entry in prompt.values()):
        notes.append("WanVideoWrapper's loader has a model type of its own, which WanSprint cannot take.")
    wires, unclear = _missing_wires(prompt, paths)
    notes += unclear
    if not places and not notes:
        notes.append("No Wan model goes to a sampler here. Nodes that are bypassed or muted do not count.")
    nodes, taken = [], set()
    for group in _grouped(prompt, places):
        models = zip(("model", "model_low"), group, strict=False)
        nodes.append({name: _described(prompt, output, places[output]) for name, output in models})
        if (vae := _vae_of(prompt, group, places)) and vae not in taken:
            taken.add(vae)
            earlier = with_ancestors(prompt, [node for node, _ in group])
            place = Place(_file_of(prompt, vae[0]), prompt.keys() - earlier)
            nodes[-1]["vae"] = _described(prompt, vae, place)
    return {"nodes": nodes, "wires": wires, "notes": list(dict.fromkeys(notes))}


def _taken(path: ModelPath, node: str) -> ModelPath:
    return replace(path, first=path.first or node)


def _passed_on(prompt: Prompt, node: str, arriving: dict[str, set[ModelPath]]) -> dict[Output, set[ModelPath]]:
    kind = str(prompt[node].get("class_type"))
    types = output_types(kind) or ["*"]  # a node that is not installed may well pass the model on
    outputs = [(node, number) for number, wire in enumerate(types) if wire in ("MODEL", *ANY_TYPE)]
    if not arriving:
        return {output: {ModelPath(output, output)} for output in outputs if types[output[1]] == "MODEL"}
    passed = {}
    for output in outputs:
        if kind in TWO_EXPERTS:
            found = arriving.get(TWO_EXPERTS[kind][output[1]], set())
        else:  # a merge takes all but the weights from its first model
            found = arriving.get("model1") or set().union(*arriving.values())
        if COMES_FIRST.match(kind):
            found = {replace(path, place=output, first=None) for path in found}
        parts = PARTS if kind == OPTIMIZE else PARTS & {kind}
        obstacle = node if REFUSED.search(kind) else None
        passed[output] = {replace(path, parts=path.parts | parts, obstacle=path.obstacle or obstacle) for path in found}
    return passed


def _add_sampler(prompt: Prompt, node: str, paths: set[ModelPath], places: dict[Output, Place]) -> list[str]:
    """Gives the notes for paths that are left as they are."""
    notes = []
    conditions = with_ancestors(prompt, [node], lambda wire: wire in ("CONDITIONING", "CLIP", "HOOKS"))
    for path in sorted(paths, key=repr):
        file = _file_of(prompt, path.loader[0])
        if not _is_wan(prompt, path.loader[0], file, conditions):
            continue
        if path.parts == PARTS:
            notes.append(f"{file} is sped up already.")
        elif obstacle := path.obstacle:
            name = f"{title_of(prompt[obstacle])} #{obstacle}"
            notes.append(f"{file} is left as it is: WanSprint cannot be used with {name}. Bypass that, and try again.")
        else:
            place = places.setdefault(path.place, Place(file))
            place.takers.add(path.first or node)
            place.samplers.add(node)
            place.is_needed_always &= len({other.place for other in paths}) == 1
    return notes


def _missing_wires(prompt: Prompt, paths: dict[Output, set[ModelPath]]) -> tuple[list[dict[str, Any]], list[str]]:
    """Finds the inputs of Optimize nodes that are empty although their outputs are used.

    Each gets the one source in its graph that fits and that nothing else takes. Where there is none, or several that
    differ, it gets a note.
    """
    taken = {(link[0], link[1]) for node in prompt for link in links_into(prompt, node).values()}
    wires, notes = [], []
    for node in (node for node, entry in prompt.items() if entry.get("class_type") == OPTIMIZE):
        for number, name in enumerate(SPEED_UPS[OPTIMIZE]):
            if (node, number) not in taken or name in prompt[node]["inputs"]:
                continue
            spare = [output for output in _sources_for(prompt, node, name, paths) if output not in taken]
            settings = [(prompt[each].get("class_type"), prompt[each]["inputs"], slot) for each, slot in spare]
            if spare and all(each == settings[0] for each in settings):
                taken.add(spare[0])
                file = _file_of(prompt, spare[0][0])
                wires.append({"node": node, "name": name, "source": list(spare[0]), "file": file})
            else:
                choices = " or ".join(f"{_file_of(prompt, each)} (#{each})" for each, _ in spare) or "its loader"
                notes.append(f"{title_of(prompt[node])} #{node} has nothing at its input {name}. Wire {choices} to it.")
    return wires, notes


def _sources_for(prompt: Prompt, node: str, name: str, paths: dict[Output, set[ModelPath]]) -> list[Output]:
    """Lists the outputs in the graph of the Optimize `node` that its input `name` could take."""
    if name == "vae":
        types = {each: output_types(entry.get("class_type")) for each, entry in prompt.items()}
        found = [
            (each, wires.index("VAE")) for each, wires in types.items() if "VAE" in wires and not is_ours(prompt[each])
        ]
    else:
        other_expert = EXPERTS[name == "model"]
        files = {path.place: _file_of(prompt, path.place[0]) for some in paths.values() for path in some}
        found = [
            output
            for output, file in files.items()
            if _is_wan(prompt, output[0], file, []) and expert_of(file) != other_expert
        ]
    earlier = [output for output in found if node not in with_ancestors(prompt, [output[0]])]
    return [output for output in earlier if _graph_of(output[0]) == _graph_of(node)]


def _graph_of(node: str) -> str:
    """Gives the id of the subgraph that holds the node. It is empty at the top level."""
    return node.rpartition(":")[0]


def _file_of(prompt: Prompt, loader: str) -> str:
    """Its name may come by a wire."""
    nodes = with_ancestors(prompt, [loader])
    texts = (text for node in nodes for text in texts_in(prompt[node]["inputs"]))
    return next((text for text in texts if text.lower().endswith(MODEL_SUFFIXES)), title_of(prompt[loader]))


def _is_wan(prompt: Prompt, loader: str, file: str, conditions: list[str]) -> bool:
    """The file tells. If it is not there yet, or is GGUF, its name does, or the text encoder of the sampler."""
    if is_ours(prompt[loader]):
        return True
    for folder in ("diffusion_models", "checkpoints"):
        if path := folder_paths.get_full_path(folder, file):
            try:
                return any(key.endswith("head.modulation") for key in read_header(Path(path), file)[0])
            except WanSprintError:
                break
    return bool(WAN_NAME.search(file)) or any(prompt[node]["inputs"].get("type") == "wan" for node in conditions)


def _grouped(prompt: Prompt, places: dict[Output, Place]) -> list[list[Output]]:
    """Two models share a node, the high-noise one first, if they are in one graph and work on one latent."""
    users = defaultdict(set)
    for node in prompt:
        for source in sources_of(prompt, node):
            users[source].add(node)
    stages, earlier = {}, {}
    for output, place in places.items():
        guiders = {node for node in place.samplers if "GUIDER" in output_types(prompt[node].get("class_type"))}
        stages[output] = place.samplers.union(*(users[node] for node in guiders))
        earlier[output] = set(with_ancestors(prompt, stages[output], lambda wire: wire in ("LATENT", *ANY_TYPE)))

    def is_pair(first: Output, second: Output) -> bool:
        experts = [expert_of(places[output].file) for output in (first, second)]
        return (
            bool(stages[first] & earlier[second])
            and _graph_of(first[0]) == _graph_of(second[0])
            and (experts[0] != experts[1] or experts[0] is None)
            and all(places[output].is_needed_always for output in (first, second))
            and first[0] not in with_ancestors(prompt, [second[0]])[1:]
            and second[0] not in with_ancestors(prompt, [first[0]])[1:]
        )

    groups, waiting = [], list(places)
    while waiting:
        group = [waiting.pop(0)]
        if other := next((other for other in waiting if is_pair(group[0], other)), None):
            waiting.remove(other)
            group.append(other)
            if tuple(expert_of(places[output].file) for output in group) == EXPERTS[::-1]:
                group.reverse()
        groups.append(group)
    return groups


def _vae_of(prompt: Prompt, group: list[Output], places: dict[Output, Place]) -> Output | None:
    """The one that decodes these models' latents, if it is in their graph and not sped up yet."""
    samplers = set().union(*(places[output].samplers for output in group))
    for node in prompt:
        links = {type_of(prompt, link): link for link in links_into(prompt, node).values()}
        if "VAE" in links and "IMAGE" in output_types(prompt[node].get("class_type")):
            source, number = links["VAE"]
            sampled = with_ancestors(prompt, [node], lambda wire: wire in ("LATENT", "GUIDER", *ANY_TYPE))
            is_new = not any(is_ours(prompt[each]) for each in with_ancestors(prompt, [source]))
            if samplers & {*sampled} and is_new and _graph_of(source) == _graph_of(group[0][0]):
                return source, number
    return None


def _described(prompt: Prompt, output: Output, place: Place) -> dict[str, Any]:
    """`others` take this output too, and are not to get Optimize's."""
    takers = {node for node in prompt if list(output) in links_into(prompt, node).values()}
    return {
        "source": list(output),
        "file": place.file,
        "samplers": sorted(place.samplers),
        "others": sorted(takers - place.takers),
    }
