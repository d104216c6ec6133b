"""`wansprint generate`"""

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..engine.ulysses import Ranks, under_torchrun
from ..lora.request import as_loras
from ..util.devices import device_named
from ..util.errors import WanSprintError
from ..util.libraries import required
from ..util.new_file import check_new, check_writable, numbered
from ..util.video import read_first_frame, write_video
from ..weights.model_file import EXPERTS
from .console import CommandResult, Console
from .flags import dtype_of, settings_of

STEM, SUFFIX = "wansprint", ".mp4"


def run(args: Namespace, console: Console) -> CommandResult | None:
    """Under torchrun only the first rank decodes the video, and has a result."""
    started, device = time.perf_counter(), device_named(args.device)
    if args.output and args.output.suffix.lower() != SUFFIX:
        raise WanSprintError(f"The output's name has to end in {SUFFIX}, which {args.output} does not.")
    if args.frames % 4 != 1:
        raise WanSprintError(f"--frames has to be 4n + 1, such as {args.frames // 4 * 4 + 1}, not {args.frames}.")
    folder, names = (args.output.parent, [args.output.name]) if args.output else (Path(), numbered(STEM, 1, SUFFIX))
    check_writable(folder)
    if args.output:
        check_new(args.output)
    if args.offload not in ("auto", "none") and device.type == "cpu":
        raise WanSprintError("--offload needs a card to run on.")
    settings, loras = settings_of(args), as_loras(args.lora)
    for lora in loras:  # before a model of 50 GB is fetched and loaded
        lora.read()
    image = read_first_frame(args.image, args.size) if args.image else None
    # diffusers' image pipeline calls ftfy without looking whether it is there.
    for module in ("av", "accelerate", "transformers", "diffusers", *["ftfy"] * (image is not None)):
        required(module)
    from ..pipeline import loading, optimize

    source = loading.PipelineSource.of(args.model)
    source.check_job(image is not None, args.size)
    with _ranks(device, args.timeout) as ranks:
        pipe = source.load(image is not None, dtype_of(args, device), args.shift, console.quiet)
        quantized = {*(EXPERTS if settings.quantize else ()), *["text_encoder"] * (args.text_encoder == "int8")}
        offload = loading.fitting_offload(pipe, device, quantized) if args.offload == "auto" else args.offload
        loading.enable_offload(pipe, device, offload)
        report = optimize.optimize(
            pipe,
            loras,
            text_encoder=args.text_encoder,
            device=device,
            parallel=ranks is not None,
            on_progress=console.progress,
            **vars(settings),
        )
        if args.tile_vae:  # for a VAE that is left on diffusers' code
            pipe.vae.enable_tiling()
        ready, is_first = time.perf_counter(), ranks is None or ranks.rank == 0
        frames = _sample(pipe, args, image, "np" if is_first else "latent", console)
    if not is_first:
        return None
    fps = args.fps or source.config.frames_a_second
    path = write_video(frames, fps, folder, names)
    seconds = {"set_up": ready - started, "video": time.perf_counter() - ready}
    data = {"path": str(path), "width": args.size[0], "height": args.size[1], "frames": len(frames), "fps": fps}
    data |= {"seed": args.seed, "offload": offload, "seconds": seconds, "report": report.as_dict()}
    lines = [str(report), *[f"Offload: {offload}."] * (offload != "none")]
    lines.append(f"Saved {path}. Set-up took {seconds['set_up']:.1f} s, and the video {seconds['video']:.1f} s.")
    return CommandResult(data, "\n".join(lines))


@contextmanager
def _ranks(device: torch.device, timeout: float) -> Iterator[Ranks | None]:
    if not under_torchrun():
        yield None
        return
    yield Ranks.join(device, timeout)
    torch.distributed.destroy_process_group()  # not after an error, when it may wait for a rank that is gone


def _sample(pipe: Any, args: Namespace, image: object, output_type: str, console: Console) -> Any:
    def on_step(_: object, step: int, __: object, tensors: dict[str, object]) -> dict[str, object]:
        console.progress("Sampling", (step + 1) / args.steps, f"step {step + 1} of {args.steps}")
        if step + 1 == args.steps:
            console.progress("Decoding", 0)
        return tensors

    console.progress("Sampling", 0)
    pipe.set_progress_bar_config(disable=True)
    [frames] = pipe(
        **({} if image is None else {"image": image}),
        prompt=args.prompt,
        negative_prompt=args.negative_prompt,
        width=args.size[0],
        height=args.size[1],
        num_frames=args.frames,
        num_inference_steps=args.steps,
        guidance_scale=args.cfg,
        generator=torch.Generator().manual_seed(args.seed),
        output_type=output_type,
        callback_on_step_end=on_step,
    ).frames
    console.progress("Decoding", 1)
    return frames
