"""Reads prompts in API format: what a node is, and what leads to it."""

import graphlib
import hashlib
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context

from ...wansprint.util.errors import WanSprintError

Node = dict[str, Any]
Prompt = dict[str, Node]
Link = list[Any]
"""A link is a node's id and the number of its output."""

# Switches have outputs of these types, and so do nodes that are not installed.
ANY_TYPE = ("*", "COMFY_MATCHTYPE_V3")
MODEL_SUFFIXES = (".gguf", ".safetensors", ".sft", ".pt", ".pth", ".ckpt")
MAX_NODES = 10_000
OPTIMIZE = "WanSprintOptimize"
COMPARE = "WanSprintCompare"
TIMER = "WanSprintStepTimer"
# These nodes only make a job faster. Without one, each output is the input at its position here.
SPEED_UPS = {
    OPTIMIZE: ("model", "model_low", "vae", "clip"),
    "WanSprintVAE": ("vae",),
    "WanSprintQuantize": ("model",),
    "WanSprintCompile": ("model",),
    "WanSprintAttention": ("model",),
    "WanSprintForecast": ("model",),
    "WanSprintXformers": ("model",),
    "WanSprintExecutor": ("model",),
    "WanSprintQuantizeTextEncoder": ("clip",),
}


def current_node() -> str:
    context = get_executing_context()
    return "" if context is None else context.node_id


def current_prompt() -> str:
    """Returns the id of the running prompt."""
    context = get_executing_context()
    return "" if context is None else context.prompt_id


def running_prompt() -> Prompt:
    """Returns the running prompt, including the nodes that others have expanded to. It uses a private ComfyUI API."""
    from comfy_execution.progress import get_progress_state

    running = get_progress_state().dynprompt
    return {node: running.get_node(node) for node in running.all_node_ids()}


def title_of(entry: Mapping[str, Any]) -> str:
    meta = entry.get("_meta")
    return str(meta["title"] if isinstance(meta, dict) and "title" in meta else entry.get("class_type"))


def name_of(prompt: Prompt, node: str) -> str:
    return f"{title_of(prompt[node])} #{node}"


def is_ours(entry: Mapping[str, Any]) -> bool:
    return str(entry.get("class_type")).startswith("WanSprint")


def class_of(kind: object) -> Any:
    """Returns a node's class, or None. The import is dynamic, since mypy takes ComfyUI's `nodes` for our folder."""
    return importlib.import_module("nodes").NODE_CLASS_MAPPINGS.get(kind) if isinstance(kind, str) else None


def input_types(kind: str) -> dict[str, str]:
    """Returns each input's type as a plain string, since some packs' types claim to equal every other."""
    groups = class_of(kind).INPUT_TYPES()
    return {name: f"{spec[0]}" for group in ("required", "optional") for name, spec in groups.get(group, {}).items()}


def output_types(kind: object) -> list[str]:
    return [f"{output}" for output in getattr(class_of(kind), "RETURN_TYPES", ())]


def type_of(prompt: Prompt, link: Link) -> str:
    return dict(enumerate(output_types(prompt[link[0]].get("class_type")))).get(link[1], "*")


def links_into(prompt: Prompt, node: str) -> dict[str, Link]:
    """Returns the links into a node, keyed by the input's name."""
    return {
        name: value for name, value in prompt[node].get("inputs", {}).items() if is_link(value) and value[0] in prompt
    }


def input_wire_types(prompt: Prompt, node: str) -> set[str]:
    return {type_of(prompt, link) for link in links_into(prompt, node).values()}


def sources_of(prompt: Prompt, node: str) -> list[str]:
    return [link[0] for link in links_into(prompt, node).values()]


def output_nodes(prompt: Prompt) -> list[str]:
    return [node for node, entry in prompt.items() if getattr(class_of(entry.get("class_type")), "OUTPUT_NODE", False)]


def with_ancestors(prompt: Prompt, nodes: Iterable[str], follow: Callable[[str], bool] | None = None) -> list[str]:
    """Returns the nodes and their ancestors, the nearest first. `follow` picks the wires by their type."""
    found = list(dict.fromkeys(nodes))
    seen = set(found)
    for node in found:
        for link in links_into(prompt, node).values():
            if link[0] not in seen and (follow is None or follow(type_of(prompt, link))):
                seen.add(link[0])
                found.append(link[0])
    return found


def cache_key(prompt: Prompt, node: str) -> tuple[str, bytes]:
    """Returns a node's id with a hash of it and all its ancestors, by which ComfyUI too would find its result."""
    entries = [
        (each, prompt[each].get("class_type"), prompt[each].get("inputs")) for each in with_ancestors(prompt, [node])
    ]
    return node, hashlib.sha256(ascii(entries).encode()).digest()


def texts_in(value: object) -> Iterator[str]:
    """Yields the strings in a node's inputs at any depth, since some loaders take rows of settings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and not is_link(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def in_order(prompt: Any) -> list[str]:
    """Validates a prompt that a client sent, and returns its nodes in topological order."""
    if not isinstance(prompt, dict):
        raise WanSprintError('Send {"prompt": ...}, with a workflow in API format.')
    if len(prompt) > MAX_NODES:
        raise WanSprintError(f"The workflow has {len(prompt):,} nodes, and WanSprint's limit is {MAX_NODES:,}.")
    for node, entry in prompt.items():
        if not isinstance(entry, dict) or not isinstance(entry.get("inputs"), dict):
            raise WanSprintError(f"{node} is no node with inputs. The workflow must be in API format.")
    sources = {node: sources_of(prompt, node) for node in prompt}
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise WanSprintError(f"The nodes {', '.join(error.args[1][1:])} are wired in a circle.") from None
