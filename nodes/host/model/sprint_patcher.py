"""The MODEL that our nodes return: it builds the engine as it loads, and knows which files it is made of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....wansprint.compile.options import Compilation, resolve_options
from ....wansprint.engine.metadata import Origin
from ....wansprint.engine.reporter import DETAIL, Message, Topic
from ....wansprint.engine.sampling import SamplingState
from ....wansprint.graph.run.lanes import lanes_on
from ....wansprint.lora.match import crossed_lora
from ....wansprint.lora.stack import stack_warnings
from ....wansprint.util.codes import Code
from ..compat.compile_nodes import take_compile_request
from ..compat.patches import is_merged, lora_tensors
from .building import build_engine, say_other_nodes
from .memory import SamplerMemory
from .origin import ORIGIN, texts_before, with_loras
from .patcher import RECIPE, REPORTER, MetaPatcher
from .summary import say_loras, say_setup
from .tensors import park

WIRED_AS, ASKED_TO_COMPILE = "wansprint.wired_as", "wansprint.asked_to_compile"


class SprintPatcher(MetaPatcher):
    @property
    def origin(self) -> Origin:
        """A merge is no longer the expert that its first file is named for."""
        origin = self.attachments.get(ORIGIN, Origin())
        return replace(origin, expert=None) if is_merged(self.patches) else origin

    @property
    def wired_as(self) -> tuple[str, str] | None:
        """The expert that it was given as to a node that takes both, and where."""
        return self.attachments.get(WIRED_AS)

    def wire_as(self, expert: str, where: str) -> None:
        self.set_attachments(WIRED_AS, (expert, where))

    @property
    def expert(self) -> str | None:
        return self.origin.expert or (self.wired_as[0] if self.wired_as else None)

    def add_patches(self, patches: Any, strength_patch: float = 1.0, strength_model: float = 1.0) -> list[Any]:
        """This is how a LoRA loader after our nodes is seen."""
        taken = super().add_patches(patches, strength_patch, strength_model)
        added = {key: self.patches[key][-1] for key in taken if isinstance(key, str)}
        if is_merged({key: [patch] for key, patch in added.items()}):
            self.attachments.pop(WIRED_AS, None)
        if any(map(lora_tensors, added.values())):
            loras = with_loras(self.recipe.loras, [added], self.shapes(), texts_before(None))
            self.set_attachments(RECIPE, replace(self.recipe, loras=loras))
            self.check_loras(self.reporter.node())
        return taken

    def add_wrapper_with_key(self, *args: Any, **kwargs: Any) -> None:
        """This is how a torch.compile node after our nodes is seen."""
        super().add_wrapper_with_key(*args, **kwargs)
        if take_compile_request(self):
            self.compile_as_asked()

    def add_object_patch(self, *args: Any, **kwargs: Any) -> None:
        super().add_object_patch(*args, **kwargs)
        if take_compile_request(self):
            self.compile_as_asked()

    def compile_as_asked(self) -> None:
        """By a torch.compile node. Our Compile node's settings come first, wherever it stands."""
        compilation = self.recipe.compilation or Compilation("auto", resolve_options("fast", ""))
        self.set_attachments(RECIPE, replace(self.recipe, compilation=compilation))
        self.set_attachments(ASKED_TO_COMPILE, True)

    def check_loras(self, node: str | None = None) -> None:
        """Says what no node before has said, by default on the one that is running."""
        loras, origin = self.recipe.loras, self.origin
        # If the model itself is in the wrong place, its LoRAs may be right.
        is_misplaced = any(message.level is Code.WRONG_EXPERT for _, message in self.reporter.notes)
        expert = None if is_misplaced else origin.expert
        crossed = (warning for lora in loras for warning in crossed_lora(lora.name or "", expert))
        for code, text in (*stack_warnings(loras, origin.baked, origin.file), *crossed):
            if not self.reporter.has_noted(text := f"Warning: {text}"):
                self.set_attachments(REPORTER, self.reporter.with_note(Message(Topic.FUSE, text, code), node))

    def patch_model(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        load_weights: bool = True,
        force_patch_weights: bool = False,
    ) -> torch.nn.Module:
        """The engine is built after the object patches, which it depends on, and before the weights fill the card."""
        model = super().patch_model(load_weights=False)
        say_loras(self)
        if self.attachments.get(ASKED_TO_COMPILE):
            text = "A torch.compile node asks to compile. WanSprint does so in its place, with its own settings."
            self.reporter.say(Topic.COMPILE, text)
        build_engine(model, self.options)
        say_setup(self)
        model.model_sampling.to(self.load_device)
        return (
            super().patch_model(device_to, lowvram_model_memory, True, force_patch_weights) if load_weights else model
        )

    def pre_run(self) -> None:
        super().pre_run()
        self.runtime.call.sampling = SamplingState()
        say_other_nodes(self.model, self.options)

    def memory_required(self, input_shape: Sequence[int]) -> int:
        return SamplerMemory.of(self)(input_shape)

    def cleanup(self) -> None:
        """ComfyUI calls this when a sampler ends, also by an error."""
        super().cleanup()
        sampling, self.runtime.call.sampling = self.runtime.call.sampling, None
        if sampling and sampling.block_errors:
            self.reporter.say(Topic.QUANTIZE, sampling.describe_blocks(), DETAIL)
            self.reporter.record(Topic.QUANTIZE, "blocks", sampling.as_dict())
        self.runtime.prefetcher.release()
        park(self.model)
        lanes_on(self.load_device).release()

    def unpatch_model(self, *args: Any, **kwargs: Any) -> None:
        super().unpatch_model(*args, **kwargs)
        lanes_on(self.load_device).release()

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """For ModelSave."""
        dtypes = {name: tensor.dtype for name, tensor in self.model.diffusion_model.state_dict().items()}
        return self.model.state_dict_for_saving(self.fused_weights(dtypes), *args, **kwargs)
