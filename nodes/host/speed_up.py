"""For Speed up this workflow: where a prompt needs an Optimize node. The canvas adds them.

The place is right after the loader. There, one node serves every sampler and both sides of a switch, a changed LoRA
leaves the other expert's result cached, and the patches that must follow our nodes do.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, reduce
from itertools import islice
from operator import or_
from pathlib import Path
from typing import Any

import folder_paths

from ...wansprint.lora.match import EXPERTS, expert_of
from ...wansprint.util.errors import WanSprintError
from ...wansprint.util.tensor_file import read_header
from .prompt import ANY_TYPE, is_ours
from .stock_prompt import SPEED_UPS
from .wiring import Output, Wiring, graph_of

ROUTE = "/wansprint/speed_up"

OPTIMIZE, MODELS = "WanSprintOptimize", ("model", "model_low")
PARTS = frozenset({"WanSprintQuantize", "WanSprintCompile", "WanSprintAttention"})
# For each output, the input that it comes from.
TWO_EXPERTS = {OPTIMIZE: SPEED_UPS[OPTIMIZE], "WanSprintFuseLightx2v": ("model_high", "model_low")}
COMES_FIRST = re.compile(r"SelectModelDevice|ModelMerge")
REFUSED = re.compile(r"MultiGPU_WorkUnits")
WAN_NAME = re.compile(r"(?<![a-z])wan(video|(?![a-z]))", re.IGNORECASE)
# A node that gives nothing else only passes a model on, or reads its schedule.
NOT_SAMPLED = {"MODEL", "CLIP", "SIGMAS", *ANY_TYPE}
MOST_PATHS, MOST_CHOICES = 32, 4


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
    wiring = Wiring(prompt)
    models = ModelPaths(wiring)
    wires, unclear = _missing_wires(wiring, models)
    notes = [*models.notes, *unclear]
    if any(wiring.kind(node).startswith("WanVideoModelLoader") for node in prompt):
        notes.append("WanVideoWrapper's loader has a model type of its own, which WanSprint cannot take.")
    if not models.places and not notes:
        notes.append("No Wan model goes to a sampler here. Nodes that are bypassed or muted do not count.")
    return {"nodes": list(Placement(wiring, models.places).nodes()), "wires": wires, "notes": [*dict.fromkeys(notes)]}


class ModelPaths:
    """Follows each model from its loader to its samplers, and finds the `places` that need an Optimize node."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.paths: dict[Output, set[ModelPath]] = {}
        self.places: dict[Output, Place] = {}
        self.notes: list[str] = []
        self._in_header = cache(_is_wan_by_header)
        encoders = {node: 1 for node, entry in wiring.prompt.items() if entry["inputs"].get("type") == "wan"}
        self._has_wans_encoder = wiring.from_before(encoders, ("CONDITIONING", "CLIP", "HOOKS"))
        for node in wiring.order:
            arriving = {
                name: {replace(path, first=path.first or node) for path in self.paths[output]}
                for name, output in wiring.inputs[node].items()
                if output in self.paths
            }
            if not is_ours(wiring.prompt[node]) and set(wiring.types[node]) - NOT_SAMPLED:
                for found in arriving.values():
                    self._add_sampler(node, found)
            self._pass_on(node, arriving)

    def is_wan(self, loader: str, sampler: str | None = None) -> bool:
        """The file tells. If it is not there yet, or is GGUF, its name does, or the text encoder of the sampler."""
        if is_ours(self.wiring.prompt[loader]):
            return True
        file = self.wiring.file_of(loader)
        if (answer := self._in_header(file)) is not None:
            return answer
        return bool(WAN_NAME.search(file) or (sampler and self._has_wans_encoder[sampler]))

    def _pass_on(self, node: str, arriving: dict[str, set[ModelPath]]) -> None:
        kind = self.wiring.kind(node)
        types = self.wiring.types[node] or ["*"]  # a node that is not installed may well pass the model on
        for output in ((node, number) for number, wire in enumerate(types) if wire in ("MODEL", *ANY_TYPE)):
            if not arriving:
                if types[output[1]] == "MODEL":
                    self.paths[output] = {ModelPath(output, output)}
                continue
            if kind in TWO_EXPERTS:
                found = arriving.get(TWO_EXPERTS[kind][output[1]], set())
            else:  # a merge takes all but the weights from its first model
                found = arriving.get("model1") or set().union(*arriving.values())
            if len(found) > MOST_PATHS:
                name = self.wiring.name(node)
                raise WanSprintError(
                    f"{name} chooses among {len(found)} models, and WanSprint's limit is {MOST_PATHS}."
                )
            if COMES_FIRST.match(kind):
                found = {replace(path, place=output, first=None) for path in found}
            parts = PARTS if kind == OPTIMIZE else PARTS & {kind}
            obstacle = node if REFUSED.search(kind) else None
            self.paths[output] = {
                replace(path, parts=path.parts | parts, obstacle=path.obstacle or obstacle) for path in found
            }

    def _add_sampler(self, node: str, paths: set[ModelPath]) -> None:
        has_one_place = len({path.place for path in paths}) == 1
        for path in sorted((path for path in paths if self.is_wan(path.loader[0], node)), key=repr):
            file = self.wiring.file_of(path.loader[0])
            if path.parts == PARTS:
                self.notes.append(f"{file} is sped up already.")
            elif path.obstacle:
                cause = f"WanSprint cannot be used with {self.wiring.name(path.obstacle)}"
                self.notes.append(f"{file} is left as it is: {cause}. Bypass that, and try again.")
            else:
                place = self.places.setdefault(path.place, Place(file))
                place.takers.add(path.first or node)
                place.samplers.add(node)
                place.is_needed_always &= has_one_place


def _is_wan_by_header(file: str) -> bool | None:
    for folder in ("diffusion_models", "checkpoints"):
        if path := folder_paths.get_full_path(folder, file):
            try:
                return any(key.endswith("head.modulation") for key in read_header(Path(path), file)[0])
            except WanSprintError:
                break
    return None


def _missing_wires(wiring: Wiring, models: ModelPaths) -> tuple[list[dict[str, Any]], list[str]]:
    """Finds the inputs of Optimize nodes that are empty although their outputs are used.

    Each gets the one source in its graph that fits and that nothing else takes. Where there is none, or several that
    differ, it gets a note.
    """
    empty = [
        (node, name)
        for node in wiring.prompt
        if wiring.kind(node) == OPTIMIZE
        for number, name in enumerate(SPEED_UPS[OPTIMIZE])
        if wiring.takers[node, number] and name not in wiring.prompt[node]["inputs"]
    ]
    if not empty:
        return [], []
    bits = {node: 1 << index for index, (node, _) in enumerate(empty)}
    comes_after, spare = wiring.from_before(bits), _spare_sources(wiring, models)
    wires, notes, taken = [], [], set[Output]()
    for node, name in empty:
        kinds = spare[graph_of(node), name].values()
        for alike in islice(kinds, MOST_CHOICES):
            while alike and alike[-1] in taken:
                alike.pop()
        fitting = (
            (o for o in reversed(alike) if o not in taken and not comes_after[o[0]] & bits[node]) for alike in kinds
        )
        choices = list(islice(filter(None, (next(each, None) for each in fitting)), MOST_CHOICES))
        if len(choices) == 1:
            taken.add(source := choices[0])
            wires.append({"node": node, "name": name, "source": list(source), "file": wiring.file_of(source[0])})
        else:
            named = " or ".join(f"{wiring.file_of(each)} (#{each})" for each, _ in choices) or "its loader"
            notes.append(f"{wiring.name(node)} has nothing at its input {name}. Wire {named} to it.")
    return wires, notes


def _spare_sources(wiring: Wiring, models: ModelPaths) -> dict[tuple[str, str], dict[str, list[Output]]]:
    """Gives the outputs that nothing takes, by their graph and the input of Optimize that they fit.

    Those of nodes with the same settings are listed together, the first one last.
    """
    vaes = (node for node, types in wiring.types.items() if "VAE" in types and not is_ours(wiring.prompt[node]))
    found = [((node, wiring.types[node].index("VAE")), "vae") for node in vaes]
    for output in dict.fromkeys(path.place for paths in models.paths.values() for path in paths):
        if models.is_wan(output[0]):
            expert = expert_of(wiring.file_of(output[0]))
            found += [(output, name) for name, own in zip(MODELS, EXPERTS, strict=True) if expert in (own, None)]
    spare = defaultdict[tuple[str, str], dict[str, list[Output]]](dict)
    for (node, slot), name in found:
        if not wiring.takers[node, slot]:
            settings = json.dumps([wiring.kind(node), wiring.prompt[node]["inputs"], slot], sort_keys=True)
            spare[graph_of(node), name].setdefault(settings, []).insert(0, (node, slot))
    return spare


class Placement:
    """Shares out the places among new Optimize nodes. A set of places is a number with one bit for each."""

    def __init__(self, wiring: Wiring, places: dict[Output, Place]) -> None:
        self.wiring, self.places = wiring, places
        self.bits = {output: 1 << index for index, output in enumerate(places)}
        sources = self._marks({output: [output[0]] for output in places})
        self.earlier, self.later = wiring.from_before(sources), wiring.from_after(sources)

    def nodes(self) -> Iterator[dict[str, Any]]:
        """Gives each new node as its inputs."""
        taken = set()
        for group in self._groups():
            node = {name: self._described(out, self.places[out]) for name, out in zip(MODELS, group, strict=False)}
            vaes = (self._vaes[output] for output in group if output in self._vaes)
            if (vae := min(vaes, default=(0, None))[1]) and vae not in taken:
                taken.add(vae)
                own = sum(map(self.bits.__getitem__, group))
                takers = {each for each in self.wiring.takers[vae] if not self.later[each] & own}
                node["vae"] = self._described(vae, Place(self.wiring.file_of(vae[0]), takers))
            yield node

    def _groups(self) -> Iterator[list[Output]]:
        """Two models share a node, the high-noise one first, if they are in one graph and work on one latent."""
        outputs, stages = list(self.places), {output: self._stages(place) for output, place in self.places.items()}
        follow = self.wiring.from_after(self._marks(stages), ("LATENT", *ANY_TYPE))
        experts = {output: expert_of(place.file) for output, place in self.places.items()}
        in_graph = self._marks({output: [graph_of(output[0])] for output in outputs})
        named_as = self._marks({output: [expert] for output, expert in experts.items() if expert})
        waiting = sum(self.bits[output] for output, place in self.places.items() if place.is_needed_always)
        paired = set()
        for output in (output for output in outputs if output not in paired):
            fitting = reduce(or_, (follow[stage] for stage in stages[output])) & in_graph[graph_of(output[0])]
            wired = self.earlier[output[0]] ^ self.later[output[0]]  # which leaves out the same node's other outputs
            waiting &= ~self.bits[output]
            fitting &= waiting & ~wired & ~named_as[experts[output] or ""]
            if not (fitting and self.places[output].is_needed_always):
                yield [output]
                continue
            paired.add(other := outputs[_lowest(fitting)])
            waiting &= ~self.bits[other]
            yield [other, output] if (experts[other], experts[output]) == EXPERTS else [output, other]

    def _stages(self, place: Place) -> set[str]:
        """Gives the nodes that sample with a model, also through a guider."""
        outputs = ((node, slot) for node in place.samplers for slot in range(len(self.wiring.types[node])))
        guiders = (output for output in outputs if "GUIDER" in self.wiring.types[output[0]])
        return place.samplers.union(*(self.wiring.takers[output] for output in guiders))

    @cached_property
    def _vaes(self) -> dict[Output, tuple[int, Output]]:
        """For each place, the first VAE in its graph that decodes its latents and is not sped up, after its rank."""
        wiring, outputs, found = self.wiring, list(self.places), {}
        samplers = self._marks({output: place.samplers for output, place in self.places.items()})
        sampled = wiring.from_before(samplers, ("LATENT", "GUIDER", *ANY_TYPE))
        is_sped_up = wiring.from_before({node: 1 for node, entry in wiring.prompt.items() if is_ours(entry)})
        waiting = self._marks({output: [graph_of(output[0])] for output in outputs})
        for rank, node in enumerate(wiring.prompt):
            vae = {wiring.type_of(output): output for output in wiring.inputs[node].values()}.get("VAE")
            if vae and "IMAGE" in wiring.types[node] and not is_sped_up[vae[0]]:
                while served := sampled[node] & waiting[graph_of(vae[0])]:
                    found[output := outputs[_lowest(served)]] = rank, vae
                    waiting[graph_of(vae[0])] &= ~self.bits[output]
        return found

    def _marks(self, names: Mapping[Output, Iterable[str]]) -> defaultdict[str, int]:
        """From some names for each place to the places for each name."""
        marks = defaultdict[str, int](int)
        for output, some in names.items():
            for name in some:
                marks[name] |= self.bits[output]
        return marks

    def _described(self, output: Output, place: Place) -> dict[str, Any]:
        """`others` take this output too, and are not to get Optimize's."""
        others = sorted(self.wiring.takers[output] - place.takers)
        return {"source": list(output), "file": place.file, "samplers": sorted(place.samplers), "others": others}


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1
