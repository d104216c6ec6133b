"""Keeps a loaded model through a prompt in which our nodes run again, as after a change of a LoRA before them.

ComfyUI drops their old outputs when the prompt starts, and with the last of those the converted weights would go.
"""

import weakref
from typing import Any

from ....wansprint.util.libraries import features
from ..prompt import ANY_TYPE, current_node, is_ours, links_into, running_prompt, type_of, with_ancestors
from .patcher import MetaPatcher

FEATURE = "Keeping weights through a change of LoRAs"
ENDS = ("execution_success", "execution_error", "execution_interrupted")
MODEL_WIRES = ("MODEL", *ANY_TYPE)

loaders_of: "weakref.WeakKeyDictionary[MetaPatcher, set[str]]" = weakref.WeakKeyDictionary()
"""The nodes that may have loaded a root's file."""


def note_loaders(root: MetaPatcher, wired_to: str) -> None:
    """Of the running node's input."""
    with features.using(FEATURE):
        prompt = running_prompt()
        link = links_into(prompt, current_node()).get(wired_to) if current_node() in prompt else None
        loaders_of[root] = {
            node
            for node in with_ancestors(prompt, link[:1] if link else (), lambda wire: wire in MODEL_WIRES)
            if not any(type_of(prompt, each) == "MODEL" for each in links_into(prompt, node).values())
        }


def keep_models() -> None:
    """One whose loader runs again is let go at once, so that two files are never in RAM for its sake."""
    import execution

    add_message, kept = execution.PromptExecutor.add_message, list[MetaPatcher]()

    def add_message_and_keep(executor: Any, event: str, data: Any, *args: Any, **kwargs: Any) -> Any:
        with features.using(FEATURE):
            if event == "execution_start":
                kept[:] = loaders_of
            elif event == "execution_cached" and any(map(is_ours, running_prompt().values())):
                kept[:] = [root for root in kept if loaders_of[root] and loaders_of[root] <= {*data["nodes"]}]
            elif event == "execution_cached" or event in ENDS:
                kept.clear()
        return add_message(executor, event, data, *args, **kwargs)

    execution.PromptExecutor.add_message = add_message_and_keep
