"""Sequence parallelism over torch.distributed."""
