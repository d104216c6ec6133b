"""A forecast's one setting, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..util.errors import WanSprintError

DEFAULT_TOLERANCE = 0.2
SHORT_JOB_STEPS = 8
"""A job of so few steps is distilled, and each of them counts."""
SHORT_JOB = f"{SHORT_JOB_STEPS} steps or fewer are left as they are"


@dataclass(frozen=True)
class ForecastPlan:
    tolerance: float = DEFAULT_TOLERANCE
    """The weighted error that the forecasts between two computed calls may add up to."""

    @staticmethod
    def of(tolerance: object) -> "ForecastPlan":
        """Reads a user's tolerance, where 0 is the default one."""
        if not isinstance(tolerance, int | float) or not 0 <= tolerance <= 1:
            raise WanSprintError(f"The forecast's tolerance is a number from 0 to 1, not {str(tolerance)[:60]!r}.")
        return ForecastPlan(tolerance or DEFAULT_TOLERANCE)


def why_not_this_schedule(sigmas: Sequence[float]) -> str | None:
    """Says why no step of a schedule can be forecast. `sigmas` ends with the noise that is left."""
    if len(sigmas) - 1 <= SHORT_JOB_STEPS:
        return SHORT_JOB
    if sigmas[0] > 1 or not all(later < earlier for earlier, later in pairwise(sigmas)):
        return "the sigmas do not fall steadily from 1 or less"
    return None


@dataclass
class ForecastStats:
    calls: int = 0
    """The positive and the negative prompt count as a call each."""
    computed: int = 0
    worst_error: float = 0.0
    """The error of the worst forecast that the next computed call checked, relative to the model's output."""
    obstacle: str | None = None
    """The last thing that kept a call from being forecast, other than its error."""

    @property
    def left_alone(self) -> str | None:
        """Says why every call was computed, if there was such a cause."""
        return self.obstacle if self.computed == self.calls else None

    def count(self, is_computed: bool) -> None:
        self.calls += 1
        self.computed += is_computed

    def as_dict(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("calls", "computed", "worst_error", "left_alone")}

    def describe(self) -> str:
        if self.left_alone:
            return f"No step is forecast: {self.left_alone}."
        text = f"{self.computed} of {self.calls} calls computed."
        if self.worst_error:
            text += f" Where it was checked, the forecast was at most {self.worst_error:.1%} off."
        return text
