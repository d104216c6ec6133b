"""Starts a first compile when a prompt starts, so that it runs beside the text encoder and the loaders."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from comfy.model_management import get_torch_device
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...wansprint.attention.backends import AttentionSpec
from ...wansprint.engine.early import build_early, expecting_compile
from ...wansprint.kernels.triton_trial import start_triton
from ...wansprint.util.libraries import features
from .compat.patches import compute_dtype
from .model.wan_patcher import WanPatcher
from .prompt import ANY_TYPE, Prompt, input_wire_types, output_nodes, output_types, running_prompt, with_ancestors

FEATURE = "Compiling beside the text encoder"
COMPILING_NODES = ("WanSprintOptimize", "WanSprintCompile")
MODEL_WIRES = {"MODEL", "GUIDER"}


def start_compiling(model: WanPatcher) -> None:
    """Starts compiling for the recipe so far. If a later node changes the recipe, the sampler compiles for that one."""
    with features.using(FEATURE):
        context = get_executing_context()
        if context and _all_samplers_compile():
            meta = model.meta
            recipe = model.recipe
            running = PromptServer.instance.prompt_queue.currently_running
            build_early(
                recipe,
                meta.config,
                model.load_device,
                compute_dtype(model),
                kinds=[
                    recipe.block_kind(meta.config, block.index)
                    for block in meta.our_blocks
                    if block.is_on_graphs(recipe)
                ],
                small_dtype=meta.small_dtype,
                more_graphs=[embed.compiled_for for embed in meta.patch_embeds],
                is_wanted=lambda: any(item[1] == context.prompt_id for item in list(running.values())),
            )


@contextmanager
def compiling_after(model: WanPatcher) -> Iterator[None]:
    """Wraps the writing of a model's recipe, and then starts compiling for it."""
    with ExitStack() as spares:
        with features.using(FEATURE):
            if _all_samplers_compile():
                attention = AttentionSpec(model.load_device, compute_dtype(model), model.meta.config.head_size)
                spares.enter_context(expecting_compile(attention))
        yield
        start_compiling(model)


def nodes_to_run_first(prompt: Prompt) -> set[str]:
    """Returns the nodes that start a compile, and their ancestors. If there are any, Triton starts beside those."""
    compiling = [node for node, entry in prompt.items() if entry.get("class_type") in COMPILING_NODES]
    if compiling:
        start_triton(get_torch_device())
    return set(with_ancestors(prompt, compiling))


def _all_samplers_compile() -> bool:
    """Tells whether there are samplers, each with a compiled model. Any other would compete with the compilers."""
    prompt = running_prompt()
    samplers = [
        node
        for node in with_ancestors(prompt, output_nodes(prompt))
        if "LATENT" in output_types(prompt[node].get("class_type")) and input_wire_types(prompt, node) & MODEL_WIRES
    ]
    return bool(samplers) and all(_has_compiled_model(prompt, sampler) for sampler in samplers)


def _has_compiled_model(prompt: Prompt, sampler: str) -> bool:
    ancestors = with_ancestors(prompt, [sampler], lambda wire: wire in MODEL_WIRES or wire in ANY_TYPE)
    return any(prompt[node].get("class_type") in COMPILING_NODES for node in ancestors)
