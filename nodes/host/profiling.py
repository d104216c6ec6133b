"""What the Profile node does: measures a MODEL's block, reports it, and draws it."""

import json
import logging
from pathlib import Path
from typing import NamedTuple

import comfy.model_management
import folder_paths
import numpy as np
import torch
from comfy.model_patcher import ModelPatcher
from PIL import Image
from torch import Tensor

from ...wansprint.graph.green import sm_count
from ...wansprint.graph.profile.charts import check_charts, save_charts
from ...wansprint.graph.profile.grid import Grid, parse_sms, parse_tokens
from ...wansprint.graph.profile.profiler import Profiler
from ...wansprint.graph.profile.results import FILE, Profile
from ...wansprint.graph.profile.summary import fault_texts, headline_texts, plain_table
from . import status
from .profiled_block import WARNING, ProfiledBlock

log = logging.getLogger(__name__)

FOLDER = "wansprint_profiles"


class Result(NamedTuple):
    images: Tensor
    text: str
    ui: dict[str, object]


def profile(model: ModelPatcher, token_counts: str, sm_counts: str, warmup: int, runs: int, seconds: float) -> Result:
    block, node = ProfiledBlock.of(model), status.current_node()
    tokens = parse_tokens(token_counts, 2 * model.model.latent_format.spacial_downscale_ratio)
    grid = Grid(tokens, parse_sms(sm_counts, sm_count(model.load_device)), warmup, runs, seconds)
    check_charts()
    output = Path(folder_paths.get_output_directory())
    with status.progress(node) as update:

        def on_progress(fraction: float, text: str) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            update(0.95 * fraction, f"Timing {text}")

        try:
            profiler = Profiler(block.subject(tokens), grid, output / FOLDER, on_progress)
            folder = profiler.folder.relative_to(output).as_posix()
            resumed = profiler.profile["resumed"]
            where = f"Results: {folder}." + f" Resumed with {resumed} of them." * bool(resumed)
            status.say(node, where)
            found = profiler.run()
        finally:
            model.cleanup()
        update(0.95, "Drawing the charts")
        charts = list(save_charts(found, profiler.folder))
    lines = _lines(found)
    for text, level in lines:
        status.say(node, text, level)
    log.info("WanSprint: %s", plain_table(found))
    files = [{"filename": name, "subfolder": folder, "type": "output"} for name in (FILE, *(c.name for c in charts))]
    ui: dict[str, object] = {"text": ["\n".join([where, *(text for text, _ in lines)])], "files": files}
    ui["warnings"] = [text for text, level in lines if level == logging.WARNING]  # for when the node is cached
    return Result(torch.stack([_pixels(chart) for chart in charts]), json.dumps(found), ui)


def _lines(found: Profile) -> list[tuple[str, int]]:
    lines = [(text, status.RESULT) for text in headline_texts(found)]
    if not found["no_partitions"]:
        counts = ", ".join(f"{row['granted']} (asked for {row['asked']})" for row in found["partitions"])
        lines.append((f"SMs: {counts}.", logging.INFO))
    lines += [(text, logging.WARNING) for text in fault_texts(found)]
    return [
        *lines,
        *((note, logging.WARNING if note.startswith(WARNING) else status.DETAIL) for note in found["notes"]),
    ]


def _pixels(path: Path) -> Tensor:
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image.convert("RGB"))) / 255
