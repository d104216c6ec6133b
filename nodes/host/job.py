"""Treats our loaded files as one job: it shares the card and the RAM among them, and has their pages read ahead.

The job is the models that this prompt or the one before has used. ComfyUI would unload each for the next one, and so
every file would have to fit in RAM at once.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import comfy.model_management as manager
import torch
from comfy.model_patcher import ModelPatcher

from ...wansprint.util.errors import WanSprintError
from ...wansprint.util.libraries import features
from ...wansprint.util.pages import Pages
from ...wansprint.weights.job_plan import USUAL_ACTIVATIONS, Footprint, Share, plan_job, ram_for_files
from ...wansprint.weights.page_cache import Schedule, page_cache
from ...wansprint.weights.plan import Residency, WeightPlan
from ...wansprint.weights.streaming import BLOCK_PREFIX
from .model.patcher import MetaPatcher
from .model.wan_patcher import WanPatcher
from .prompt import current_prompt
from .ui.disk_wait import say_disk_wait

FEATURE = "Sharing the card and the RAM among a job's models"
CARDS = ("cuda", "xpu")
"""Any other device has no memory but the RAM."""
# Once the RAM was short, it must have this much to spare before the models stop sharing the card.
HYSTERESIS = 2 << 30


@dataclass
class Member:
    """What the job knows of one loaded file. It does not keep that alive."""

    plan: WeightPlan
    patches: object
    pages: dict[str, Pages]
    """The mapped weights, in the order of their use."""
    footprint: Footprint
    """It covers the blocks' weights."""
    fixed_bytes: int
    """The rest takes this much on the card, where it goes first."""
    lora_bytes: int
    rank: int
    """Its place in the job: the text encoder, then the experts for high and for low noise."""
    prompt: int = 0
    """The number of the last prompt that used it."""

    @staticmethod
    def of(model: MetaPatcher) -> "Member":
        plan = model.plan
        store = model.new_store(converts=False)
        specs = [store.spec(name) for name in plan.linears]
        found = {spec.name: Pages.of(spec.source) for spec in specs}
        pages = {name: each for name, each in found.items() if each}
        of_loras = (Pages.of(tensor) for spec in specs for delta in spec.deltas for tensor in delta.tensors)
        in_blocks = set(filter(BLOCK_PREFIX.match, plan.linears))
        in_file = sum(pages[name].size for name in in_blocks & pages.keys())
        on_card = sum(min(plan.sizes[name].values()) for name in in_blocks)
        footprint = Footprint(max(1, in_file), max(1, on_card), isinstance(model, WanPatcher))
        fixed_bytes = plan.size_of(plan.tensors.keys() - in_blocks)
        lora_bytes = sum(each.size for each in of_loras if each)
        rank = 1 + (model.expert == "low") if isinstance(model, WanPatcher) else 0
        return Member(plan, model.patches_uuid, pages, footprint, fixed_bytes, lora_bytes, rank)

    def describes(self, model: MetaPatcher) -> bool:
        is_same = self.plan is model.plan and self.patches == model.patches_uuid
        return is_same and all(each.is_open for each in self.pages.values())

    def cached(self, share: Share) -> list[Pages]:
        """Returns the weights that stay in RAM. Of those that the card does not keep, it would take these last."""
        residencies = self.plan.residencies(share.on_card).items()
        absent = (name for name, held in residencies if held is Residency.NOTHING and BLOCK_PREFIX.match(name))
        rest = [self.pages[name] for name in absent if name in self.pages]
        sizes_before = accumulate((each.size for each in rest), initial=0)
        return [each for each, before in zip(rest, sizes_before, strict=False) if before >= share.reread]


class JobMemory:
    def __init__(self) -> None:
        self._members: weakref.WeakKeyDictionary[torch.nn.Module, Member] = weakref.WeakKeyDictionary()
        self._shares: weakref.WeakKeyDictionary[torch.nn.Module, Share] = weakref.WeakKeyDictionary()
        """It is empty while the RAM holds all the files."""
        self._vram: dict[torch.device, float] = {}
        """The bytes that the last sampler had for weights."""
        self._ram = 0.0
        self._prompt_id = ""
        self._prompts = 0
        self._running: MetaPatcher | None = None

    def add(self, model: MetaPatcher) -> None:
        """Starts reading a model that will be used later in this prompt."""
        if model.load_device.type in CARDS:
            with _optional():
                self._join(model)
                self._follow(self._plan(model.load_device))

    @contextmanager
    def loading(self, models: Sequence[ModelPatcher], need: float) -> Iterator[None]:
        """Wraps ComfyUI's loading of models that need this many bytes beside their weights."""
        model = next((each for each in models if isinstance(each, MetaPatcher)), None)
        if model is None or model.load_device.type not in CARDS:
            yield
            return
        circle: list[Any] = []
        hidden = []
        with _optional():
            self._join(model)
            if isinstance(model, WanPatcher):
                others = sum(each.model_size() for each in models if each is not model)
                self._vram[model.load_device] = _vram_for_weights(model.load_device, need + others)
            if self._members[model.model].pages:
                self._running = model
                circle = self._plan(model.load_device, first=model.model)
                self._follow(circle)
                hidden = self._make_room(model)
        try:
            yield
        finally:
            manager.current_loaded_models += [entry for entry, _ in hidden]
            model.vram_limit = math.inf
        if circle:
            with _optional():
                self._follow(circle, checks_first=True)

    def end_node(self) -> None:
        """Turns to the next model's pages, and says if the node has waited for the disk."""
        model = self._running
        self._running = None
        waited = page_cache.waited
        page_cache.waited = 0
        page_cache.trim()
        if model is not None:
            first, *others = self._circle(model.load_device, model.model)
            self._follow([*others, first])
            has_encoder = not all(member.footprint.is_denoiser for member in self._members.values())
            reread = sum(share.reread for share in self._shares.values())
            say_disk_wait(model.reporter, waited, reread, has_encoder)

    def _join(self, model: MetaPatcher) -> None:
        if current_prompt() != self._prompt_id:
            self._prompt_id = current_prompt()
            self._prompts += 1
        if model.model not in self._members or not self._members[model.model].describes(model):
            self._members[model.model] = Member.of(model)
        self._members[model.model].prompt = self._prompts
        for root in list(MetaPatcher.roots.values()):  # Nodes other than Optimize do not call `add`.
            if root.model not in self._members and root.meta.made_in == self._prompt_id:
                self._members[root.model] = Member.of(root)
                self._members[root.model].prompt = self._prompts

    def _circle(self, device: torch.device, first: Any = None) -> list[Any]:
        """Returns the job's mapped meta models on a device in the order of their use, from `first` on."""
        recent: list[Any] = [module for module, member in self._members.items() if member.prompt >= self._prompts - 1]
        mapped = [module for module in recent if self._members[module].pages]
        circle = [module for module in mapped if module is first or module.wansprint.branch.store.device == device]
        circle.sort(key=lambda module: self._members[module].rank)
        start = 0 if first is None else circle.index(first)
        return circle[start:] + circle[:start]

    def _plan(self, device: torch.device, first: Any = None) -> list[Any]:
        """Shares the memory anew, and returns the circle."""
        circle = self._circle(device, first)
        members = [self._members[module] for module in circle]
        footprints = [member.footprint for member in members]
        page_cache.trim()
        self._ram = max(0, ram_for_files() - sum(member.lora_bytes for member in members))
        spare = self._ram - sum(footprint.in_file for footprint in footprints)
        is_short = spare < (HYSTERESIS if any(module in self._shares for module in circle) else 0)
        self._shares.clear()
        if is_short:
            vram = self._vram[device] if device in self._vram else usual_vram(device)
            vram = 0 if manager.DISABLE_SMART_MEMORY else vram
            shares = plan_job(footprints, max(0, vram - sum(member.fixed_bytes for member in members)), self._ram)
            for module, member, share in zip(circle, members, shares, strict=True):
                self._shares[module] = share._replace(on_card=share.on_card and share.on_card + member.fixed_bytes)
        return circle

    def _make_room(self, model: MetaPatcher) -> list[tuple[Any, MetaPatcher]]:
        """Unloads the other models down to their shares, and hides them from ComfyUI, which would unload the rest.

        Returns their entries in its list of loaded models, each with the patcher, which the entry holds only weakly.
        """
        if not self._shares or manager.DISABLE_SMART_MEMORY:
            return []
        others = {module: share.on_card for module, share in self._shares.items() if module is not model.model}
        if isinstance(model, WanPatcher):
            model.vram_limit = self._vram[model.load_device] - sum(others.values())
        else:
            model.vram_limit = self._shares[model.model].on_card
        hidden = []
        for entry in manager.current_loaded_models:
            other = entry.model
            if other is not None and others.get(other.model):
                other.partially_unload(other.offload_device, other.loaded_size() - others[other.model])
                hidden.append((entry, other))
        for entry, _ in hidden:
            manager.current_loaded_models.remove(entry)
        return hidden

    def _follow(self, circle: Sequence[Any], checks_first: bool = False) -> None:
        """Schedules what the card lacks of these models. With `checks_first`, no read of the first one is trusted."""
        order: list[Pages] = []
        used_once = set()
        kept = set()
        for module in circle:
            member = self._members[module]
            store = module.wansprint.branch.store
            lacking = {name: pages for name, pages in member.pages.items() if store.needs_source(name)}
            order += lacking.values()
            used_once |= {pages for name, pages in lacking.items() if store.residency(name) is not Residency.NOTHING}
            if module in self._shares:
                kept.update(member.cached(self._shares[module]))
        in_doubt = self._members[circle[0]].pages.values() if checks_first else ()
        page_cache.follow(Schedule(order, self._ram, kept if self._shares else None, used_once), in_doubt)


@contextmanager
def _optional() -> Iterator[None]:
    """Goes on without a plan. A fault of the model's own, such as a bad LoRA, is reported when it loads."""
    with features.using(FEATURE), suppress(WanSprintError):
        yield


def usual_vram(device: torch.device) -> float:
    """Estimates the bytes that a sampler will have for weights, before any has run."""
    return _vram_for_weights(device, USUAL_ACTIVATIONS) if device.type in CARDS else 0


def _vram_for_weights(device: torch.device, need: float) -> float:
    """Returns the budget that ComfyUI would give a model with this need, after unloading all others."""
    loaded = sum(each.loaded_size() for each in manager.loaded_models() if each and each.load_device == device)
    reserved = max(manager.minimum_inference_memory(), need + manager.extra_reserved_memory())
    return max(0, manager.get_free_memory(device) + loaded - reserved)


job = JobMemory()
