"""What is to be done to a model when it is loaded. Nodes write a recipe; loading carries it out."""

from dataclasses import dataclass

from .attention.choice import AttentionPlan
from .compile.options import Compilation
from .graph.run.execution import Execution
from .quantize.plan import Quantization


@dataclass(frozen=True)
class Recipe:
    quantization: Quantization | None = None
    compilation: Compilation | None = None
    attention: AttentionPlan | None = None
    loras: tuple[tuple[str, float], ...] = ()
    """The name and strength of each fused file, for the record. The host holds their tensors."""
    execution: Execution | None = None

    @property
    def replaces_blocks(self) -> bool:
        """Fusing changes only weights, and attention can be swapped in the stock blocks."""
        return any(step is not None for step in (self.quantization, self.compilation, self.execution))
