"""What `optimize` did."""

from dataclasses import dataclass, field, fields

from ..attention.guard import Tally


@dataclass(frozen=True)
class Report:
    device: str
    loras: dict[str, list[tuple[str, float]]]
    """Each fused file's name and strength, by transformer."""
    quantize: str | None
    """`fp8` or `int8`."""
    compile: str | None
    """`aoti` or `jit`. None where the blocks run eagerly."""
    attention: str | None
    """The name of the backend."""
    text_encoder: str | None
    ranks: int
    bytes_before: int
    bytes_after: int
    """Of the weights of the transformers and the text encoder."""
    seconds: float
    lines: list[str]
    """What was chosen, and why."""
    warnings: list[str]
    """Fallbacks, and likely mistakes. They are logged too."""
    guard: Tally = field(repr=False)
    """It goes on counting, as the pipeline runs."""

    def as_dict(self) -> dict[str, object]:
        """Fit for JSON."""
        guard = {"heads": self.guard.heads, "recomputed": self.guard.recomputed, "worst_kept": self.guard.worst_kept}
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"guard": guard}

    def __str__(self) -> str:
        guard = [self.guard.describe()] if self.guard.heads else []
        return "\n".join([*self.lines, *guard, *(f"Warning: {warning}" for warning in self.warnings)])
