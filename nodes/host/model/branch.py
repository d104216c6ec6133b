"""What a meta model's layers see of the MODEL that is in use. All branches of one loader take turns on that model."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management

from ....wansprint.attention.context import AttentionContext
from ....wansprint.engine.builder import Engine
from ....wansprint.engine.runner import ModelCall
from ....wansprint.engine.sampling import SamplingState
from ....wansprint.util.devices import CancelPoint
from ....wansprint.weights.store import WeightStore
from ..compat.changes import Change
from ..compat.stock_code import comfyui_functions
from ..ui.node_reporter import NodeReporter
from .comfy_host import ComfyHost
from .layout import token_layout


@dataclass
class ComfySampling(SamplingState):
    """Adds what the blocks find out about other nodes during one sampling."""

    verdicts: dict[Hashable, Change | None] = field(default_factory=dict)
    """The results of the self-checks."""
    checked_code: Sequence[object] = ()
    """ComfyUI's functions, as they were in those checks."""
    said: set[Hashable] = field(default_factory=set)
    contexts: Iterator[AttentionContext] | None = None
    """While a block runs, these are the contexts for self-attention that is called from ComfyUI's code."""

    def is_news(self, subject: Hashable) -> bool:
        """Returns True the first time that it is asked about a subject."""
        is_new = subject not in self.said
        self.said.add(subject)
        return is_new


class Branch:
    """The loaded branch's store and its running call.

    It never refers to the model or its patchers, since a cycle would hold the weights until a garbage collection.
    """

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self.call = ModelCall()
        self.restart_call()

    @property
    def is_sampling(self) -> bool:
        return self.call.sampling is not None

    def use(self, store: WeightStore) -> None:
        self.store.restream()
        self.store = store
        self.restart_call()

    def restart_call(self) -> None:
        """Makes the blocks fit their chunks to the free memory anew, after weights have come or gone."""
        pause = CancelPoint(self.store.device, comfy.model_management.throw_exception_if_processing_interrupted)
        self.call = ModelCall(
            pause=pause,
            reserved=self.store.still_needs,
            convert_ahead=self.store.convert_ahead,
            sampling=self.call.sampling,
        )


class WanBranch(Branch):
    """Adds what a Wan's blocks need: the engine of the last load, and the state of the last sampling."""

    def __init__(self, store: WeightStore, engine: Engine) -> None:
        super().__init__(store)
        self.engine = engine
        self.sampling = ComfySampling()

    @property
    def host(self) -> ComfyHost:
        assert isinstance(self.engine.host, ComfyHost)
        return self.engine.host

    @property
    def reporter(self) -> NodeReporter:
        return self.host.reporter

    def use_engine(self, engine: Engine) -> None:
        self.engine = engine
        if not self.is_sampling:  # a node may call the model with no sampler
            self.sampling = ComfySampling()

    def begin_sampling(self) -> None:
        self.sampling = self.call.sampling = ComfySampling()

    def end_sampling(self) -> SamplingState | None:
        ended = self.call.sampling
        self.call.sampling = None
        self.store.restream()
        return ended

    def begin_call(self, net: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Runs as a hook before each call of the Wan."""
        code = comfyui_functions()
        if code != self.sampling.checked_code:
            self.sampling.verdicts = {}
            self.sampling.checked_code = code
        if self.store.settle():
            self.restart_call()
        plan = self.engine.recipe.attention
        if plan:  # reading the timestep waits for the card, and only our attention needs it
            given = dict(zip(("x", "timestep"), args, strict=False)) | kwargs
            self.call.layout = token_layout(net, given, with_conditioning_frames=plan.mode == "sparse")
            self.call.timestep = float(given["timestep"].max())
            self.call.video_blocks = len(net.blocks)
