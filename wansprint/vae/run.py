"""Encodes or decodes a batch of videos: chooses the kernels, loads the weights, and takes as few strips as fit."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.host import Host
from ..engine.reporter import Reporter, Topic
from ..kernels.convolution_choice import ConvolutionChoice, choose_convolutions
from ..util.devices import CancelPoint
from ..util.errors import WanSprintError, figure, size_text
from ..util.switches import torch_defaults
from ..weights.upload import upload_ahead
from .layers import Layer, begin_all
from .repeats import Repeat, repeats_in, through
from .strips import Cuts, Pass, Video, passes_of
from .transfer import FrameWriter, to_device

# Layers between two looks for a cancel.
STEPS_A_PAUSE = 8


class Outcome(NamedTuple):
    videos: Tensor
    strips: int
    why_not_ours: str | None
    seconds: float

    def __str__(self) -> str:
        strips = f", in {self.strips} strips with no seam" if self.strips > 1 else ""
        return f"{figure(self.seconds)} s{strips}"


@dataclass
class VaeRun:
    """It serves one call. A video is [frames, height, width, channels], on any device."""

    layers: Sequence[Layer]
    device: torch.device
    dtype: torch.dtype
    host: Host = field(default_factory=Host)
    pinned: bool = True

    @torch_defaults()
    def __call__(self, videos: Tensor, to: torch.device, dtype: torch.dtype, reporter: Reporter, stage: str) -> Outcome:
        passes = passes_of(self.layers, Video(*videos.shape[1:]))
        widths = ((conv.channels, conv.outputs) for layer in self.layers for conv in layer.convs)
        with reporter.trying(Topic.VAE, "VAE") as check:
            choice = choose_convolutions(widths, self.device, self.dtype, check)
        started, results = perf_counter(), torch.empty(len(videos), *passes[1].result, device=to, dtype=dtype)
        cuts = Cuts.of(passes, self.dtype.itemsize, joins_frames=not all(choice.tiles.values()))
        self.host.unload_for(self.device, cuts.usual_memory)
        counts = cuts.fitting(self.host.free_memory(self.device))
        with torch.no_grad():
            self._load(choice)
            for strips in counts:
                with suppress(torch.OutOfMemoryError), reporter.progress(Topic.VAE, stage) as update:
                    progress = FrameCount(self.device, update, len(videos) * sum(p.frames(strips) for p in passes))
                    for video, result in zip(videos, results, strict=True):
                        self._video(passes, strips, cuts.waits_in_ram, video, result, progress)
                    return Outcome(results, strips, choice.why_not_ours, perf_counter() - started)
                self.host.empty_cache()
        raise WanSprintError(
            f"{stage} needs about {size_text(cuts.costs[counts[-1]].memory)} even in {counts[-1]} strips, and "
            f"{self.device} ran out of memory. Choose a smaller size, or close other programs that use the card."
        )

    def _load(self, choice: ConvolutionChoice) -> None:
        convs = [conv for layer in self.layers for conv in layer.convs]
        norms = [norm for layer in self.layers for norm in layer.norms]
        groups = [[norm.gamma for norm in norms], *(conv.tensors for conv in convs)]
        with closing(upload_ahead(groups, self.device, self.pinned)) as arrived:
            for norm, gamma in zip(norms, next(arrived), strict=True):
                norm.gamma = gamma.flatten().to(self.dtype, copy=True)
            for conv, (weight, bias) in zip(convs, arrived, strict=True):
                conv.load(weight, bias, self.dtype, choice)

    def _video(
        self,
        passes: Sequence[Pass],
        strips: int,
        waits_in_ram: bool,
        video: Tensor,
        out: Tensor,
        progress: "FrameCount",
    ) -> None:
        between = torch.empty(passes[0].result, dtype=self.dtype, device="cpu" if waits_in_ram else self.device)
        for each, source, target in zip(passes, (video, between), (between, out), strict=True):
            if strips > 1:  # the allocator's pieces so far are of no use for frames of another size
                self.host.empty_cache()
            repeats = repeats_in(source)
            with closing(FrameWriter(self.pinned)) as writer, closing(each):
                for strip in each.strips(strips):
                    taken, places = begin_all(each.layers, strip), iter(target[:, strip.start : strip.stop])
                    inputs = (
                        Repeat(to_device(frame[taken.start : taken.stop], self.device, self.pinned), times)
                        for frame, times in repeats
                    )
                    for frame, times in through(each.layers, inputs, progress.step):
                        progress.done += times
                        for _ in range(times):
                            writer.write(next(places), frame)


class FrameCount:
    """Counts the frames of every strip and pass."""

    def __init__(self, device: torch.device, update: Callable[[float, str], None], frames: int) -> None:
        self.done, self._steps = 0, count()
        self._pause = CancelPoint(device, lambda: update(self.done / frames, ""))

    def step(self) -> None:
        if next(self._steps) % STEPS_A_PAUSE == 0:
            self._pause()
