"""Builds the Doctor's report, with what only ComfyUI knows: its own settings, and the MODEL."""

from collections.abc import Iterator
from pathlib import Path

import comfy.model_management as manager
import comfyui_version
import folder_paths
import torch
from comfy.cli_args import args, parser
from comfy.ldm.wan.model import WanModel
from comfy.model_patcher import ModelPatcher

from ...wansprint.doctor.files import describe_fit
from ...wansprint.doctor.report import as_text, examine
from ...wansprint.doctor.speed import speed_table
from ...wansprint.engine.recipe import Recipe
from ...wansprint.engine.reporter import Reporter
from ...wansprint.util.errors import size_text
from ...wansprint.util.versions import version_of
from ...wansprint.weights.job_plan import ram_for_files
from .compat.patches import compute_dtype
from .job import usual_vram
from .model.comfy_host import ComfyHost
from .model.wan_patcher import WanPatcher
from .model.wrap import wrap
from .prompt import MODEL_SUFFIXES, current_node, running_prompt, texts_in
from .stock_block import STOCK_BLOCKS
from .ui import status
from .ui.node_reporter import shown_by

LATENT_SHAPES = {"832×480×81": (1, 16, 21, 60, 104), "1280×720×81": (1, 16, 21, 90, 160)}


def diagnose(model: ModelPatcher | None, retime: bool, speed: bool) -> str:
    device = model.load_device if model else manager.get_torch_device()
    dtype = torch.float16 if device.type != "cpu" and manager.should_use_fp16(device) else torch.float32
    sections = {"ComfyUI": _comfyui(), "Model": _model(model) if model else (), "Files": _files(device)}
    with status.progress(current_node()) as update:
        update(0, "Trying the kernels")
        check = manager.throw_exception_if_processing_interrupted
        cancels = (manager.InterruptProcessingException,)
        table = speed_table(STOCK_BLOCKS, device, dtype, Reporter(shown_by(update)), ComfyHost())
        text = as_text(examine(device, dtype, sections, _advice(model), check, cancels, retime, table if speed else ()))
    status.say(current_node(), text)
    return text


def _comfyui() -> Iterator[str]:
    yield f"Version {comfyui_version.__version__}, VRAM state {manager.vram_state.name}"
    yield f"Frontend: {_frontend()}"
    # Only names are listed, since values may be paths, addresses or keys.
    flags = [
        name.replace("_", "-") for name, value in vars(args).items() if value and value != parser.get_default(name)
    ]
    yield f"Flags: {', '.join(sorted(flags)) or 'none'}"
    limit = int(manager.MAX_PINNED_MEMORY)
    pinned = f"{size_text(manager.TOTAL_PINNED_MEMORY)} of {size_text(limit)}" if limit > 0 else "off"
    yield f"Pinned RAM: {pinned}"


def _frontend() -> str:
    if args.front_end_root:
        return "a folder given by --front-end-root"
    if args.front_end_version != parser.get_default("front_end_version"):
        return f"{args.front_end_version.rpartition('@')[2]}, given by --front-end-version"
    return version_of("comfyui-frontend-package") or "not installed"


def _model(model: ModelPatcher) -> Iterator[str]:
    """Describes the model without naming a file, since people name LoRAs after themselves."""
    yield f"{type(model.model).__name__}, computed in {str(compute_dtype(model)).removeprefix('torch.')}"
    ours = wrap(model, checks_loras=False)
    net = ours.model.diffusion_model
    recipe = ours.recipe
    plan = ours.plan
    in_file = ", ".join(sorted({plan.tensors[name].format.text for name in plan.linears if "blocks." in name}))
    yield f"{len(net.blocks)} blocks, {net.dim} wide. From the file: {in_file}"
    yield f"Fused LoRAs: {len(recipe.loras)}. Patched weights: {len(ours.patches)}"
    yield f"Quantize: {recipe.quantization.format.text if recipe.quantization else 'no node'}"
    yield f"Compile: {recipe.compilation.backend if recipe.compilation else 'no node'}"
    yield f"Attention: {recipe.attention.mode if recipe.attention else 'no node'}"
    if ours.model.latent_format.latent_channels != 16:
        return
    size = ours.model_size()
    usable = manager.get_total_memory(ours.load_device) - manager.extra_reserved_memory()
    for name, shape in LATENT_SHAPES.items():
        need = ours.memory_required(shape)
        kept = min(1, max(0, usable - need) / size)
        yield f"{name} needs {size_text(need)}; up to {kept:.0%} of the {size_text(size)} of weights fit beside it"


def _files(device: torch.device) -> Iterator[str]:
    texts = {text for entry in running_prompt().values() for text in texts_in(entry["inputs"])}
    names = sorted(text for text in texts if text.lower().endswith(MODEL_SUFFIXES))

    def paths_in(*folders: str) -> list[Path]:
        found = (folder_paths.get_full_path(folder, name) for folder in folders for name in names)
        return [Path(path) for path in found if path]

    denoisers = paths_in("diffusion_models", "checkpoints")
    yield from describe_fit(
        denoisers, paths_in("text_encoders"), paths_in("loras", "vae"), usual_vram(device), ram_for_files()
    )


def _advice(model: ModelPatcher | None) -> Iterator[str]:
    if model and isinstance(model.get_model_object("diffusion_model"), WanModel):
        recipe = model.recipe if isinstance(model, WanPatcher) else Recipe()
        steps = {"Attention": recipe.attention, "Quantize": recipe.quantization, "Compile": recipe.compilation}
        missing = [f"WanSprint {name}" for name, step in steps.items() if step is None]
        if missing and not (isinstance(model, WanPatcher) and model.reporter.optimize):
            yield f"Pass this model through {missing[0] if len(missing) == 1 else 'WanSprint Optimize'}."
    if args.disable_pinned_memory:
        yield "For faster loading and streaming: start ComfyUI without --disable-pinned-memory."
