"""Writes a MODEL's weights, fused and quantized, as a file for stock ComfyUI's loader."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path, PureWindowsPath

import comfy.model_management
import folder_paths
from comfy.model_patcher import ModelPatcher

from ...wansprint.engine.metadata import metadata_of
from ...wansprint.quant.quantization import saved_format
from ...wansprint.util.errors import WanSprintError, encodable, first_line
from ...wansprint.util.libraries import features
from ...wansprint.util.new_file import check_name, new_file, numbered
from ...wansprint.weights.checkpoint import Checkpoint, describe_errors
from .compat.patches import Fused
from .compat.refusals import check_loadable
from .model.summary import say_loras
from .model.wan_patcher import WanPatcher
from .model.wrap import wrap
from .prompt import cache_key, current_node, running_prompt
from .ui import status

MAX_PREFIX = 200
# This holds one layer's fp32 sum, a copy to measure the error against, and the temporaries of rounding.
WORK_VRAM = 2 << 30
REWRITING = "Saving a removed file again"
# The canvas fills in `%date:yyyy-MM-dd%` only for stock's save nodes. These are its letters.
DATE = re.compile(r"%date:([^%]*)%")
DATE_FIELDS = {"y": "year", "M": "month", "d": "day", "h": "hour", "m": "minute", "s": "second"}
DATE_FIELD = re.compile(r"yyyy|yy|([Mdhms])\1?")

written: dict[tuple[str, bytes], Path] = {}
"""Holds the file that a Save node last wrote for each of its settings."""
missed_at: dict[tuple[str, bytes], int] = {}


def fingerprint() -> int:
    """Returns a value that changes when the running node's file is gone, so that ComfyUI has it written again."""
    with features.using(REWRITING):
        key = cache_key(running_prompt(), current_node())
        if key in written and not written[key].exists():
            del written[key]
            missed_at[key] = time.time_ns()
        return missed_at.get(key, 0)
    return 0


def save(model: ModelPatcher, prefix: str, metadata: Mapping[str, str]) -> dict[str, object]:
    """Saves the model, and returns the node's entry in `/history`."""
    if model.injections:
        key = next(iter(model.injections))
        raise WanSprintError(f"The patch '{key}' changes no weight, so it cannot be saved. Use a plain LoRA loader.")
    model = wrap(model)
    node = current_node()
    check_loadable(model)
    folder, names = _place(DATE.sub(_date, prefix))
    model.reporter.repeat()
    say_loras(model.reporter, model.recipe, model.expert)
    model.report_left_out()
    if model.load_device.type != "cpu":  # before the specs are made, which would hold a loaded source on the card
        comfy.model_management.free_memory(WORK_VRAM, model.load_device)
    store = model.new_store()
    tensors = model.meta.net.state_dict()
    jobs = [(store.spec(name), saved_format(store.plan.formats[name], like.dtype)) for name, like in tensors.items()]
    checkpoint = Checkpoint(jobs, {**metadata, **_metadata(model)})

    with status.progress(node) as update, new_file(folder, names, checkpoint.size) as target:

        def on_progress(fraction: float) -> None:
            update(fraction, f"Saving, {fraction:.0%}")

        errors = checkpoint.write(target.file, store.device, store.pinned, on_progress)
    saved = target.path.relative_to(folder_paths.get_output_directory())
    with features.using(REWRITING):
        written[cache_key(running_prompt(), node)] = target.path
    headline = f"Saved {saved.as_posix()}, {checkpoint.size / 2**30:.2f} GiB."
    text = "\n".join([headline, _how_to_load(target.path), *_remarks(model, errors)])
    status.say(node, text)
    subfolder = "/".join(saved.parts[:-1])
    return {"text": [text], "files": [{"filename": saved.name, "subfolder": subfolder, "type": "output"}]}


def _date(pattern: re.Match[str]) -> str:
    now = datetime.now()

    def field(letters: re.Match[str]) -> str:
        value = getattr(now, DATE_FIELDS[letters[0][0]])
        return str(value % 100 if letters[0] == "yy" else value).zfill(len(letters[0]))

    return DATE_FIELD.sub(field, pattern[1])


def _how_to_load(path: Path) -> str:
    folders = (Path(folder).resolve() for folder in folder_paths.get_folder_paths("diffusion_models"))
    if any(path.resolve().is_relative_to(folder) for folder in folders):
        return "Press R to refresh the lists, and Load Diffusion Model offers it."
    return "Load Diffusion Model will not list it there. Move it to models/diffusion_models, and press R."


def _place(prefix: str) -> tuple[Path, Iterator[str]]:
    """Returns the folder, and the file names to try. Both kinds of slash separate folders on every system."""
    output = Path(folder_paths.get_output_directory())
    path = PureWindowsPath(prefix)
    if not path.name.strip() or len(prefix) > MAX_PREFIX or any(c in '<>"|?*' or c < " " for c in prefix):
        raise WanSprintError(f'filename_prefix needs a name of up to {MAX_PREFIX} characters, without < > " | ? *.')
    if encodable(prefix) != prefix:
        raise WanSprintError(f"filename_prefix is not valid Unicode: {prefix}. Type it again.")
    if path.anchor or ".." in path.parts:
        raise WanSprintError("filename_prefix must stay inside the output folder. Write it like diffusion_models/wan.")
    if ":" in prefix:
        raise WanSprintError(f"filename_prefix gives {prefix}, and a file's name cannot have a colon. Use a hyphen.")
    try:
        if not (output / path.as_posix()).parent.resolve().is_relative_to(output.resolve()):
            raise WanSprintError("filename_prefix leads out of the output folder through a link. Choose another.")
        folder, stem, counter, *_ = folder_paths.get_save_image_path(path.as_posix(), os.fspath(output))
    except OSError as error:
        raise WanSprintError(f"The folder for filename_prefix cannot be made: {first_line(error)}") from None
    check_name(Path(folder, next(numbered(stem, counter, ".safetensors"))))
    return Path(folder), numbered(stem, counter, ".safetensors")


def _metadata(model: WanPatcher) -> dict[str, str]:
    config = model.model.model_config
    settings = {**{name: config.unet_config[name] for name in ("eps", "num_heads")}, **type(config).unet_config}
    by_others = sum(any(not isinstance(patch[1], Fused) for patch in patches) for patches in model.patches.values())
    return metadata_of(model.recipe, replace(model.origin, expert=model.expert), settings, by_others)


def _remarks(model: WanPatcher, errors: Mapping[str, float]) -> list[str]:
    unquantized = "No layer is FP8. Put WanSprint Quantize before this node for a smaller file."
    lines = [describe_errors(errors) if errors else unquantized]
    remark = model.recipe.quantization and model.recipe.quantization.saving_remark()
    if remark:
        lines.append(remark)
    if any(format.is_packed for format in model.plan.formats.values()):
        lines.append("Layers that the source holds in a format of its own, such as GGUF's, are saved decoded.")
    return [*lines, "The file holds weights only: keep nodes for shift, guidance, attention and compiling."]
