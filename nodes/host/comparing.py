"""What the Compare node does: the figures, the side-by-side video, and a file of it for the node's player."""

import json
import logging
import uuid
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import torch.nn.functional as F
from comfy_api.latest import io
from torch import Tensor

from ...wansprint.engine.reporter import RESULT, Level
from ...wansprint.util.codes import Code
from ...wansprint.util.quality import DIFFERENCE_GAIN, score, side_by_side
from ...wansprint.util.video import write_video
from .ui import status

WAN_FPS, LEAST_FPS, MOST_FPS = 16.0, 1.0, 240.0
# Three such frames side by side are the most that Windows' H.264 decoder takes.
PLAYER_WIDTH, PLAYER_HEIGHT = 1360, 2304
# Close to lossless, or the wipe would show the codec's differences.
PLAYER_ENCODING = {"crf": "8", "preset": "veryfast"}


def compare(reference: Tensor, candidate: Tensor, fps: float) -> io.NodeOutput:
    manager = comfy.model_management
    scores = score(reference, candidate, manager.get_torch_device(), manager.throw_exception_if_processing_interrupted)
    verdict: tuple[str, Level] = (scores.verdict, RESULT if scores.is_close else Code.VIDEOS_DIFFER)
    ui = status.say_as_output([verdict, *((line, logging.INFO) for line in scores.describe())])
    video = side_by_side(reference, candidate)
    ui["comparison"] = [{**asdict(scores), **_for_player(video, min(max(fps, LEAST_FPS), MOST_FPS))}]
    return io.NodeOutput(video, json.dumps(asdict(scores)), ui=ui)


def _for_player(video: Tensor, fps: float) -> dict[str, Any]:
    frames, height, width = len(video), video.shape[1], video.shape[2] // 3
    scale = min(1, PLAYER_WIDTH / width, PLAYER_HEIGHT / height)
    even_height, even_width = (2 * max(1, round(side * scale / 2)) for side in (height, width))  # as H.264 needs
    if (even_height, even_width) != (height, width):
        video = F.interpolate(video.movedim(-1, 1), (even_height, 3 * even_width), mode="area").movedim(1, -1)
    (folder := Path(folder_paths.get_temp_directory())).mkdir(parents=True, exist_ok=True)
    name, rate = f"WanSprint_compare_{uuid.uuid4().hex}.mp4", Fraction(fps).limit_denominator(1001)
    path = write_video(video.numpy(), rate, folder, [name], PLAYER_ENCODING)
    file = {"filename": path.name, "subfolder": "", "type": "temp"}
    return {"file": file, "frames": frames, "fps": float(rate), "difference_gain": DIFFERENCE_GAIN}
