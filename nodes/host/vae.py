"""The VAE that our nodes return: a stock one, whose encoding and decoding are the engine's."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management as manager
import torch
from comfy.sd import VAE
from comfy.utils import ProgressBar
from torch import Tensor

from ...wansprint.engine.reporter import Reporter, Topic
from ...wansprint.util.codes import Code
from ...wansprint.util.errors import WanSprintError, shape_text
from ...wansprint.vae import network
from ...wansprint.vae.layers import Layer, Pointwise
from ...wansprint.vae.patches import why_not_on
from ...wansprint.vae.run import VaeRun
from .compat.vae_changes import VERSIONS, changes_of
from .model.comfy_host import ComfyHost, pinned_memory
from .prompt import current_node
from .ui.node_reporter import NodeReporter


def speed_up_vae(vae: VAE, reporter: NodeReporter) -> tuple[VAE, str]:
    """Returns our VAE and a line for the node. The loader's own VAE is only ever read."""
    model = getattr(vae, "first_stage_model", None)
    if type(vae) not in (VAE, SprintVae) or type(model) not in VERSIONS:
        kind = type(model if type(vae) is VAE else vae).__name__
        return vae, f"The VAE is passed on as it is: {kind} is not ComfyUI's own Wan 2.1 or Wan 2.2 VAE."
    out = copy.copy(vae)
    out.__class__ = SprintVae
    out.reporter = reporter
    return out, f"{VERSIONS[type(model)]}'s VAE gives the same frames faster, and no seams where memory is short."


class SprintVae(VAE):
    """A VAE on our layers. Its `memory_used_decode` stays stock's, for nodes that run its module by themselves."""

    reporter: NodeReporter

    def encode(self, pixel_samples: Tensor) -> Tensor:
        return self._encoded(pixel_samples) if self._is_as_built(network.encoder) else super().encode(pixel_samples)

    def decode(self, samples_in: Tensor, vae_options: dict[str, Any] | None = None) -> Tensor:
        if vae_options or not self._is_as_built(network.decoder):
            return super().decode(samples_in, vae_options or {})
        return self._decoded(samples_in)

    def encode_tiled(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self._is_as_built(network.encoder):
            return super().encode_tiled(pixel_samples, *args, **kwargs)
        self._say_no_tiles()
        return self._encoded(pixel_samples)

    def decode_tiled(self, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self._is_as_built(network.decoder):
            return super().decode_tiled(samples, *args, **kwargs)
        self._say_no_tiles()
        return self._decoded(samples)

    def _encoded(self, pixels: Tensor) -> Tensor:
        cropped = self.vae_encode_crop_pixels(pixels)
        side = self.spacial_compression_encode()
        if pixels.ndim not in (4, 5) or cropped.numel() == 0 or cropped.shape[-1] != self.output_channels:
            raise WanSprintError(
                f"{self._name} takes frames of at least {side}×{side} pixels with {self.output_channels} channels. "
                f"These have the shape {shape_text(pixels.shape)}."
            )
        first = Pointwise(lambda frame: self.process_input(frame).to(self.vae_dtype))
        videos = cropped if cropped.ndim == 5 else cropped.unsqueeze(1 if self.not_video else 0)
        latents = self._run([first, *network.encoder(self._tensors())], videos, "Encoding")
        return latents[..., : self.latent_channels].movedim(-1, 1).contiguous()

    def _decoded(self, latents: Tensor) -> Tensor:
        if latents.ndim != 5 or latents.shape[1] != self.latent_channels or latents.numel() == 0:
            raise WanSprintError(
                f"{self._name} takes a video latent with {self.latent_channels} channels, and this one has the shape "
                f"{shape_text(latents.shape)}. Wan 2.2's VAE is for the 5B model alone, and Wan 2.1's for all others."
            )
        first = Pointwise(lambda frame: frame.to(self.vae_dtype))
        last = Pointwise(lambda frame: self.process_output(frame.to(self._output_dtype, copy=True)))
        layers = [first, *network.decoder(self._tensors()), last]
        return self._run(layers, latents.movedim(1, -1), "Decoding")

    def _run(self, layers: list[Layer], videos: Tensor, stage: str) -> Tensor:
        run = VaeRun(layers, self.device, self.vae_dtype, ComfyHost(), pinned_memory.reserve(self.device))
        outcome = run(videos, self.output_device, self._output_dtype, OnRunningNode(), stage)
        self.reporter.say(Topic.VAE, f"{stage} in node {current_node()}: {outcome}.")
        if outcome.why_not_ours:
            self.reporter.say(Topic.VAE, f"The VAE runs without WanSprint's own kernels: {outcome.why_not_ours}.")
        ran = {"node": current_node(), "stage": stage.lower(), "seconds": outcome.seconds, "strips": outcome.strips}
        self.reporter.record(Topic.VAE, "vae", ran | {"own_kernels": outcome.why_not_ours is None})
        return outcome.videos

    @property
    def _name(self) -> str:
        return f"{VERSIONS[type(self.first_stage_model)]}'s VAE"

    @property
    def _output_dtype(self) -> torch.dtype:
        return self.vae_output_dtype() if hasattr(self, "vae_output_dtype") else torch.float32  # not in ComfyUI 0.16

    def _say_no_tiles(self) -> None:
        text = f"Node {current_node()} needs no tiles with this VAE, so its tile sizes are not used."
        self.reporter.show(Topic.VAE, text)

    def _is_as_built(self, make: network.MakeLayers) -> bool:
        """Tells whether our layers can run. Each call asks, since other nodes patch the loader's module in place."""
        reason = why_not_on(self.device)
        if reason:
            self.reporter.show(Topic.VAE, f"The VAE runs on ComfyUI's own code: {reason}.")
            return False
        change = next(changes_of(self, make), None)
        if change:
            text = f"The VAE runs on ComfyUI's own code, at its speed, since another node has changed it: {change}."
            self.reporter.warn(Topic.VAE, Code.STOCK_VAE, f"{text} Bypass that node, and load the VAE again.")
        return change is None

    def _tensors(self) -> dict[str, Tensor]:
        """Returns the file's own tensors, also while another branch's patches are in the module that they share."""
        originals = {name: backup.weight for name, backup in self.patcher.backup.items()}
        return self.first_stage_model.state_dict() | originals


class OnRunningNode(Reporter):
    """Shows progress on the node that encodes or decodes."""

    @contextmanager
    def progress(self, topic: Topic, stage: str) -> Iterator[Callable[[float, str], None]]:
        bar = ProgressBar(100)

        def update(done: float, _: str) -> None:
            manager.throw_exception_if_processing_interrupted()
            percent = int(100 * done)
            if percent != bar.current:
                bar.update_absolute(percent)

        yield update
