"""A loaded package, called like the eager graph."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..errors import WanSprintError
from ..model.graphs import Weights
from .job import Job
from .torch_private import OPENERS


class Package:
    def __init__(self, job: Job, path: Path) -> None:
        self.job = job
        self._run = OPENERS[job.backend](job, path)

    def __call__(self, weights: Weights, *activations: Tensor) -> Sequence[Tensor]:
        """The native code trusts its inputs' shapes, dtypes, strides and addresses, so they are checked here."""
        signature = self.job.signature
        tensors = signature.flatten(weights, activations)
        signature.check(tensors)
        if signature.is_too_short(activations):
            return signature.eager(weights, *activations)
        try:
            return self._run([self._laid_out(tensor) for tensor in tensors])
        except RuntimeError as error:
            if "API call failed" not in str(error):
                raise
        # AOTInductor only prints the cause. With checked inputs that leaves memory, or a fault that this raises again.
        if self.job.device.type == "cuda":
            torch.cuda.synchronize(self.job.device)
        raise torch.OutOfMemoryError(f"{self.job.device} ran out of memory in the compiled graph '{signature.graph}'.")

    def _laid_out(self, tensor: Tensor) -> Tensor:
        if tensor.device != self.job.device:
            raise WanSprintError(f"A graph compiled for {self.job.device} got a tensor on {tensor.device}.")
        if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
            return tensor
        return tensor.clone(memory_format=torch.contiguous_format)
