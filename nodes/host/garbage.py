"""Puts off Python's full garbage collections until a prompt with our nodes has ended.

Loading models makes so many objects that a first job would start two, of over half a second each. Young objects are
still collected, `gc.collect` works as always, and ComfyUI calls that itself after its prompts.
"""

import gc

from .keep_loaded import END_EVENTS
from .prompt import is_ours, running_prompt

FEATURE = "Putting off garbage collections"
NEVER = 1 << 30

_usual: list[int] = []
"""It holds the oldest generation's threshold while that is replaced."""


def on_event(event: str) -> None:
    young, middle, oldest = gc.get_threshold()
    if event == "execution_cached" and not _usual and any(map(is_ours, running_prompt().values())):
        _usual.append(oldest)
        gc.set_threshold(young, middle, NEVER)
    elif event in END_EVENTS and _usual:
        gc.set_threshold(young, middle, _usual.pop())
