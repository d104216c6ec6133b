"""A video's first frame from an image file, and its frames as an mp4."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from .errors import WanSprintError, first_line
from .libraries import required
from .new_file import new_file

# A crf of 18 is hard to tell from lossless.
# The matrix is the one that the frames are converted with. Untagged, players would take another from 720p on.
OPTIONS = {"crf": "18", "colorspace": "smpte170m"}


def read_first_frame(path: Path, size: tuple[int, int]) -> Any:
    """Upright, and cropped around its centre to that size, as ComfyUI does. A pipeline would stretch it."""
    images, operations = required("PIL.Image", "pillow"), required("PIL.ImageOps", "pillow")
    try:
        with images.open(path) as image:
            return operations.fit(operations.exif_transpose(image).convert("RGB"), size, images.Resampling.LANCZOS)
    except (OSError, ValueError, images.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise WanSprintError(f"The image {path} cannot be read: {cause}.") from None


def write_video(
    frames: Iterable[Any],
    fps: int | Fraction,
    folder: Path,
    names: Iterable[str],
    encoding: Mapping[str, str] | None = None,
) -> Path:
    """Each frame is an array [height, width, 3] from 0 to 1. The file gets the first of `names` that is free."""
    av, numpy = required("av"), required("numpy")
    with new_file(folder, names, 0) as target, av.open(target.file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={**OPTIONS, **(encoding or {})})
        for index, frame in enumerate(frames):
            if not numpy.isfinite(frame).all():
                raise WanSprintError(
                    "The video holds NaN, and was not saved. Check the LoRAs' strengths, and use bfloat16."
                )
            if index == 0:
                stream.height, stream.width, stream.pix_fmt = frame.shape[0], frame.shape[1], "yuv420p"
            pixels = (frame * 255).round().astype("uint8", order="C")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return target.path
