"""Reads images, and writes frames as an mp4."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

from .errors import WanSprintError, first_line
from .libraries import required
from .new_file import new_file

# A crf of 18 is hard to tell from lossless.
# The tag names the colour matrix that converts the frames. Without it, players assume another one from 720p on.
OPTIONS = {"crf": "18", "colorspace": "smpte170m"}
HOLDS_NAN = "The video holds NaN, and was not saved. Check the LoRAs' strengths, and use bfloat16."


def read_image(path: Path) -> Any:
    """Reads an image upright, in 8-bit RGB."""
    images = required("PIL.Image", "pillow")
    try:
        with images.open(path) as image:
            upright = required("PIL.ImageOps", "pillow").exif_transpose(image)
            if upright.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
                upright = upright.convert("I").point(lambda level: level / 257 + 0.5)
            return upright.convert("RGB")
    except (OSError, ValueError, images.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise WanSprintError(f"The image {path} cannot be read: {cause}.") from None


def read_first_frame(path: Path, size: tuple[int, int]) -> Any:
    """Reads an image, and centre-crops it to `size` as ComfyUI does. A diffusers pipeline would stretch it."""
    lanczos = required("PIL.Image", "pillow").Resampling.LANCZOS
    return required("PIL.ImageOps", "pillow").fit(read_image(path), size, lanczos)


def as_bytes(frame: Any) -> Any:
    """Rounds an array from 0 to 1 to bytes."""
    if not required("numpy").isfinite(frame).all():
        raise WanSprintError(HOLDS_NAN)
    return (frame * 255).round().astype("uint8", order="C")


def write_video(
    frames: Iterable[Any],
    fps: int | Fraction,
    folder: Path,
    names: Iterable[str],
    encoding: Mapping[str, str] | None = None,
) -> Path:
    """Saves arrays [height, width, 3] from 0 to 1. The file gets the first of `names` that is free."""
    with new_file(folder, names, 0) as target:
        encode_video(map(as_bytes, frames), fps, target.file, encoding or {})
    return target.path


def encode_video(
    frames: Iterable[Any], fps: int | Fraction, file: BinaryIO, encoding: Mapping[str, str], comment: str = ""
) -> None:
    """Encodes arrays of bytes [height, width, 3] as H.264."""
    av = required("av")
    with av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = comment
        stream = container.add_stream("libx264", rate=fps, options={**OPTIONS, **encoding})
        for index, frame in enumerate(frames):
            if index == 0:
                stream.height, stream.width = frame.shape[:2]
                stream.pix_fmt = "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def comment_of(path: Path) -> str:
    """Returns an mp4's comment. It is empty for a file that is none."""
    av = required("av")
    try:
        with path.open("rb") as file, av.open(file, format="mp4") as container:
            return container.metadata.get("comment", "")
    except (OSError, ValueError, av.FFmpegError):
        return ""
