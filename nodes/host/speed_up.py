"""Plans Speed up this workflow: `plan` finds where a prompt needs Optimize nodes, and the canvas then adds them.

A node goes right after the loader. There it serves every sampler and both sides of a switch, a changed LoRA leaves the
other expert's result cached, and the patches that must follow our nodes do so.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from itertools import islice
from operator import or_
from typing import Any

from ...wansprint.lora.match import EXPERTS, expert_of
from ...wansprint.util.errors import WanSprintError
from .encoder_wires import Encoders
from .long_jobs import long_job_notes
from .prompt import ANY_TYPE, OPTIMIZE, SPEED_UPS, is_ours, name_of
from .wiring import Output, Wiring, graph_of, lowest_bit

ROUTE = "/wansprint/speed_up"

MODEL_INPUTS = ("model", "model_low")
# A model that has passed all of these needs no Optimize.
PARTS = frozenset({"WanSprintQuantize", "WanSprintCompile", "WanSprintAttention"})
# These nodes carry two experts side by side. Each output comes from the input at its position here.
INPUT_OF_OUTPUT = {OPTIMIZE: SPEED_UPS[OPTIMIZE], "WanSprintFuseLightx2v": ("model_high", "model_low")}
CLIP_OUTPUT = INPUT_OF_OUTPUT[OPTIMIZE].index("clip")
MUST_COME_FIRST = re.compile(r"SelectModelDevice|ModelMerge")
REFUSED = re.compile(r"MultiGPU_WorkUnits")
WAN_NAME = re.compile(r"(?<![a-z])wan(video|(?![a-z]))", re.IGNORECASE)
# A node with only these outputs passes a model on, or reads its schedule. Any other that takes a model is a sampler.
NOT_SAMPLED = {"MODEL", "CLIP", "SIGMAS", *ANY_TYPE}
MAX_PATHS = 32
MAX_CHOICES = 4


@dataclass(frozen=True)
class ModelPath:
    """A model's path from its loader to some output. Paths that agree in these fields count as one."""

    loader: Output
    place: Output
    """Optimize would take this output."""
    consumer: str | None = None
    """This node takes `place` now."""
    parts: frozenset[str] = frozenset()
    refused_node: str | None = None


@dataclass
class Place:
    """An output that needs an Optimize node, which its `consumers` are then wired to."""

    file: str
    consumers: set[str] = field(default_factory=set)
    samplers: set[str] = field(default_factory=set)
    is_always_used: bool = True
    """It is false before a switch between loaders, where a shared Optimize node would load both models."""


def plan(
    prompt: Any, output_types: Callable[[object], list[str]], is_wan_file: Callable[[str], bool | None]
) -> dict[str, Any]:
    """Returns the `nodes` to add, the `wires` that existing Optimize nodes lack, and `notes` on what is left alone.

    `output_types` lists the outputs of a node class. `is_wan_file` returns None for a file that it cannot read.
    """
    wiring = Wiring(prompt, output_types)
    models = ModelPaths(wiring, cache(is_wan_file))
    wires, wire_notes = _missing_wires(wiring, models)
    encoders = Encoders(wiring)
    wires += _encoder_wires(wiring, encoders)
    notes = [*models.notes, *wire_notes]
    notes += long_job_notes(wiring, models.takers)
    if any(wiring.kind(node).startswith("WanVideoModelLoader") for node in prompt):
        notes.append("WanVideoWrapper's loader has a model type of its own, which WanSprint cannot take.")
    if not models.places and not notes:
        notes.append("No Wan model goes to a sampler here. Nodes that are bypassed or muted do not count.")
    nodes = list(Placement(wiring, models.places).nodes(encoders))
    return {"nodes": nodes, "wires": wires, "notes": [*dict.fromkeys(notes)]}


class ModelPaths:
    """Follows each model from its loader to its samplers, and finds the `places` that need an Optimize node."""

    def __init__(self, wiring: Wiring, is_wan_file: Callable[[str], bool | None]) -> None:
        self.wiring = wiring
        self.paths: dict[Output, set[ModelPath]] = {}
        self.places: dict[Output, Place] = {}
        self.notes: list[str] = []
        self.takers: list[str] = []
        """The samplers and schedulers of the models that we speed up."""
        self._is_wan_file = is_wan_file
        encoders = {node: 1 for node, entry in wiring.prompt.items() if entry["inputs"].get("type") == "wan"}
        self._has_wan_encoder = wiring.from_ancestors(encoders, ("CONDITIONING", "CLIP", "HOOKS"))
        for node in wiring.order:
            arriving = {
                name: {replace(path, consumer=path.consumer or node) for path in self.paths[output]}
                for name, output in wiring.inputs[node].items()
                if output in self.paths
            }
            if not is_ours(wiring.prompt[node]) and set(wiring.types[node]) - NOT_SAMPLED:
                for paths in arriving.values():
                    self._add_sampler(node, paths)
            if "steps" in wiring.prompt[node]["inputs"]:
                usable = (path for paths in arriving.values() for path in paths if not path.refused_node)
                if any(self.is_wan(path.loader[0], node) for path in usable):
                    self.takers.append(node)
            # A node that is not installed has no known outputs, and may well pass the model on.
            for slot, wire in enumerate(wiring.types[node] or ["*"]):
                if arriving and wire in ("MODEL", *ANY_TYPE):
                    self.paths[node, slot] = self._passed_on(node, slot, arriving)
                elif wire == "MODEL":
                    self.paths[node, slot] = {ModelPath((node, slot), (node, slot))}

    def is_wan(self, loader: str, sampler: str | None = None) -> bool:
        """Tells by the file's header. For GGUF or a missing file, its name or the sampler's text encoder decides."""
        if is_ours(self.wiring.prompt[loader]):
            return True
        file = self.wiring.file_of(loader)
        by_header = self._is_wan_file(file)
        if by_header is not None:
            return by_header
        return bool(WAN_NAME.search(file) or (sampler and self._has_wan_encoder[sampler]))

    def _passed_on(self, node: str, slot: int, arriving: dict[str, set[ModelPath]]) -> set[ModelPath]:
        """Returns the paths that leave an output, given those that arrive at each of the node's inputs."""
        kind = self.wiring.kind(node)
        if kind in INPUT_OF_OUTPUT:
            paths = arriving.get(INPUT_OF_OUTPUT[kind][slot], set())
        else:  # A merge takes all but the weights from its first model.
            paths = arriving.get("model1") or set().union(*arriving.values())
        if len(paths) > MAX_PATHS:
            name = name_of(self.wiring.prompt, node)
            raise WanSprintError(f"{name} chooses among {len(paths)} models, and WanSprint's limit is {MAX_PATHS}.")
        if MUST_COME_FIRST.match(kind):
            paths = {replace(path, place=(node, slot), consumer=None) for path in paths}
        parts = PARTS if kind == OPTIMIZE else PARTS & {kind}
        refused = node if REFUSED.search(kind) else None
        return {replace(path, parts=path.parts | parts, refused_node=path.refused_node or refused) for path in paths}

    def _add_sampler(self, node: str, paths: set[ModelPath]) -> None:
        has_one_place = len({path.place for path in paths}) == 1
        for path in sorted((path for path in paths if self.is_wan(path.loader[0], node)), key=repr):
            file = self.wiring.file_of(path.loader[0])
            if path.parts == PARTS:
                self.notes.append(f"{file} is sped up already.")
            elif path.refused_node:
                cause = f"WanSprint cannot be used with {name_of(self.wiring.prompt, path.refused_node)}"
                self.notes.append(f"{file} is left as it is: {cause}. Bypass that, and try again.")
            else:
                place = self.places.setdefault(path.place, Place(file))
                place.consumers.add(path.consumer or node)
                place.samplers.add(node)
                place.is_always_used &= has_one_place


def _missing_wires(wiring: Wiring, models: ModelPaths) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns wires and notes for the inputs of Optimize nodes that are empty although their outputs are used.

    An input gets a wire if exactly one kind of unused source in its graph fits it, and a note otherwise.
    """
    empty = [
        (node, name)
        for node in wiring.prompt
        if wiring.kind(node) == OPTIMIZE
        for slot, name in enumerate(INPUT_OF_OUTPUT[OPTIMIZE])
        if wiring.consumers[node, slot] and name not in wiring.prompt[node]["inputs"]
    ]
    if not empty:
        return [], []
    bits = {node: 1 << index for index, (node, _) in enumerate(empty)}
    upstream = wiring.from_ancestors(bits)
    unused = _unused_sources(wiring, models)
    taken: set[Output] = set()
    wires, notes = [], []
    for node, name in empty:
        choices: list[Output] = []
        for alike in unused[graph_of(node), name].values():
            while alike and alike[-1] in taken:  # Dropping them keeps a long workflow from taking quadratic time.
                alike.pop()
            # A source that depends on the node would close a cycle.
            usable = (out for out in reversed(alike) if out not in taken and not upstream[out[0]] & bits[node])
            choices += islice(usable, 1)
            if len(choices) == MAX_CHOICES:
                break
        if len(choices) == 1:
            [source] = choices
            taken.add(source)
            wires.append({"node": node, "name": name, "source": list(source), "file": wiring.file_of(source[0])})
        else:
            named = " or ".join(f"{wiring.file_of(each)} (#{each})" for each, _ in choices) or "its loader"
            notes.append(f"{name_of(wiring.prompt, node)} has nothing at its input {name}. Wire {named} to it.")
    return wires, notes


def _encoder_wires(wiring: Wiring, encoders: Encoders) -> Iterator[dict[str, Any]]:
    """Yields a wire for each Optimize node without a text encoder. All that take the encoder then take its output."""
    for node, entry in wiring.prompt.items():
        if wiring.kind(node) == OPTIMIZE and "clip" not in entry["inputs"] and not wiring.consumers[node, CLIP_OUTPUT]:
            source = encoders.take([node])
            if source:
                file = wiring.file_of(source[0])
                yield {"node": node, "name": "clip", "source": list(source), "file": file, "others": []}


def _unused_sources(wiring: Wiring, models: ModelPaths) -> dict[tuple[str, str], dict[str, list[Output]]]:
    """Returns the outputs that nothing takes, keyed by their graph and the input of Optimize that they fit.

    The outputs of nodes with equal settings share a list, in reverse order.
    """
    found = []
    for wire in ("VAE", "CLIP"):
        loaders = (node for node, types in wiring.types.items() if wire in types and not is_ours(wiring.prompt[node]))
        found += [((node, wiring.types[node].index(wire)), wire.lower()) for node in loaders]
    for output in dict.fromkeys(path.place for paths in models.paths.values() for path in paths):
        if models.is_wan(output[0]):
            expert = expert_of(wiring.file_of(output[0]))
            found += [(output, name) for name, own in zip(MODEL_INPUTS, EXPERTS, strict=True) if expert in (own, None)]
    unused = defaultdict[tuple[str, str], dict[str, list[Output]]](dict)
    for (node, slot), name in found:
        if not wiring.consumers[node, slot]:
            settings = json.dumps([wiring.kind(node), wiring.prompt[node]["inputs"], slot], sort_keys=True)
            unused[graph_of(node), name].setdefault(settings, []).insert(0, (node, slot))
    return unused


class Placement:
    """Groups the places into new Optimize nodes. A set of places is a bit mask, so that long workflows stay fast."""

    def __init__(self, wiring: Wiring, places: dict[Output, Place]) -> None:
        self.wiring = wiring
        self.places = places
        self.bits = {output: 1 << index for index, output in enumerate(places)}
        self.in_graph = self._masks({output: [graph_of(output[0])] for output in places})
        own = self._masks({output: [output[0]] for output in places})
        self.upstream = wiring.from_ancestors(own)
        self.downstream = wiring.from_descendants(own)

    def nodes(self, encoders: Encoders) -> Iterator[dict[str, Any]]:
        """Yields the inputs of each new node: one or two models, and their VAE and text encoder if those are free."""
        vaes = self._vaes()
        taken = set()
        for group in self._groups():
            node = {name: self._input(out, self.places[out]) for name, out in zip(MODEL_INPUTS, group, strict=False)}
            _, vae = min((vaes[output] for output in group if output in vaes), default=(0, None))
            if vae and vae not in taken:
                taken.add(vae)
                # A consumer that leads to one of these models keeps the stock VAE, or the wires would form a cycle.
                own = sum(self.bits[output] for output in group)
                consumers = {each for each in self.wiring.consumers[vae] if not self.downstream[each] & own}
                node["vae"] = self._input(vae, Place(self.wiring.file_of(vae[0]), consumers))
            clip = encoders.take([source for source, _ in group])
            if clip:
                node["clip"] = self._input(clip, Place(self.wiring.file_of(clip[0]), self.wiring.consumers[clip]))
            yield node

    def _groups(self) -> Iterator[list[Output]]:
        """Yields the places alone or in pairs. A pair is in one graph and samples one latent, high noise first."""
        outputs = list(self.places)
        stages = {output: self._sampling_nodes(place) for output, place in self.places.items()}
        same_latent = self.wiring.from_descendants(self._masks(stages), ("LATENT", *ANY_TYPE))
        experts = {output: expert_of(place.file) for output, place in self.places.items()}
        of_expert = self._masks({output: [expert] for output, expert in experts.items() if expert})
        free = sum(self.bits[output] for output, place in self.places.items() if place.is_always_used)
        paired = set()
        for output, place in self.places.items():
            if output in paired:
                continue
            free &= ~self.bits[output]
            partners = reduce(or_, (same_latent[stage] for stage in stages[output]))
            partners &= free & self.in_graph[graph_of(output[0])] & ~of_expert[experts[output] or ""]
            # Neither may feed the other. Outputs of the same node are in both masks, so they can still pair up.
            partners &= ~(self.upstream[output[0]] ^ self.downstream[output[0]])
            if partners and place.is_always_used:
                other = outputs[lowest_bit(partners)]
                paired.add(other)
                free &= ~self.bits[other]
                yield [other, output] if (experts[other], experts[output]) == EXPERTS else [output, other]
            else:
                yield [output]

    def _sampling_nodes(self, place: Place) -> set[str]:
        """Returns the nodes that sample with a model, directly or through a guider."""
        guiders = (node for node in place.samplers if "GUIDER" in self.wiring.types[node])
        outputs = ((node, slot) for node in guiders for slot in range(len(self.wiring.types[node])))
        return place.samplers.union(*(self.wiring.consumers[output] for output in outputs))

    def _vaes(self) -> dict[Output, tuple[int, Output]]:
        """Finds for each place the first stock VAE in its graph that decodes its latents, with the decoder's index."""
        wiring = self.wiring
        outputs = list(self.places)
        samplers = self._masks({output: place.samplers for output, place in self.places.items()})
        sampled_by = wiring.from_ancestors(samplers, ("LATENT", "GUIDER", *ANY_TYPE))
        is_sped_up = wiring.from_ancestors({node: 1 for node, entry in wiring.prompt.items() if is_ours(entry)})
        without_vae = self.in_graph.copy()
        found = {}
        for index, node in enumerate(wiring.prompt):
            vae = {wiring.type_of(output): output for output in wiring.inputs[node].values()}.get("VAE")
            if vae and "IMAGE" in wiring.types[node] and not is_sped_up[vae[0]]:
                graph = graph_of(vae[0])
                while sampled_by[node] & without_vae[graph]:
                    output = outputs[lowest_bit(sampled_by[node] & without_vae[graph])]
                    found[output] = (index, vae)
                    without_vae[graph] &= ~self.bits[output]
        return found

    def _masks(self, names: Mapping[Output, Iterable[str]]) -> defaultdict[str, int]:
        """Inverts a mapping from places to names into a mask of places for each name."""
        masks = defaultdict[str, int](int)
        for output, some in names.items():
            for name in some:
                masks[name] |= self.bits[output]
        return masks

    def _input(self, output: Output, place: Place) -> dict[str, Any]:
        """Describes one input of a new node. The `others` also take this output, and stay wired to it."""
        others = sorted(self.wiring.consumers[output] - place.consumers)
        return {"source": list(output), "file": place.file, "samplers": sorted(place.samplers), "others": others}
