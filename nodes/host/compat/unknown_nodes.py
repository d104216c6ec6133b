"""Notes when a node of another pack has had a model in its hands, since it may have changed the weights in place.

Nothing else would tell: such a change leaves no mark on a tensor, and comparing all values means reading them all.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ....wansprint.util.libraries import features
from ..prompt import current_node
from .stock_code import is_own_module

FEATURE = "Seeing which nodes have had a model"
# Some packs pass models on inside a dict or a tuple, and ComfyUI puts each value in a list.
DEEPEST = 5


class UnknownNodes:
    def __init__(self) -> None:
        self.runs = 0
        """How often any of them has run."""
        self._last_run: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
        self._running: str | None = None

    def version_of(self, module: torch.nn.Module) -> int:
        """Gives a number that changes whenever the module's weights may have."""
        return self._last_run.get(module, 0)

    def assume_one_unless_watching(self, *values: object) -> None:
        """Our nodes call this. On a ComfyUI that runs nodes in another way, any of them may have run before."""
        if self._running != current_node():
            self._note(values)

    def watch(self) -> None:
        import execution

        run = execution.get_output_data

        async def run_and_note(prompt: str, node: str, instance: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            kind, outputs, self._running = type(instance), None, node
            origin = getattr(kind, "RELATIVE_PYTHON_MODULE", kind.__module__).partition(".")[0]
            if origin in ("nodes", "comfy_extras") or is_own_module(kind.__module__):
                return await run(prompt, node, instance, inputs, *args, **kwargs)
            self.runs += 1
            try:
                return (outputs := await run(prompt, node, instance, inputs, *args, **kwargs))
            finally:
                with features.using(FEATURE):
                    self._note([inputs, outputs])

        execution.get_output_data = run_and_note

    def _note(self, values: object) -> None:
        self.runs += 1
        self._last_run.update(dict.fromkeys(_modules_in(values, DEEPEST), self.runs))


def _modules_in(value: object, depth: int) -> Iterator[torch.nn.Module]:
    if isinstance(value, ModelPatcher):
        yield value.model
    elif isinstance(value, CLIP):
        yield value.patcher.model
    elif depth >= 0 and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _modules_in(item, depth - 1)


unknown_nodes = UnknownNodes()
