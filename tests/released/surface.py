"""What users' workflows and programs see of WanSprint, as JSON. The recorder asks a release, and the tests this tree.

It names nothing private, since it must run on both.
"""

import argparse
import asyncio
import dataclasses
import inspect
import itertools
import json
import operator
import pkgutil
import runpy
import urllib.error
import uuid
from unittest.mock import patch

import aiohttp
from safetensors import safe_open
from safetensors.torch import load_file

from harness import random_wan, tiny_pipelines
from harness.graph import Graph
from harness.server import PACK_FOLDER

COMPARE_ROUTE = "/wansprint/compare_with_stock"
CLIP, STEPS = (64, 48, 9), 2
RUNS = itertools.count()
SMALLEST = random_wan.Size(width=128, feed_forward=128, blocks=1)
# The types that the canvas shows as widgets, and the settings of each that a saved value depends on.
WIDGETS = {
    "INT": ("default", "min", "max"),
    "FLOAT": ("default", "min", "max", "step"),
    "STRING": ("default",),
    "BOOLEAN": ("default",),
    "COMBO": (),
}
# What must hold between a released value and today's, where an addition would break users.
CLOSED = {"default": operator.eq, "required": lambda released, today: set(today) <= set(released)}


def breaks(released, today, path=""):
    """Yields each change that is not an addition. A dictionary may gain keys, and a list may grow at its end."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key not in today:
                yield f"{path}/{key} is gone"
            elif key not in CLOSED:
                yield from breaks(value, today[key], f"{path}/{key}")
            elif not CLOSED[key](value, today[key]):
                yield f"{path}/{key} was {value!r}, and is {today[key]!r}"
    elif isinstance(released, list) and isinstance(today, list):
        yield from breaks(dict(enumerate(released)), dict(enumerate(today)), path)
    elif released != today:
        yield f"{path} was {released!r}, and is {today!r}"


def nodes(server):
    everything = server.request("/object_info")
    return {name: _node(info) for name, info in everything.items() if name.startswith("WanSprint")}


def _node(info):
    required, optional = (info["input_order"].get(kind, []) for kind in ("required", "optional"))
    specifications = info["input"].get("required", {}) | info["input"].get("optional", {})
    return {
        "inputs": [_input(name, *specifications[name]) for name in required + optional],
        "required": required,
        "outputs": info["output"],
        "is_output": info["output_node"],
    }


def _input(name, kind, settings):
    found = {"name": name, "type": kind}
    if kind == "COMBO":
        choices = settings["options"]
        if all(choice.endswith(".safetensors") for choice in choices):  # the user's own files
            return found
        return found | {"default": settings.get("default", choices[0]), "choices": choices}
    return found | {key: settings.get(key) for key in WIDGETS.get(kind, ())}


def templates(server):
    return dict.fromkeys(server.request("/workflow_templates")[PACK_FOLDER], "listed")


def commands():
    """Of the parser that `python -m wansprint` uses, which is caught as it starts to parse."""
    stop = patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
    with stop as parse, patch("sys.argv", ["wansprint", "cache"]):
        try:
            runpy.run_module("wansprint", run_name="__main__")
        except SystemExit:
            return _command(parse.call_args.args[0])


def _command(parser):
    found = {"required": [], "positional": [], "flags": {}, "commands": {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found["commands"] = {name: _command(command) for name, command in action.choices.items()}
            continue
        argument = {"default": json.loads(json.dumps(action.default, default=str)), "values": action.nargs}
        argument["choices"] = action.choices and list(action.choices)
        argument["repeats"] = isinstance(action, argparse._AppendAction)
        found["flags"] |= dict.fromkeys(action.option_strings, argument)
        found["positional"] += [] if action.option_strings else [{"name": action.dest, **argument}]
        found["required"] += [(action.option_strings or [action.dest])[-1]] * action.required
    return found


def python_name(path):
    """Of a name such as `wansprint.graph.program:Program.of`. A field has nothing to describe but its presence."""
    module, _, name = path.partition(":")
    owner, _, member = name.rpartition(".")
    if owner and member in fields(pkgutil.resolve_name(f"{module}:{owner}")):
        return {"kind": "field"}
    found = pkgutil.resolve_name(path)
    if inspect.isclass(found) and issubclass(found, BaseException):
        return {"kind": "error"}
    if not callable(found):
        return {"kind": "field"}
    parameters = inspect.signature(found).parameters.values()
    return {
        "kind": "class" if inspect.isclass(found) else "function",
        "required": [each.name for each in parameters if each.default is each.empty],
        "positional": [_parameter(each) for each in parameters if each.kind != each.KEYWORD_ONLY],
        "keyword": [_parameter(each) for each in parameters if each.kind == each.KEYWORD_ONLY],
    }


def fields(kind):
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def _parameter(parameter):
    if parameter.default is parameter.empty:
        return {"name": parameter.name}
    return {"name": parameter.name, "default": "a function" if callable(parameter.default) else repr(parameter.default)}


def key_paths(value, path):
    """The JSON type at each path. A list's items share one."""
    if isinstance(value, dict):
        children = [(f"{path}.{key}", child) for key, child in value.items()]
    elif isinstance(value, list | tuple):
        children = [(f"{path}[]", child) for child in value]
    else:
        return {path: {int: "number", float: "number", str: "text", bool: "boolean"}.get(type(value), "null")}
    found = {path: "object" if isinstance(value, dict) else "list"}
    for inner, child in children:
        found |= {key: kind for key, kind in key_paths(child, inner).items() if kind != "null" or key not in found}
    return found


def report_keys():
    import wansprint

    transformer = tiny_pipelines.transformer(SMALLEST, seed=0)
    report = wansprint.optimize(transformer, quantize="fp8", compile=None, attention="exact", device="cpu")
    guard = {name: getattr(report.guard, name) for name in report.as_dict()["guard"]}
    return key_paths(report.as_dict(), "as_dict") | key_paths(guard, "report.guard")


def sampling(model, *chain):
    """A prompt that samples the file `model`. A step of the chain is a node's id less `WanSprint`, and its inputs."""
    graph = Graph()
    link = graph.load(model, "loader")
    for name, inputs in chain:
        link = graph.add(f"WanSprint{name}", name, model=link, **inputs)
    latent = graph.sampler(link, graph.random_inputs(CLIP), range(STEPS), STEPS, seed=1, node="sampler")
    # The sampler stops at the last step anyway. A new value keeps ComfyUI from answering out of its cache.
    graph["sampler"]["inputs"]["end_at_step"] += next(RUNS)
    graph.add("SaveLatent", "latents", samples=latent, filename_prefix="latents")
    return graph


def with_save(graph):
    graph.add("WanSprintSave", "Save", model=["Quantize", 0], filename_prefix=f"released/{uuid.uuid4().hex}")
    return graph


def latents(server, result):
    return load_file(server.file(result.output("latents")["latents"][0]))["latent_tensor"]


def plan(result):
    [found] = result.entry["wansprint"]["nodes"]["Executor"]["plans"]
    return found


def api_keys(server, model):
    """Of the history, the websocket and a saved file's metadata, from a prompt that fills them all."""
    chain = ("Quantize", {"format": "fp8"}), ("Executor", {"mode": "staged"})
    result, messages = asyncio.run(_listen(server, with_save(sampling(model, *chain))))
    outputs = {node: result.output(node) for node in ("Quantize", "Executor", "Save")}
    found = key_paths({"outputs": outputs, "wansprint": result.entry["wansprint"]}, "history")
    for event in sorted({message["type"] for message in messages if message["type"].startswith("wansprint.")}):
        found |= key_paths([message["data"] for message in messages if message["type"] == event], f"ws.{event}")
    [saved] = outputs["Save"]["files"]
    assert server.download(saved) == server.file(saved).read_bytes()
    with safe_open(server.file(saved), "pt") as file:
        found |= key_paths(json.loads(file.metadata()["wansprint"]), "metadata.wansprint")
    return found | _comparison_keys(server, model)


async def _listen(server, prompt):
    client, messages = uuid.uuid4().hex, []
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{server.url}/ws?clientId={client}") as socket:
        await socket.receive(timeout=60)  # the server greets a client once it knows it
        prompt_id = server.queue(prompt, client_id=client)
        while {"type": "executing", "data": {"node": None, "prompt_id": prompt_id}} not in messages[-1:]:
            message = await socket.receive(timeout=300)
            messages += [message.json()] if message.type == aiohttp.WSMsgType.TEXT else []
    return server.wait(prompt_id), messages


def _comparison_keys(server, model):
    graph = sampling(model, ("Quantize", {"format": "fp8"}))
    vae = graph.add("VAELoader", vae_name="tiny_vae.safetensors")
    graph.add("PreviewImage", images=graph.add("VAEDecode", samples=["sampler", 0], vae=vae))
    try:
        answer = server.request(COMPARE_ROUTE, {"prompt": graph})
    except urllib.error.HTTPError as error:
        if error.code in (404, 405):  # the first release has no such route
            return {}
        raise
    result = server.run(answer["prompt"])
    found = key_paths(answer | {"prompt": {}}, f"POST {COMPARE_ROUTE}")
    found |= key_paths(result.output(answer["videos"][0]), "history.outputs.Compare")
    return found | key_paths(result.entry["wansprint"].get("against_stock"), "history.wansprint.against_stock")
