"""Computes the Compare node's figures and side-by-side video, and writes a file of it for the node's player."""

import json
import logging
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management as manager
import folder_paths
import torch
import torch.nn.functional as F
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker
from torch import Tensor

from ...wansprint.engine.reporter import RESULT, Level
from ...wansprint.util.codes import Code
from ...wansprint.util.libraries import features
from ...wansprint.util.quality import DIFFERENCE_GAIN, score, side_by_side
from ...wansprint.util.video import write_video
from .prompt import current_node, links_into, running_prompt
from .ui import status

WAN_FPS = 16.0
MIN_FPS, MAX_FPS = 1.0, 240.0
# Three such frames side by side are the most that Windows' H.264 decoder takes.
PLAYER_WIDTH, PLAYER_HEIGHT = 1360, 2304
# The encoding is close to lossless, or the wipe would show the codec's differences.
PLAYER_ENCODING = {"crf": "8", "preset": "veryfast"}


def compare(reference: Tensor, candidate: Tensor, fps: float, other_seed: Tensor | None) -> io.NodeOutput:
    measure = partial(
        score, device=manager.get_torch_device(), on_frame=manager.throw_exception_if_processing_interrupted
    )
    scores = measure(reference, candidate)
    other_psnr = None
    if other_seed is not None:
        other_psnr = measure(reference, other_seed, name="other_seed").psnr
    verdict: tuple[str, Level] = (scores.verdict, RESULT if scores.is_close else Code.VIDEOS_DIFFER)
    ui = status.say_as_output([verdict, *((line, logging.INFO) for line in scores.describe(other_psnr))])
    player = _for_player(reference, candidate, min(max(fps, MIN_FPS), MAX_FPS))
    ui["comparison"] = [{**asdict(scores), **player, "other_seed_psnr": other_psnr}]
    video = _video(reference, candidate) if is_video_wanted() else ExecutionBlocker("Compare's video was not wired.")
    return io.NodeOutput(video, json.dumps(asdict(scores)), ui=ui)


def is_video_wanted() -> bool:
    """Tells whether a node takes the running Compare's first output, which is three times a video's size."""
    with features.using("Sparing Compare's RAM"):
        prompt = running_prompt()
        own = current_node()
        return own not in prompt or any([own, 0] in links_into(prompt, node).values() for node in prompt)
    return True


def _frames(reference: Tensor, candidate: Tensor) -> Iterator[Tensor]:
    for pair in zip(reference, candidate, strict=True):
        manager.throw_exception_if_processing_interrupted()
        yield side_by_side(*pair)


def _video(reference: Tensor, candidate: Tensor) -> Tensor:
    frames, height, width, _ = reference.shape
    video = torch.empty(frames, height, 3 * width, 3)
    for target, frame in zip(video, _frames(reference, candidate), strict=True):
        target.copy_(frame)
    return video


def _for_player(reference: Tensor, candidate: Tensor, fps: float) -> dict[str, Any]:
    """Writes two [frames, height, width, 3] videos side by side as H.264, which needs even sizes."""
    frames, height, width, _ = reference.shape
    scale = min(1, PLAYER_WIDTH / width, PLAYER_HEIGHT / height)
    even_height, even_width = (2 * max(1, round(side * scale / 2)) for side in (height, width))

    def resized(frame: Tensor) -> Tensor:
        if (even_height, even_width) == (height, width):
            return frame
        return F.interpolate(frame.movedim(-1, 0)[None], (even_height, 3 * even_width), mode="area")[0].movedim(0, -1)

    folder = Path(folder_paths.get_temp_directory())
    folder.mkdir(parents=True, exist_ok=True)
    rate = Fraction(fps).limit_denominator(1001)
    arrays = (resized(frame).numpy() for frame in _frames(reference, candidate))
    path = write_video(arrays, rate, folder, [f"WanSprint_compare_{uuid.uuid4().hex}.mp4"], PLAYER_ENCODING)
    file = {"filename": path.name, "subfolder": "", "type": "temp"}
    return {"file": file, "frames": frames, "fps": float(rate), "difference_gain": DIFFERENCE_GAIN}
