"""Shares one card among the experts, the text encoder and the VAE."""

from collections.abc import Sequence

import torch

from ..engine.host import Host
from ..engine.renderer import CardShare
from ..util.devices import free_memory
from ..util.pages import Pages
from ..weights.page_cache import Schedule, page_cache
from ..weights.store import WeightStore

# This much stays free for the desktop, and for what libraries allocate outside torch.
RESERVED = 600 << 20


class CardMemory(Host):
    def __init__(self, place: CardShare) -> None:
        self.device = place.device
        self._share = place.share
        self._stores: list[WeightStore] = []
        """The experts' stores. The one that was used last comes last."""
        self._need: int | None = None
        """The bytes that the last store was loaded to leave free. It is None if weights have left since."""

    def free_memory(self, device: torch.device) -> float:
        free = free_memory(device)
        if self._share < 1 and device.type == "cuda":
            own = self._share * torch.cuda.mem_get_info(device)[1] - RESERVED
            free = min(free, own - torch.cuda.memory_allocated(device))
        return free - RESERVED

    def holds_all(self, stores: Sequence[WeightStore], need: int) -> bool:
        return sum(store.plan.size - store.loaded_size for store in stores) + need <= self.free_memory(self.device)

    def unload_for(self, device: torch.device, size: int) -> None:
        self._unload(self._stores, size)

    def load(self, store: WeightStore, need: int) -> None:
        """Loads as much of an expert as leaves `need` bytes free. Each block arrives during the first step."""
        if self._stores[-1:] == [store] and need == self._need:
            return
        others = [each for each in self._stores if each is not store]
        self._stores = [*others, store]
        if not (store.is_loaded and store.is_whole and self.holds_all([store], need)):
            self._unload(others, store.plan.size - store.loaded_size + need)
            self.empty_cache()  # A weight inside a large cached block would keep the rest of that from being freed.
            self.read_ahead(store)
            store.load(self.free_memory(self.device) + store.loaded_size - need, lazily=True)
        self._need = need

    def read_ahead(self, store: WeightStore) -> None:
        """Has the disk read what the card lacks of this model, in large requests."""
        sources = (store.spec(name).source for name in store.plan.linears if store.needs_source(name))
        pages = list(filter(None, map(Pages.of, sources))) if self.device.type == "cuda" else []
        page_cache.trim()
        page_cache.follow(Schedule(pages), in_doubt=pages)

    def _unload(self, stores: Sequence[WeightStore], size: int) -> None:
        for store in stores:
            short = size - self.free_memory(self.device)
            if short > 0 and store.unload(short):
                self._need = None
