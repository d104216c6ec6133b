"""Implements `wansprint generate`, which makes one mp4, or one for each row of a sheet."""

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..batch.folder import SUFFIX
from ..batch.record import Record
from ..batch.sources import open_source
from ..batch.worker import Finished, Worker
from ..engine.renderer import CardShare, ModelSource, Setup
from ..engine.ulysses import Ranks, under_torchrun
from ..util.devices import device_named
from ..util.errors import WanSprintError
from ..util.libraries import required
from ..util.new_file import check_new, check_writable, new_file, numbered
from .clips import Orders
from .console import CommandResult, Console
from .flags import settings_of
from .jobs import render_sheet
from .like import take_settings
from .parser import UsageError
from .paths import Finder


def run(args: Namespace, console: Console) -> CommandResult | None:
    started = time.perf_counter()
    required("av")
    finder = Finder(args.comfyui)
    earlier = take_settings(args, finder) if args.like else None
    _check_usage(args)
    setup = Setup(
        model=finder.find("model", args.model, Path()),
        model_low=args.model_low and finder.find("model-low", args.model_low, Path()),
        umt5=args.umt5 and finder.find("umt5", args.umt5, Path()),
        vae=args.vae and finder.find("vae", args.vae, Path()),
        quality=args.quality or "balanced",
        settings=settings_of(args),
        is_attention_named=args.attention is not None,
        text_encoder=args.text_encoder or "none",
        dtype=args.dtype,
        offload=args.offload,
        tile_vae=args.tile_vae,
        is_quiet=console.quiet or bool(args.jobs),
    )
    source = open_source(setup)
    orders = Orders(source, args, finder, console.say)
    if args.jobs:
        return render_sheet(args, source, orders, console)
    return _render_one(args, source, orders, earlier, console, started)


def _check_usage(args: Namespace) -> None:
    cause = None
    if not args.model:
        cause = "the following arguments are required: model"
    elif args.prompt is None and not args.jobs:
        cause = "give --prompt, --jobs or --like"
    elif args.jobs and not args.output:
        cause = "--jobs needs a folder for the clips, as in -o clips"
    elif (args.workers or args.ray) and not args.jobs:
        cause = "--workers and --ray share the rows of a sheet, so they need --jobs"
    elif args.jobs and under_torchrun():
        cause = "torchrun shares one video. For a sheet, use --workers"
    if cause:
        raise UsageError(f"{cause}. See `wansprint generate --help`.")


def _render_one(
    args: Namespace, source: ModelSource, orders: Orders, earlier: Record | None, console: Console, started: float
) -> CommandResult | None:
    """Under torchrun, only rank 0 has a result."""
    output = args.output
    if output and output.suffix.lower() != SUFFIX:
        raise WanSprintError(f"The output's name has to end in {SUFFIX}, which {output} does not.")
    order = orders.of_flags(output.stem if output else "")
    clip = order.clip
    data = {"path": str(output), "width": clip.size[0], "height": clip.size[1], "frames": clip.frames, "fps": clip.fps}
    data |= {"seed": clip.seed, "steps": clip.steps, "cfg": clip.cfg, "notes": orders.notes}
    existing = output and Record.read(output)
    if existing and existing.is_same_clip(order.record):
        data |= {"offload": None, "seconds": {"set_up": 0.0, "video": existing.seconds}, "report": None}
        return CommandResult(data, f"{output} is this very clip already.")
    folder = output.parent if output else Path()
    check_writable(folder)
    if output:
        check_new(output)
    device = device_named(args.device)
    results: list[Finished] = []
    with _ranks(device, args.timeout) as has_ranks:
        worker = Worker(source, CardShare(device, is_shared_by_ranks=has_ranks), results.append, console.progress)
        worker.render_all([order])
        [(_, record, video, error)] = results
        if error:
            raise error
    if not video:
        return None
    with new_file(folder, [output.name] if output else numbered("wansprint", 1, SUFFIX), len(video)) as target:
        target.file.write(video)
    report = worker.renderer.report()
    if earlier and earlier.chosen != record.chosen:
        changes = (
            f"{name} {earlier.chosen.get(name)}"
            for name, now in record.chosen.items()
            if earlier.chosen.get(name) != now
        )
        report.warnings.append(
            f"{args.like} was made with {', '.join(changes)}, so the details of this clip may differ."
        )
    seconds = {"set_up": time.perf_counter() - started - record.seconds, "video": record.seconds}
    offload = worker.renderer.offload
    data |= {"path": str(target.path), "offload": offload, "seconds": seconds, "report": report.as_dict()}
    lines = [str(report), *([] if offload == "none" else [f"Offload: {offload}."])]
    lines.append(f"Saved {target.path}. Set-up took {seconds['set_up']:.1f} s, and the video {record.seconds:.1f} s.")
    return CommandResult(data, "\n".join(lines))


@contextmanager
def _ranks(device: torch.device, timeout: float) -> Iterator[bool]:
    """Joins torchrun's ranks, and yields whether there are any."""
    if not under_torchrun():
        yield False
        return
    Ranks.join(device, timeout)
    yield True
    torch.distributed.destroy_process_group()  # An error skips this, since it may wait for a rank that is gone.
