"""What a program or a command is told of a model that has been set up."""

from dataclasses import dataclass, field, fields

from ..attention.guard import GuardStats
from ..forecast.plan import ForecastStats


@dataclass(frozen=True)
class Report:
    device: str
    loras: dict[str, list[tuple[str, float]]]
    """Each fused file's name and strength, by transformer."""
    quantize: str | None
    """It is `fp8`, `int8` or None."""
    compile: str | None
    """It is `aoti` or `jit`, or None where the blocks run eagerly."""
    attention: str | None
    """The name of the backend."""
    text_encoder: str | None
    ranks: int
    bytes_before: int
    bytes_after: int
    """Both count the weights of the transformers and the text encoder."""
    seconds: float
    lines: list[str]
    """What was chosen, and why."""
    warnings: list[str]
    """Fallbacks, and likely mistakes. They are logged too."""
    guard: GuardStats = field(repr=False)
    """It goes on counting, as the pipeline runs."""
    vae: bool = False
    """Whether the VAE is sped up."""
    forecast: ForecastStats | None = None
    """It goes on counting too. It is None where no forecast was asked for."""

    def as_dict(self) -> dict[str, object]:
        """Returns the report in a form that JSON can hold."""
        counts = {"guard": self.guard.as_dict(), "forecast": self.forecast and self.forecast.as_dict()}
        return {each.name: getattr(self, each.name) for each in fields(self)} | counts

    def __str__(self) -> str:
        guard = [self.guard.describe(), *self.guard.advice] if self.guard.heads else []
        stats = self.forecast
        forecast = [stats.describe()] if stats and (stats.calls or stats.left_alone) else []
        return "\n".join([*self.lines, *guard, *forecast, *(f"Warning: {warning}" for warning in self.warnings)])
