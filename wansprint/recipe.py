"""What is to be done to a model when it is loaded. Nodes write a recipe; loading carries it out."""

from dataclasses import dataclass

from .compile.options import Compilation
from .quantize.plan import Quantization


@dataclass(frozen=True)
class Recipe:
    quantization: Quantization | None = None
    compilation: Compilation | None = None

    @property
    def replaces_blocks(self) -> bool:
        """Fusing alone changes weights and no code."""
        return self.quantization is not None or self.compilation is not None
