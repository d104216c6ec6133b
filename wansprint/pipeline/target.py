"""A pipeline or a bare transformer as `optimize` sees it: its parts, where they run, and how they are offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..util.devices import device_named
from ..util.errors import WanSprintError
from ..weights.folder import EXPERTS


class PipelineTarget:
    def __init__(self, pipe: Any) -> None:
        self.pipe, self.is_bare = pipe, isinstance(pipe, torch.nn.Module)
        found = {EXPERTS[0]: pipe} if self.is_bare else {name: getattr(pipe, name, None) for name in EXPERTS}
        self.transformers = {name: model for name, model in found.items() if model is not None}
        if not self.transformers:
            raise WanSprintError(f"optimize needs a Wan pipeline or transformer. This {type(pipe).__name__} has none.")
        if found.get(EXPERTS[1]) is found[EXPERTS[0]]:
            raise WanSprintError("transformer and transformer_2 are one object. Give optimize that transformer itself.")
        self.text_encoder: Any = None if self.is_bare else getattr(pipe, "text_encoder", None)

    def expert(self, name: str) -> str | None:
        """`high` or `low`, where the pipeline is made for two."""
        if name == EXPERTS[1]:
            return "low"
        has_two = len(self.transformers) > 1 or (
            not self.is_bare and self.pipe.config.get("boundary_ratio") is not None
        )
        return "high" if has_two else None

    @property
    def offload_hook(self) -> Any:
        """accelerate's, or None."""
        modules = next(iter(self.transformers.values())).modules()
        return next(
            (module._hf_hook for module in modules if hasattr(getattr(module, "_hf_hook", None), "execution_device")),
            None,
        )

    def device(self, named: str | int | torch.device | None) -> torch.device:
        """A model that is still on the CPU is taken to be on its way to the card."""
        offloaded_to = getattr(self.offload_hook, "execution_device", None)
        if offloaded_to is not None:
            if named is not None and device_named(named) != device_named(offloaded_to):
                raise WanSprintError(
                    f"The pipeline is offloaded for {offloaded_to}, not for {named}. Leave device out."
                )
            return device_named(offloaded_to)
        now = next(next(iter(self.transformers.values())).parameters()).device
        return device_named(named if named is not None else None if now.type in ("cpu", "meta") else now)

    @property
    def size(self) -> int:
        models = [*self.transformers.values(), *filter(None, [self.text_encoder])]
        return sum(weight.nbytes for model in models for weight in model.parameters())

    @contextmanager
    def weights_present(self, device: torch.device) -> Iterator[None]:
        """Sequential offload keeps the weights out of the modules, so it is undone for this time."""
        modules = (module for model in self.transformers.values() for module in model.modules())
        is_sequential = any(getattr(getattr(module, "_hf_hook", None), "offload", False) for module in modules)
        if not is_sequential or self.is_bare or getattr(self.pipe, "hf_device_map", None):
            yield
            return
        self.pipe.remove_all_hooks()
        try:
            yield
        finally:
            self.pipe.enable_sequential_cpu_offload(device=device)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A model that was left half changed would make a wrong video, so from then on it refuses to run."""
        handles = [model.register_forward_pre_hook(_refuse_half_changed) for model in self.transformers.values()]
        yield
        for handle in handles:
            handle.remove()

    def check_whole(self) -> None:
        if any(_refuse_half_changed in model._forward_pre_hooks.values() for model in self.transformers.values()):
            _refuse_half_changed()


def _refuse_half_changed(*_: object) -> None:
    raise WanSprintError("optimize was cut short while it changed this model's weights. Load the model again.")
