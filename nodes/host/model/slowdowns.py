"""Says where another node costs speed, which node it is, and what to do. Each is said once in a sampling."""

from collections.abc import Mapping, Sequence

from ....wansprint.engine.reporter import Topic
from ....wansprint.util.codes import Code
from ..compat.authors import said_author
from ..compat.changes import BlockPart, Change
from .runtime import Runtime


def say_stock(runtime: Runtime, change: Change) -> None:
    if runtime.is_news((BlockPart.BLOCK, change.what)):
        text = f"Blocks run on stock code, uncompiled, where {change.what} needs it.{_advice(change.culprit)}"
        runtime.reporter.warn(Topic.COMPILE, Code.STOCK_BLOCKS, text)


def say_split(runtime: Runtime, changes: Sequence[Change], blocks: Mapping[str, int] | None = None) -> None:
    """For the first change of each part. `blocks` says how many have each."""
    for change in {change.part: change for change in reversed(changes)}.values():
        if runtime.is_news(change.what):
            count = blocks[change.what] if blocks else "some"
            text = f"In {count} blocks, attention runs on stock code for {change.what}. The rest runs on ours."
            runtime.reporter.show(Topic.COMPILE, text + _advice(change.culprit))


def say_whole_blocks(runtime: Runtime, patches: Sequence[object]) -> None:
    text = f"Another node has patched {len(patches)} whole blocks. What its code does itself is uncompiled."
    runtime.reporter.warn(Topic.COMPILE, Code.STOCK_BLOCKS, text + _advice(patches[0]))


def say_attention_not_used(runtime: Runtime, culprit: object) -> None:
    if runtime.is_news(Code.ATTENTION_NOT_USED):
        text = "Not used: another node's patch computes self-attention itself, in place of WanSprint."
        runtime.reporter.warn(
            Topic.ATTENTION, Code.ATTENTION_NOT_USED, f"{text}{said_author(culprit)} Keep one of the two."
        )


def _advice(culprit: object) -> str:
    if culprit is None:
        return ""
    start = f"{source} Bypass that node" if (source := said_author(culprit)) else " Bypass the node that adds it"
    return f"{start} if speed matters more than its effect."
