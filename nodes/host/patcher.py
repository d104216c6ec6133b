"""The MODEL that our nodes return, whose loading carries out the recipe."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...wansprint.graph.run.lanes import lanes_on
from .memory import Need
from .programs import install_programs
from .shell_patcher import ShellPatcher
from .toggle import TOGGLE


class SprintPatcher(ShellPatcher):
    def patch_model(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        load_weights: bool = True,
        force_patch_weights: bool = False,
    ) -> torch.nn.Module:
        """The programs come after the object patches, which they depend on, and before the weights fill the card."""
        self.runtime.toggle = self.attachments.get(TOGGLE)
        model = super().patch_model(load_weights=False)
        install_programs(model, self.model_options.get("transformer_options", {}))
        model.model_sampling.to(self.load_device)
        return (
            super().patch_model(device_to, lowvram_model_memory, True, force_patch_weights) if load_weights else model
        )

    def memory_required(self, input_shape: Sequence[int]) -> int:
        return Need.of(self)(input_shape)

    def cleanup(self) -> None:
        """ComfyUI calls this when a sampler ends, also by an error."""
        super().cleanup()
        self.runtime.conveyor.release()
        lanes_on(self.load_device).release()

    def unpatch_model(self, *args: Any, **kwargs: Any) -> None:
        super().unpatch_model(*args, **kwargs)
        lanes_on(self.load_device).release()

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """For ModelSave."""
        dtypes = {name: tensor.dtype for name, tensor in self.model.diffusion_model.state_dict().items()}
        return self.model.state_dict_for_saving(self.fused_weights(dtypes), *args, **kwargs)
