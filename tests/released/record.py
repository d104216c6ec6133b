"""Runs a release, and writes what it promised to a new folder here. tests/test_contract.py holds us to every one.

    COMFYUI_DIR=.dev/ComfyUI .dev/venv/bin/python tests/released/record.py <commit, tag or folder>

A record is never edited: users still have what that release wrote.
"""

import argparse
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
from safetensors.torch import save, save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from released import surface

from harness import random_wan
from harness.graph import Graph
from harness.server import PACK_FOLDER, Server
from harness.tiny_files import write_tiny_files

HERE = Path(__file__).resolve().parent
SOURCE, LORA, SAVED = "source.safetensors", "lora.safetensors", "saved.safetensors"
FP8 = ("Quantize", {"format": "fp8"})


def unpacked(release, work):
    if Path(release).is_dir():
        return Path(release).resolve()
    subprocess.run(["git", "archive", "--output", work / "release.zip", release], cwd=HERE.parents[1], check=True)
    with zipfile.ZipFile(work / "release.zip") as archive:
        archive.extractall(work / "release")
    return work / "release"


def write_models(models):
    write_tiny_files(models)
    weights = random_wan.model(surface.SMALLEST, 0, torch.float16)
    for name, weight in weights.items():
        # The layers around the block are most of the file. With a short period they compress to nothing.
        if weight.ndim > 1 and not name.startswith("blocks."):
            weights[name] = weight.flatten()[torch.arange(weight.numel()) % 251].view_as(weight)
    save_file(weights, models / "diffusion_models" / SOURCE)
    save_file(random_wan.lightning(surface.SMALLEST, 1, change=0.2), models / "loras" / LORA)


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def python_names(code):
    """The names that the docs import or call, and the members that they use or that a top-level class has."""
    import wansprint

    imports = re.findall(r"^from (wansprint\S*) import (.+)", code, re.MULTILINE)
    paths = {f"{module}:{name}" for module, names in imports for name in names.split(", ")}
    paths |= {f"{module}:{name}" for module, name in re.findall(r"\b(wansprint[\w.]*)\.(\w+)\(", code)}
    paths |= {f"wansprint:{name}" for name in wansprint.__all__}
    found = {}
    for path in sorted(paths):
        module, name = path.split(":")
        found[path] = surface.python_name(path)
        if inspect.isclass(kind := pkgutil.resolve_name(path)):
            if not re.search(rf"\b{name}\(", code):  # users get its objects, and do not make them
                found[path] = {"kind": found[path]["kind"]}
            members = [each for each in (*surface.fields(kind), *vars(kind)) if re.search(rf"\.{each}\b", code)]
            members += surface.fields(kind) if module == "wansprint" else []
            found |= {f"{path}.{each}": surface.python_name(f"{path}.{each}") for each in members}
    return found


def documented(keys, code):
    words = set(re.findall(r"\w+", code))
    return {path: kind for path, kind in keys.items() if re.findall(r"\w+", path)[-1] in words and kind != "null"}


def written_by(server, models, help_plan):
    """The files that users keep, and what the release made of them."""
    baking = surface.with_save(surface.sampling(SOURCE, ("FuseLora", {"lora_name": LORA, "strength": 1.0}), FP8))
    model = server.download(server.run(baking).output("Save")["files"][0])
    (models / "diffusion_models" / SAVED).write_bytes(model)
    exact = server.run(surface.sampling(SAVED, ("Attention", {"mode": "exact"})))

    graph = Graph()
    graph.add("WanSprintProfile", "profile", model=graph.quantize(graph.load(SAVED)), token_counts="64, 1560", runs=5)
    saved = server.run(graph).output("profile")["files"]
    profile = server.download(next(file for file in saved if file["filename"].endswith(".json"))).decode()

    def plan(**inputs):
        result = server.run(surface.sampling(SAVED, FP8, ("Executor", {"mode": "staged", **inputs})))
        return json.dumps(surface.plan(result))

    return {
        "model.safetensors": model,
        "latents.safetensors": save({"latents": surface.latents(server, exact)}),
        "profile.json": profile,
        "plan_of_profile.json": plan(profile=profile),
        "help_plan.json": help_plan,
        "plan_of_help_plan.json": plan(plan_json=help_plan),
    }


def record(tree, work, folder):
    sys.path.insert(0, str(tree))
    import wansprint

    assert Path(wansprint.__file__).is_relative_to(tree), f"{wansprint.__file__} is not the release's"
    paths = [tree / "README.md", *tree.glob("docs/*.md"), *tree.glob("web/docs/*.md")]
    pages = {path.name: path.read_text(encoding="utf-8") for path in paths}
    code = "\n".join(span for page in pages.values() for _, span in re.findall(r"(`+)(.+?)\1", page, re.DOTALL))
    write_models(work / "models")
    (work / "server/custom_nodes").mkdir(parents=True)
    (work / "server/custom_nodes" / PACK_FOLDER).symlink_to(tree, target_is_directory=True)
    with Server(work / "server", work / "models", ["--cpu"], {"WANSPRINT_CACHE": str(work / "cache")}) as server:
        files = written_by(server, work / "models", blocks("json", pages["WanSprintExecutor.md"])[0])
        contract = {
            "nodes": surface.nodes(server),
            "templates": surface.templates(server),
            "api": documented(surface.api_keys(server, SAVED), code),
            "commands": surface.commands(),
            "python": python_names(code),
            "report": documented(surface.report_keys(), code),
        }
    files["profiling.py"] = blocks("python", pages["profiling.md"])[0]
    for path in sorted((tree / "examples_workflows").rglob("*.json")):
        files[path.relative_to(tree).as_posix()] = path.read_bytes()

    folder.mkdir()
    (folder / "contract.json").write_text(as_text(contract) + "\n", encoding="utf-8")
    with zipfile.ZipFile(folder / "files.zip", "w", zipfile.ZIP_LZMA) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def as_text(value, indent=""):
    """JSON with each short entry on one line, so that a record can be read."""
    if len(short := json.dumps(value)) <= 140 or not isinstance(value, dict | list):
        return short
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + as_text(item, inner) for item in value) + f"\n{indent}]"
    return (
        "{\n" + ",\n".join(f'{inner}"{key}": {as_text(item, inner)}' for key, item in value.items()) + f"\n{indent}}}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", help="a commit, a tag or a folder, whose name the record takes")
    release = parser.parse_args().release
    if (folder := HERE / Path(release).name).exists():
        sys.exit(f"{folder} is there already, and a record is never replaced.")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        record(unpacked(release, work), work, folder)


if __name__ == "__main__":
    main()
