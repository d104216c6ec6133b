"""ComfyUI's answers to what the engine asks of its host."""

import comfy.model_management as manager
import torch

from ....wansprint.attention.backends import XFORMERS, AttentionSpec
from ....wansprint.engine.host import Host
from ....wansprint.engine.reporter import Topic
from ....wansprint.kernels.sdpa import AttentionKernel
from ..compat.authors import author_of
from ..compat.kernels import Swap
from ..compat.stock_code import is_foreign
from ..compat.xformers import Toggle
from ..ui.node_reporter import NodeReporter


class ComfyHost(Host):
    def __init__(
        self, toggle: Toggle | None = None, swap: Swap | None = None, reporter: NodeReporter | None = None
    ) -> None:
        self.toggle, self.swap, self.reporter = toggle, swap, reporter or NodeReporter()
        self.candidate = swap.backend if swap else None

    def free_memory(self, device: torch.device) -> float:
        return manager.get_free_memory(device) - manager.extra_reserved_memory()

    def unload_for(self, device: torch.device, size: int) -> None:
        if device.type != "cpu":
            manager.free_memory(size + manager.extra_reserved_memory(), device)

    def make_room(self, device: torch.device, size: int) -> None:
        manager.free_memory(size, device)
        self.empty_cache()

    def empty_cache(self) -> None:
        manager.soft_empty_cache()

    def allows_xformers(self, spec: AttentionSpec) -> bool:
        return self.toggle is None or self.toggle.allows(spec)

    def own_attention(self, spec: AttentionSpec) -> tuple[AttentionKernel, str] | None:
        """Another node's patch decides, else the xformers toggle, else ComfyUI's flags."""
        if self.toggle and self.toggle.allows(spec) and not (self.swap and self.swap.override):
            return XFORMERS.attend, f"exact, on xformers, as node {self.toggle.node} asks"
        return (self.swap, _described(self.swap)) if self.swap else None

    def say_of_candidate(self, verdict: str) -> None:
        assert self.swap is not None
        self.reporter.show(Topic.ATTENTION, f"One candidate is {_described(self.swap)}. {verdict}")


def _described(swap: Swap) -> str:
    if swap.override is None and not is_foreign(swap.kernel):
        return f"{swap.name}, which ComfyUI was started with"
    return f"{swap.name}, from {author_of(swap.override or swap.kernel) or 'another node'}"
