"""The one owner of a model's converted weights, for both hosts.

It alone knows where each weight is. A weight is ready on the card, or it is on the card in its file's packed format, or
it is streamed for each use. Unloading drops the result, since the source can give it again.

A host that frees its source, as diffusers does, has each block packed into one flat tensor and keeps that in a module.
The store then moves and streams those.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..quant.format import Plain, Weight
from ..quant.spec import WeightSpec
from .convert import Conversion, allocated, convert, convert_all, converted, moved_into
from .flat import FlatLayout
from .plan import Residency, StreamingMemory, WeightPlan
from .source import Patches, WeightSource
from .streaming import Prefetcher, group_of, keeping_rank
from .upload import upload_ahead

# The temporary bytes that decoding a packed weight takes for each value.
DECODING_BYTES = 8
FLAT = "flat"
# A service may call one model from several threads.
STREAMING = threading.RLock()


class Home(NamedTuple):
    """Where the host keeps a block's flat tensor."""

    layout: FlatLayout
    table: Mapping[str, Tensor]
    """It has the tensor under the key FLAT. The host may move or replace the tensor at any time."""


def _never_cancel() -> None:
    pass


class WeightStore:
    """Holds the weights of one plan on one device. Names are the source's, and a prefix is like `blocks.0.`."""

    def __init__(
        self,
        source: WeightSource,
        plan: WeightPlan,
        device: torch.device,
        patches: Patches | None = None,
        pinned: bool = True,
        check_cancel: Callable[[], None] = _never_cancel,
    ) -> None:
        self.source = source
        self.plan = plan
        self.device = device
        self.patches = patches or Patches()
        self.pinned = pinned
        self.is_loaded = False
        self._version = source.version
        self._check_cancel = check_cancel
        self._ready: dict[str, Weight] = {}
        self._reserved: dict[str, Weight] = {}
        """The memory of weights that are still to be converted into it, at the latest when they are first used."""
        self._packed: dict[str, Tensor] = {}
        self._ahead: dict[str, Weight] = {}
        """The streamed weights of the next block, where they were converted while an earlier one ran."""
        self._homes: dict[str, Home] = {}
        self._absent: list[str] = []
        self._streaming: StreamingMemory | None = None
        self._prefetcher = Prefetcher((), device, pinned)
        self.restream()

    def serves(self, plan: WeightPlan, device: torch.device) -> bool:
        return plan is self.plan and device == self.device and self._version == self.source.version

    def spec(self, name: str) -> WeightSpec:
        """Describes a tensor with its patches."""
        spec = self.source.spec(name, self.patches.replaced.get(name))
        return self.patches.apply(replace(spec, source=self._packed[name]) if name in self._packed else spec)

    def conversion(self, name: str) -> Conversion:
        spec = self.spec(name)
        if self.plan.is_centred(name):
            spec = replace(spec, centre=self.source.centre(name, self.device, self.pinned))
        format = self.plan.formats[name]
        if format.remembered_part and name not in self.patches.replaced:
            spec = replace(spec, remembered=self.source.remembered.find(spec, format, self.source.version))
        return spec, format

    def read(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns a patched, unquantized copy of a tensor, which the caller may keep."""
        spec = self.spec(name)
        [weight] = convert_all([(spec, Plain(dtype))], device, self.pinned)
        return weight.values.clone() if spec.is_untouched and device.type == "cpu" else weight.values

    def rows(self, name: str, indices: Tensor) -> Tensor:
        """Looks up rows of a table in fp32, on the indices' device. Unless it is patched, only those rows are read."""
        spec = self.spec(name)
        if not spec.is_untouched:
            return self.read(name, torch.float32, indices.device)[indices]
        table = spec.source
        rows = table.view(torch.uint8)[indices.to(table.device)].view(table.dtype)  # FP8 cannot be indexed
        return replace(spec, source=rows.to(indices.device)).values()

    def find_centres(self) -> None:
        self.source.find_centres(filter(self.plan.is_centred, self.plan.linears), self.device, self.pinned)

    def load(self, budget: float = math.inf, lazily: bool = False) -> None:
        """Puts on the card what fits in that many bytes.

        With `lazily`, a block only gets its memory now. It is converted at its first use, while the one before runs.
        """
        self.is_loaded = True
        self.find_centres()
        wanted = dict.fromkeys(self.plan.small, Residency.READY) | self.plan.residencies(budget)
        moving = {name: residency for name, residency in wanted.items() if residency is not self.residency(name)}
        for name in moving:
            self._drop(name)
        self._upload_packed([name for name, residency in moving.items() if residency is Residency.PACKED])
        self._convert([name for name, residency in moving.items() if residency is Residency.READY], lazily)
        self.restream()

    def update(self, patches: Patches, lazily: bool = False) -> set[str]:
        """Converts again what these patches change, in the memory that it has. Returns the names of those tensors.

        If this is cut short, what is left is converted when it is next used.
        """
        changed = patches.differing(self.patches) & self.plan.tensors.keys()
        for name in patches.replaced_differently(self.patches):
            self._packed.pop(name, None)
        held = [name for name in self.plan.linears if name in changed and self.residency(name) is Residency.READY]
        self._reserved |= {name: self._ready.pop(name) for name in held if name in self._ready}
        for name in changed.difference(held).difference(self._packed):  # a small tensor may get another shape
            self._drop(name)
        self.patches = patches
        if changed:
            self._streaming = None
            self.restream()
        if self.is_loaded:
            self._convert([*(name for name in self.plan.small if name not in self._ready), *held], lazily)
            self.settle()
        return changed

    def unload(self, size: float) -> int:
        """Frees at least that many bytes on the card if it can, and returns how many. The rest is then streamed."""
        freed = 0
        for prefix in sorted(self._homes, key=keeping_rank, reverse=True):
            flat = self._homes[prefix].table[FLAT]
            if freed < size and flat.device == self.device and not flat.is_cpu:
                with torch.inference_mode(False):
                    flat.data = flat.data.cpu()
                freed += flat.nbytes
        for name in reversed(self.plan.keeping_order()):
            if freed < size:
                freed += self._held_size(name)
                self._drop(name)
        self.restream()
        return freed

    def residency(self, name: str) -> Residency:
        if name in self._ready or name in self._reserved:
            return Residency.READY
        return Residency.PACKED if name in self._packed else Residency.NOTHING

    def needs_source(self, name: str) -> bool:
        """Tells whether the weight's next use will read its source."""
        return name not in self._ready and name not in self._packed

    @property
    def loaded_size(self) -> int:
        return sum(map(self._held_size, self.plan.tensors))

    @property
    def is_whole(self) -> bool:
        return all(self.residency(name) is self.plan.fastest(name) for name in self.plan.linears)

    def describe_load(self, seconds: float) -> str:
        when = "during the first step" if self._reserved else f"in {seconds:.2f} s"
        text = f"Loaded {self.loaded_size / 2**30:.2f} GiB onto {self.device} {when}."
        if self._packed:
            text += f" {len(self._packed)} layers stay in the file's own format there, and are decoded in each step."
        streamed = [name for name in self.plan.linears if self.residency(name) is Residency.NOTHING]
        if streamed:
            rest = sum(min(self.plan.sizes[name].values()) for name in streamed)
            text += f" The other {rest / 2**30:.2f} GiB do not fit, and are streamed in each step."
        return text

    def ready(self, name: str) -> Weight | None:
        return self._ready.get(name)

    def fetch(self, names: Sequence[str], keep: bool = False, unquantized: bool = False) -> list[Weight]:
        """Returns tensors of one block or part, as a matmul takes them, and streams those that are not ready.

        With `keep`, they will be asked for again before the next block. With `unquantized`, they come from the source
        in the compute dtype, for a block that has failed its check.
        """
        if unquantized:
            jobs = [(self.spec(name), Plain(self.plan.dtype)) for name in names]
            return list(convert_all(jobs, self.device, self.pinned))
        found = self._from_home(f"{group_of(names[0])}.", keep) if self._homes else self._from_card(names, keep)
        return [found[name].format.operand(found[name], self.plan.dtype) for name in names]

    def block(
        self, prefix: str, names: Iterable[str], keep: bool = False, unquantized: bool = False
    ) -> dict[str, Tensor]:
        """Fetches those of a block's tensors, under the names that its graphs read."""
        names = list(names)
        return self.for_graphs(
            zip(names, self.fetch([prefix + name for name in names], keep, unquantized), strict=True)
        )

    def convert_ahead(self, is_due: Callable[[], bool]) -> None:
        """Converts the next streamed block, if it arrives before `is_due()` holds.

        Call it where the CPU would wait for the card. Between two blocks, the card would wait for these launches.
        """
        names = [] if self._ahead or self._homes else self._prefetcher.arriving(is_due)
        if names:
            results = self._converted(names, keep=False)
            self._ahead = {name: weight for name, weight in results.items() if name not in self._ready}

    def copy_of_block(self, prefix: str, names: Collection[str]) -> dict[str, Tensor]:
        """Converts a block as `block` would return it, into memory of its own."""
        weights = convert_all([self.conversion(prefix + name) for name in names], self.device, self.pinned)
        return self.for_graphs(
            zip(names, (each.format.operand(each, self.plan.dtype) for each in weights), strict=True)
        )

    def for_graphs(self, weights: Iterable[tuple[str, Weight]]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, weight in weights:
            tensors |= weight.named(name.removesuffix(".weight")) if weight.format.kernels else {name: weight.values}
            tensors |= weight.format.constants(self.device, self.plan.dtype)
        return tensors

    def pack(self, prefix: str, names: Collection[str]) -> Tensor:
        """Converts those of a block's tensors into one flat tensor on the device."""
        layout = self._layout(prefix, names)
        flat = layout.zeros(self.device)
        views = layout.views(flat)
        with closing(converted([self.conversion(name) for name in views], self.device, self.pinned)) as results:
            for view, result in zip(views.values(), results, strict=True):
                view.copy_(result)
        return flat

    def adopt(self, prefix: str, names: Collection[str], table: Mapping[str, Tensor]) -> None:
        """Reads a block from now on from the result of `pack`, which the host keeps in `table[FLAT]`."""
        self._homes[prefix] = Home(self._layout(prefix, names), table)

    def move_to(self, device: torch.device) -> None:
        """Follows a host that has moved its flat tensors."""
        self.device = device
        self.restream(anew=True)

    def restream(self, anew: bool = False) -> bool:
        """Looks which weights have to be streamed now. Returns whether that has changed."""
        with STREAMING:
            if self._homes:
                absent = [
                    prefix + FLAT for prefix, home in self._homes.items() if home.table[FLAT].device != self.device
                ]
            else:
                absent = [name for name in self.plan.linears if name not in self._ready]
            self._prefetcher.release()
            self._ahead = {}
            self.source.remembered.collect()
            has_changed = absent != self._absent
            if has_changed or anew:
                self._absent = absent
                self._prefetcher = Prefetcher(absent, self.device, self.pinned)
            return has_changed

    def settle(self) -> bool:
        """Stops streaming the weights that have come to stay. Returns whether there were any."""
        self.source.remembered.collect()
        return any(name in self._ready for name in self._absent) and self.restream()

    def streaming_memory(self) -> StreamingMemory:
        """Estimates it for the largest block."""
        if self._streaming is None:
            self._streaming = self._estimate_streaming()
        return self._streaming

    def still_needs(self) -> int:
        """Returns the bytes that streaming will take on the card, and does not hold yet."""
        held = self._prefetcher.held_bytes() + sum(weight.values.nbytes for weight in self._ahead.values())
        return max(0, self.streaming_memory().held - held) if self._absent else 0

    def _held_size(self, name: str) -> int:
        return self.plan.sizes[name].get(self.residency(name), 0)

    def _drop(self, name: str) -> None:
        for table in (self._ready, self._reserved, self._packed):
            table.pop(name, None)

    def _upload_packed(self, names: Sequence[str]) -> None:
        sources = [[self.spec(name).source] for name in names]
        with closing(upload_ahead(sources, self.device, self.pinned)) as uploads:
            for name, [source], [arrived] in zip(names, sources, uploads, strict=True):
                self._check_cancel()
                self._packed[name] = arrived if arrived.device == source.device else arrived.clone()

    def _convert(self, names: Sequence[str], lazily: bool) -> None:
        at_once = [name for name in names if not (lazily and "blocks." in name and self.plan.tensors[name].is_linear)]
        new = [name for name in names if name not in self._reserved]
        jobs = {name: self.conversion(name) for name in dict.fromkeys([*new, *at_once])}
        # All memory is allocated first. Scattered among the fp32 sums, the results would leave gigabytes of gaps.
        for name in new:
            self._reserved[name] = allocated(*jobs[name], self.device)
        with closing(converted([jobs[name] for name in at_once], self.device, self.pinned)) as results:
            for name, result in zip(at_once, results, strict=True):
                self._check_cancel()
                self._keep(name, result)

    def _keep(self, name: str, result: Weight) -> Weight:
        self._ready[name] = moved_into(self._reserved[name], result)
        del self._reserved[name]
        return self._ready[name]

    def _from_card(self, names: Sequence[str], keep: bool) -> dict[str, Weight]:
        found = {name: self._ready[name] for name in names if name in self._ready}
        absent = [name for name in names if name not in found]
        if not absent:
            return found
        ahead = self._ahead
        if absent[0] not in ahead or (len(absent) == len(ahead) and not keep):
            self._ahead = {}
        if absent[0] in ahead:
            return found | {name: ahead[name] for name in absent}
        del ahead
        return found | self._converted(absent, keep)

    def _converted(self, names: Sequence[str], keep: bool) -> dict[str, Weight]:
        """Converts streamed weights of one group. The next group is sent once this one's sources are freed."""
        results = {}
        specs = self._prefetcher.take(names, self._spec_to_send, keep)
        for name in names:
            spec = specs.pop(0)
            result = convert(spec, self.plan.formats[name])
            if (
                spec.remembered is None
                and self.plan.formats[name].remembered_part
                and name not in self.patches.replaced
            ):
                self.source.remembered.note(self.spec(name), result, self.source.version)
            results[name] = self._keep(name, result) if name in self._reserved else result
        del spec, result
        self._prefetcher.send_next(self._spec_to_send)
        return results

    def _spec_to_send(self, name: str) -> WeightSpec:
        return self.conversion(name)[0]

    def _from_home(self, prefix: str, keep: bool) -> dict[str, Weight]:
        def spec_of(name: str) -> WeightSpec:
            return WeightSpec(name, self._homes[name.removesuffix(FLAT)].table[FLAT].data)

        layout, table = self._homes[prefix]
        flat = table[FLAT].data
        if flat.device != self.device:
            with STREAMING:
                if prefix + FLAT not in self._absent:
                    self.restream()
                flat = self._prefetcher.take([prefix + FLAT], spec_of, keep)[0].source
                self._prefetcher.send_next(spec_of)
        return layout.views(flat)

    def _layout(self, prefix: str, names: Collection[str]) -> FlatLayout:
        def like(name: str) -> Weight:
            return self.plan.formats[name].empty(self.plan.tensors[name].shape, "meta", self.plan.is_centred(name))

        return FlatLayout({prefix + name: like(prefix + name) for name in names})

    def _estimate_streaming(self) -> StreamingMemory:
        if self._homes:
            size = max(home.layout.size for home in self._homes.values())
            return StreamingMemory(size, size, 0, 0)
        plan = self.plan
        sizes: Counter[str] = Counter()
        for name in plan.linears:
            sizes[group_of(name)] += plan.tensors[name].file_size if "blocks." in name else 0
        [(largest, sources)] = sizes.most_common(1)
        block = [name for name in plan.linears if group_of(name) == largest]
        sources += sum(tensor.nbytes for name in block for delta in self.spec(name).deltas for tensor in delta.tensors)
        results = sum(plan.formats[name].size_in_matmul(plan.tensors[name].shape, plan.dtype) for name in block)

        def work(name: str) -> int:
            info = plan.tensors[name]
            return math.prod(info.shape) * (plan.formats[name].work_bytes + DECODING_BYTES * info.format.is_packed)

        return StreamingMemory(sources, results, max(map(work, plan.linears)), plan.size_of(block))
