"""Says how long a video has waited for the disk, and what would help."""

from ....wansprint.util.errors import figure, size_text
from ..prompt import current_node
from . import status
from .node_reporter import NodeReporter

SECONDS_THAT_MATTER = 1.0


def say_disk_wait(reporter: NodeReporter, seconds: float, reread: float, has_encoder: bool) -> None:
    """Adds the running node's wait to the prompt's. `reread` are the bytes that each video will read again."""
    node = reporter.node()
    status.record(node, "disk", {"node": current_node(), "waited_s": seconds, "reread_bytes": round(reread)})
    total = sum(each["waited_s"] for each in status.report_of(node).facts["disk"])
    if total < SECONDS_THAT_MATTER:
        return
    text = f"{figure(total)} s were spent waiting for the disk. "
    if reread:
        text += (
            f"The model files do not fit in the free RAM, so each video reads about {size_text(int(reread))} again. "
            "Close other programs, or use smaller files, such as FP8 or GGUF ones. More RAM or a faster SSD helps too."
        )
    else:
        text += "The model files fit in memory, so the next video should not wait."
    if reread and not has_encoder:
        text += " Also wire Load CLIP through Optimize's clip, which frees several GB."
    status.say(node, text, key="disk")
