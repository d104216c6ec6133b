"""Reads a transformer's weights again, as they were before `optimize`, from the files that it was loaded from."""

import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..util.errors import WanSprintError
from ..util.hub import cached_snapshots
from ..wan.names import to_diffusers
from ..weights.convert import WeightSpec
from ..weights.model_file import read_weights

SAMPLES = 64
Places = str | os.PathLike[str] | list[str | os.PathLike[str]] | tuple[str | os.PathLike[str], ...] | None


class Digest(NamedTuple):
    dtype: torch.dtype
    checksum: int


class SourceFiles:
    """Only the files that the model really came from are ever used.

    The first time, every value is held to a digest of the model's. From then on, samples show a file that has changed.
    """

    def __init__(self, name: str, weights: Mapping[str, Tensor], places: list[str]) -> None:
        self.name, self.shapes = name, {key: weight.shape for key, weight in weights.items()}
        self._samples = {key: _sample(weight) for key, weight in weights.items()}
        self.digests = {key: digest_of(weight) for key, weight in weights.items()}
        self._matched: str | None = None
        # The program may change its working folder.
        self._places = [
            Path(place).expanduser().absolute() if Path(place).expanduser().exists() else place for place in places
        ]
        self.outdated: str | None = None
        """Why the files no longer give the model's weights."""

    def read(self) -> dict[str, WeightSpec]:
        """Each to the dtype that the model had."""
        causes = [self.outdated] if self.outdated else []
        near_misses = []
        for tensors, file in () if causes else self._candidates(causes):
            if not (keys := self._differences(tensors, every_value=file != self._matched)):
                self._matched = file
                return {key: self._spec(key, tensors[key]) for key in self.shapes}
            near_misses.append((len(keys), to_diffusers(keys[0]), file))
        if near_misses:  # a folder also holds the other expert
            _, key, file = min(near_misses)
            causes = [
                f"{key} in {file} is not what the model had. The file has changed, or the model was changed before "
                "optimize, as by fuse_lora."
            ]
        cause = causes[0] if causes else "diffusers has no record of those, as after from_single_file."
        raise WanSprintError(
            f"The LoRAs of {self.name} cannot change, since that needs its weights from their files: {cause} "
            "Load the model again, and give optimize the LoRAs, or as source the files that hold its weights."
        )

    def _candidates(self, causes: list[str]) -> Iterator[tuple[dict[str, Tensor], str]]:
        for place in self._places:
            paths = [place] if isinstance(place, Path) else cached_snapshots(place)
            for path in filter(Path.exists, paths):
                try:
                    yield from read_weights(path)
                except WanSprintError as error:
                    causes.append(str(error))
            if not causes:
                causes.append(f"{place} is gone, or holds no safetensors weights.")

    def _differences(self, tensors: Mapping[str, Tensor], every_value: bool) -> list[str]:
        def fits(key: str, sample: Tensor) -> bool:
            has_shape = key in tensors and tensors[key].shape == self.shapes[key]
            return has_shape and torch.equal(_sample(tensors[key]).to(sample), sample)

        keys = [key for key, sample in self._samples.items() if not fits(key, sample)]
        if keys or not every_value:
            return keys
        return [key for key, digest in self.digests.items() if digest_of(tensors[key].to(digest.dtype)) != digest]

    def _spec(self, key: str, tensor: Tensor) -> WeightSpec:
        spec = WeightSpec(key, tensor, self._samples[key].dtype)
        return spec if tensor.dtype == spec.dtype else replace(spec, decode=partial(_as_loaded, spec.dtype))


def places_of(source: Places, recorded: object) -> list[str]:
    """`recorded` is where diffusers says that the model is from."""
    given = source if isinstance(source, (list, tuple)) else [source or recorded] if source or recorded else []
    if not all(isinstance(place, (str, os.PathLike)) for place in given):
        raise WanSprintError("source is a model's file, folder or Hub id, or a list of them.")
    return [str(place) for place in given]


def digest_of(tensor: Tensor) -> Digest:
    """A checksum of the sums of its bits by row and by column, which any device computes as fast as it reads."""
    rows = tensor.detach().reshape(len(tensor), -1).contiguous().view(torch.uint8)
    is_aligned = rows.shape[1] % 8 == rows.storage_offset() % 8 == 0
    words = (rows if is_aligned else F.pad(rows, (0, -rows.shape[1] % 8)).clone()).view(torch.int64)
    return Digest(tensor.dtype, zlib.crc32(torch.cat([words.sum(0), words.sum(1)]).cpu().numpy().data))


def _sample(tensor: Tensor) -> Tensor:
    """The step is odd, so that they fall in different columns."""
    values = tensor.detach().reshape(-1)
    return values[:: len(values) // SAMPLES | 1].to("cpu", copy=True)


def _as_loaded(dtype: torch.dtype, stored: Tensor) -> Tensor:
    """Wan's diffusers folders are in fp32, and were rounded as they loaded."""
    return stored.to(dtype).to(torch.float32, copy=True)
