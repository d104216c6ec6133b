"""Says whether a workflow's model files fit this machine's memory, from their headers alone."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..util.errors import WanSprintError, size_text
from ..util.tensor_file import read_header
from ..weights.job_plan import Footprint, plan_job


def describe_fit(
    denoisers: Sequence[Path], encoders: Sequence[Path], others: Sequence[Path], vram: float, ram: float
) -> Iterator[str]:
    """`vram` and `ram` are the bytes that are free for weights. It names no file, since names can be personal."""
    yield f"Model files may take {size_text(int(ram))} of the free RAM, and about {size_text(int(vram))} of the card"
    files = [*denoisers, *encoders, *others]
    if not denoisers:
        yield "Put the Doctor into a workflow to see whether its files fit"
        return
    total = sum(path.stat().st_size for path in files)
    models = [_footprint(path, path in denoisers) for path in (*denoisers, *encoders)]
    ram = max(0, ram - sum(path.stat().st_size for path in others))
    reread = sum(share.reread for share in plan_job(models, vram, ram))
    verdict = "They fit in RAM"
    if reread:
        verdict = f"They do not fit, so each video reads about {size_text(int(reread))} from the disk"
    elif sum(model.in_file for model in models) > ram:
        verdict = "They fit, with a part of each model staying on the card"
    yield f"This workflow's {len(files)} files take {size_text(total)}. {verdict}"


def _footprint(path: Path, is_denoiser: bool) -> Footprint:
    """Takes a byte for each weight on the card. A text encoder's table of tokens is never read whole."""
    size = max(1, path.stat().st_size)
    try:
        shapes, _ = read_header(path, path.name)
    except WanSprintError:  # GGUF, which also stays packed on the card
        return Footprint(size, size, is_denoiser)
    values = {name: math.prod(shape) for name, shape in shapes.items()}
    in_table = 0 if is_denoiser else values.get("shared.weight", 0)
    in_file = max(1, size - 2 * in_table)
    return Footprint(in_file, max(1, min(in_file, sum(values.values()) - in_table)), is_denoiser)
