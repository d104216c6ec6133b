"""Installs every replacement of a ComfyUI internal. No other module assigns to ComfyUI's functions or objects.

Each hook imports its target itself, so that a release which moves the target costs that feature alone. Our part of a
call runs inside `features.using`, since ComfyUI makes these calls outside any node, where an error ends its queue.
"""

import inspect
from functools import partial
from typing import Any

from server import PromptServer

from ...wansprint.util.libraries import features
from . import early_compile, garbage, keep_loaded
from .compat.unknown_nodes import WATCHING, unknown_nodes
from .job import FEATURE as SHARING
from .job import job
from .optimizing import holds_no_ram
from .ui import templates

HISTORY = "Our nodes' text in /history"
STAYING_CACHED = "Staying in ComfyUI's cache when RAM is short"


def install() -> None:
    for feature, hook in (
        ("Logging any file's name", _escape_log_text),
        (HISTORY, _extend_history),
        (early_compile.FEATURE, _run_compiling_nodes_first),
        (keep_loaded.FEATURE, _keep_models_loaded),
        (garbage.FEATURE, _put_off_collections),
        (SHARING, _load_as_one_job),
        (STAYING_CACHED, _stay_cached),
        (WATCHING, _watch_unknown_nodes),
        ("Listing the examples among the templates", _serve_examples),
    ):
        with features.using(feature):
            hook()


def _escape_log_text() -> None:
    """Makes ComfyUI's stdout and stderr escape what they cannot encode, such as a file's name on Windows.

    Python's own stderr does that. ComfyUI's raises, which ends the queue's thread while it logs an error.
    """
    from app import logger

    for stream in filter(None, (logger.stdout_interceptor, logger.stderr_interceptor)):
        stream.reconfigure(errors="backslashreplace")


def _extend_history() -> None:
    """Wraps three calls around a prompt, since ComfyUI has no way to add to a finished node's output.

    `reset_progress_state` drops all progress handlers, so the timer is registered after it. `add_message` names the
    cached nodes, whose text is then repeated. The queue's `task_done` stores the entry, which gains our reports.
    """
    import execution

    from .ui import history

    def reset_and_time(*args: Any, **kwargs: Any) -> Any:
        result = reset_progress_state(*args, **kwargs)
        with features.using(history.TIMES):
            history.start_timer()
        return result

    def add_message_and_repeat(executor: Any, event: str, data: Any, *args: Any, **kwargs: Any) -> Any:
        result = add_message(executor, event, data, *args, **kwargs)
        if event == "execution_cached":
            with features.using(history.CACHED_TEXT):
                history.repeat_cached_lines(data["prompt_id"], data["nodes"])
        return result

    def task_done_with_reports(*args: Any, **kwargs: Any) -> Any:
        with features.using(HISTORY):
            args = history.with_reports(queue.currently_running, *args, **kwargs)
        return task_done(*args, **kwargs)

    with features.using(history.TIMES):
        reset_progress_state = execution.reset_progress_state
        execution.reset_progress_state = reset_and_time
    with features.using(history.CACHED_TEXT):
        add_message = execution.PromptExecutor.add_message
        execution.PromptExecutor.add_message = add_message_and_repeat
    queue = PromptServer.instance.prompt_queue
    task_done = queue.task_done
    queue.task_done = task_done_with_reports


def _run_compiling_nodes_first() -> None:
    """Wraps `ux_friendly_pick_node`, which picks the next node to run, so that a compile starts as early as it can."""
    from comfy_execution.graph import ExecutionList

    def pick_ours_first(pending: Any, ready: list[str], *args: Any, **kwargs: Any) -> Any:
        with features.using(early_compile.FEATURE):
            if not hasattr(pending, "wansprint_first"):
                pending.wansprint_first = early_compile.nodes_to_run_first(pending.dynprompt.get_original_prompt())
            ready = [node for node in ready if node in pending.wansprint_first] or ready
        return pick(pending, ready, *args, **kwargs)

    pick = ExecutionList.ux_friendly_pick_node
    ExecutionList.ux_friendly_pick_node = pick_ours_first


def _keep_models_loaded() -> None:
    """Wraps `add_message`, which announces a prompt before ComfyUI drops the old outputs that hold our weights."""
    from execution import PromptExecutor

    def keep_and_add_message(executor: Any, event: str, data: Any, *args: Any, **kwargs: Any) -> Any:
        with features.using(keep_loaded.FEATURE):
            keep_loaded.on_event(event, data)
        return add_message(executor, event, data, *args, **kwargs)

    add_message = PromptExecutor.add_message
    PromptExecutor.add_message = keep_and_add_message


def _put_off_collections() -> None:
    """Wraps `add_message`, which announces the start and the end of a prompt."""
    from execution import PromptExecutor

    def add_message_and_switch(executor: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        result = add_message(executor, event, *args, **kwargs)
        with features.using(garbage.FEATURE):
            garbage.on_event(event)
        return result

    add_message = PromptExecutor.add_message
    PromptExecutor.add_message = add_message_and_switch


def _load_as_one_job() -> None:
    """Wraps `load_models_gpu`, which unloads one model for the next, and `get_output_data`, which runs a node."""
    import comfy.model_management as manager
    import execution
    from comfy_execution.utils import CurrentNodeContext

    def load_in_job(models: Any, *args: Any, **kwargs: Any) -> Any:
        models = list(models)
        need = 0
        with features.using(SHARING):
            given = signature.bind(models, *args, **kwargs).arguments
            need = given.get("minimum_memory_required") or given.get("memory_required", 0)
        with job.loading(models, need):
            return load(models, *args, **kwargs)

    async def run_in_job(prompt: str, node: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await run(prompt, node, *args, **kwargs)
        finally:
            with features.using(SHARING), CurrentNodeContext(prompt, node):
                job.end_node()

    load = manager.load_models_gpu
    signature = inspect.signature(load)
    run = execution.get_output_data
    manager.load_models_gpu = load_in_job
    execution.get_output_data = run_in_job


def _stay_cached() -> None:
    """Wraps `all_outputs_dynamic`, by which the RAM-pressure cache spares the running prompt's mapped models."""
    from comfy_execution import caching

    def all_dynamic_or_ours(outputs: Any) -> bool:
        with features.using(STAYING_CACHED):
            outputs = outputs and [output for output in outputs if not holds_no_ram(output)]
        return all_dynamic(outputs)

    if hasattr(caching, "all_outputs_dynamic"):  # In ComfyUI 0.16 that cache is off unless it is asked for.
        all_dynamic = caching.all_outputs_dynamic
        caching.all_outputs_dynamic = all_dynamic_or_ours


def _watch_unknown_nodes() -> None:
    """Wraps `get_output_data`, which runs a node, to see which models pass through the nodes of other packs."""
    import execution

    async def run_watched(prompt: str, node: str, instance: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(run, prompt, node, instance, inputs, *args, **kwargs)
        return await unknown_nodes.run_node(node, type(instance), inputs, call)

    run = execution.get_output_data
    execution.get_output_data = run_watched


def _serve_examples() -> None:
    """Adds a middleware to the server, since the template browser does not look for a folder named as ours is."""
    PromptServer.instance.app.middlewares.append(templates.serve_examples)
