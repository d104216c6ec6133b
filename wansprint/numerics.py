"""How far a result is from its reference."""

from torch import Tensor


def relative_error(actual: Tensor, reference: Tensor) -> float:
    """NaN if either holds one, so test it with `error < limit`."""
    reference = reference.float()
    return float((actual.float() - reference).norm() / reference.norm())
