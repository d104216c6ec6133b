"""Describes a prompt that has ended: what ran, at which quality, and in which stages its time went."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..prompt import OPTIMIZE, Prompt, input_wire_types, output_types, title_of, with_ancestors
from .reports import NodeReport

PROMPT = "Prompt"
LOADING = "Loading and compiling"
SAMPLING = "Sampling"
DECODING = "Decoding"
OTHERS = "Other nodes"
MAIN_STAGES = (PROMPT, LOADING, SAMPLING, DECODING)
LOADED_TYPES = {"MODEL", "CLIP", "VAE", "CLIP_VISION"}
SEPARATE_NODES = {"WanSprintQuantize", "WanSprintCompile", "WanSprintAttention", "WanSprintForecast"}
# A node with less than this share of the time gets no stage of its own.
SMALL_SHARE = 0.02


class JobStage(NamedTuple):
    name: str
    seconds: float
    node: str
    """This node took the largest part of it."""


@dataclass(frozen=True)
class FinishedJob:
    prompt: Prompt
    seconds: float
    times: Mapping[str, float]
    """The seconds of each node that ran. A cached node is not among them."""
    reports: Mapping[str, NodeReport]
    real_node: Callable[[str], str]
    """Gives the prompt's own node for one that it has expanded to."""

    def facts(self, kind: str) -> list[Any]:
        return [fact for report in self.reports.values() for fact in report.facts.get(kind, ())]

    def stage_of(self, node: str) -> str:
        """Tells a node's stage by its wires, so that other packs' nodes count too. Any other goes by its title."""
        given = set(output_types(self.prompt[node].get("class_type")))
        taken = input_wire_types(self.prompt, node)
        if given and given <= LOADED_TYPES:
            return LOADING
        if given == {"LATENT"} and taken & {"MODEL", "GUIDER"}:
            return SAMPLING
        if given == {"IMAGE"} and {"VAE", "LATENT"} <= taken:
            return DECODING
        if given == {"CONDITIONING"} and "CLIP" in taken:
            return PROMPT
        return title_of(self.prompt[node])

    @cached_property
    def stage_by_node(self) -> dict[str, str]:
        """The stage of each node that ran."""
        return {node: self.stage_of(node) for node in self.times}

    def nodes_in(self, stage: str) -> list[str]:
        return [node for node, its_stage in self.stage_by_node.items() if its_stage == stage]

    @cached_property
    def in_steps(self) -> dict[str, float]:
        """The seconds that each timed sampler spent in its steps. Two of our nodes may have timed the same steps."""
        found: dict[str, float] = {}
        for report in self.reports.values():
            own = defaultdict[str, float](float)
            for run in report.facts.get("samplers", ()):
                own[self.real_node(run["node"])] += run["step_s"] * len(run["steps_s"])
            found |= own
        return found

    def parts(self, nodes: Iterable[str]) -> list[JobStage]:
        """Returns each node's time under its stage. What a timed sampler spends outside its steps is loading."""
        parts = []
        for node in filter(self.times.__contains__, nodes):
            stage = self.stage_by_node[node]
            seconds = self.times[node]
            if stage == SAMPLING and node in self.in_steps:
                parts.append(JobStage(LOADING, max(0.0, seconds - self.in_steps[node]), node))
                seconds = self.in_steps[node]
            parts.append(JobStage(stage, seconds, node))
        return parts

    @cached_property
    def stages(self) -> list[JobStage]:
        """The main stages in their order, and then the other nodes, the slowest first."""
        stages = summed(self.parts(self.times))
        small = [each for each in stages if each.name not in MAIN_STAGES and each.seconds < SMALL_SHARE * self.seconds]
        return [each for each in stages if each not in small] + summed(each._replace(name=OTHERS) for each in small)

    @property
    def loading(self) -> float:
        return sum(stage.seconds for stage in self.stages if stage.name == LOADING)

    @property
    def loaders(self) -> list[str]:
        """The nodes that read a model's file in this job, as they do in a first one."""
        return [node for node in self.nodes_in(LOADING) if not input_wire_types(self.prompt, node) & LOADED_TYPES]

    @cached_property
    def qualities(self) -> list[str]:
        """The qualities that sampled, or else those that the prompt's Optimize nodes are set to."""
        used = (self.prompt[node] for node in with_ancestors(self.prompt, self.times))
        chosen = (entry["inputs"].get("quality") for entry in used if entry.get("class_type") == OPTIMIZE)
        sampled = {model["quality"] for model in self.facts("models")}
        return sorted(sampled or {quality for quality in chosen if isinstance(quality, str)})

    @cached_property
    def setting(self) -> str:
        """Says how the job was sped up, in words that can follow "the job ran"."""
        kinds = {self.prompt[node].get("class_type") for node in with_ancestors(self.prompt, self.times)}
        words = [f"at {' and '.join(self.qualities)} quality"] if self.qualities else []
        if kinds & SEPARATE_NODES:
            words.append("with WanSprint's separate nodes")
        return " ".join(words) or "without Optimize"


def summed(parts: Iterable[JobStage]) -> list[JobStage]:
    """Adds up the parts of each stage. The main stages come first, in their order."""
    by_name: dict[str, list[JobStage]] = {name: [] for name in MAIN_STAGES}
    for part in sorted(parts, key=lambda part: -part.seconds):
        by_name.setdefault(part.name, []).append(part)
    return [JobStage(name, sum(part.seconds for part in some), some[0].node) for name, some in by_name.items() if some]
