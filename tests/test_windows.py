"""The portable build's steps on Windows' Python, under Wine. Only `scripts/test --windows` runs these."""

import json
import re
import time

import psutil
import pytest
import torch
from clips import UNCOMPILED, clips_in, results_in, single_files, write_image
from safetensors.torch import load_file
from studio import Studio, compile_, fuse, mentions, quantize, stock_lora
from test_compile_backends import doctor
from test_examples import NAMES, frames
from test_save import prompt as save_prompt

from harness.examples import load_example
from harness.tiny_files import SIZES, shrink, write_start_image
from wansprint.util.quality import relative_error


class Portable(Studio):
    """Starts ComfyUI as the portable build's run_cpu.bat does."""

    def __init__(self, windows, models):
        super().__init__(windows.comfyui, models, ["--cpu"], windows.variables, installed_in=windows.portable)
        self.windows = windows

    def start(self, arguments, log):
        return self.windows.start(r"ComfyUI\main.py", *arguments, log=log)

    def file(self, saved):
        return super().file({**saved, "subfolder": saved["subfolder"].replace("\\", "/")})


def packages(windows):
    return set(windows.run("-m", "pip", "list", "--format=freeze").lower().split())


@pytest.fixture(scope="module")
def installed(windows):
    """Runs install.py as the docs give it. Gives the packages before and after."""
    before = packages(windows)
    windows.run(r"ComfyUI\custom_nodes\WanSprint\install.py")
    return before, packages(windows)


@pytest.fixture(scope="module")
def server(windows, installed, models):
    with Portable(windows, models) as studio:
        write_start_image(studio.base / "input")
        yield studio


@pytest.fixture
def command(windows, installed):
    """Runs the command line as the docs give it for the portable build, and gives its JSON."""

    def run(*arguments, status=0):
        return json.loads(windows.run(r"ComfyUI\custom_nodes\WanSprint\wansprint", *arguments, "--json", status=status))

    return run


def test_the_install_adds_torchao_and_replaces_nothing(installed):
    before, after = installed
    assert before < after
    assert {"torchao", "matplotlib"} <= {line.split("==")[0] for line in after - before}


@pytest.mark.parametrize("name", NAMES)
def test_an_example_runs(server, name):
    prompt = shrink(load_example(name))
    result = server.run(prompt)
    codes = {warning["code"] for warning in result.entry["wansprint"]["warnings"]}
    assert codes <= {"not_compiled", "profile_limited", "videos_differ"}
    for node in (node for node, entry in prompt.items() if entry["class_type"] == "SaveVideo"):
        video = frames(server.file(result.output(node)["images"][0]))
        assert video[-1].shape == (SIZES["height"], SIZES["width"], 3) and video[-1].std() > 1
    assert "Traceback" not in server.log.partition("got prompt")[2]


@pytest.mark.parametrize(("format", "limit"), [("int8", 0.02), ("fp8", 0.06)])
def test_the_video_is_stocks_and_the_node_says_why_it_is_not_compiled(server, format, limit):
    video = server.sample([fuse("lightning"), quantize(format=format), compile_(backend="auto")])
    assert 0 < video.distance(server.sample([stock_lora("lightning")])) < limit
    assert mentions(video.warnings("compile"), "'cl' was not found")


def test_a_saved_model_loads_on_linux_and_a_second_does_not_replace_it(server, cpu, models):
    names = []
    for strength in (1.0, 0.5):
        result = server.run(save_prompt([fuse("lightning", strength), quantize()], "fusé/modèle 猫"))
        names.append(server.file(result.output("save")["files"][0]))
    assert names[0] != names[1] and sorted(names[0].parent.iterdir()) == names
    (models / "diffusion_models/from Windows.safetensors").symlink_to(names[0])
    assert cpu.sample([], model="from Windows").distance(cpu.sample([fuse("lightning")])) < 0.06
    for path in names:  # Windows refuses this while a file is open or mapped
        server.windows.run("-c", "import os, sys; os.remove(sys.argv[1])", path)


def test_the_doctor_names_windows_and_not_the_user(server, command):
    for report in (doctor(server), "\n".join(line for part in command("doctor")["sections"].values() for line in part)):
        assert mentions(report, "Windows") and mentions(report, "'cl' was not found")
        assert "Équipe" not in report


def test_the_plain_report_goes_through_a_pipe_in_windows_code_page(windows, installed):
    report = windows.run(r"ComfyUI\custom_nodes\WanSprint\wansprint", "doctor", "--speed")
    assert report.startswith("Next step") and "Versions" in report


def test_bake_writes_what_it_writes_on_linux(windows, command, wansprint, models):
    source, lora = models / "diffusion_models/fp16.safetensors", models / "loras/lightning.safetensors"
    target = windows.portable / "modèles cuits" / "猫.safetensors"
    arguments = ["bake", source, "--lora", f"{windows.path(lora)}:0.5", "--quantize", "none", "-o", target]
    assert command(*arguments)["files"][0]["path"] == windows.path(target)
    assert "exists" in command(*arguments, status=1)["error"]
    [on_linux] = wansprint("bake", source, "--lora", f"{lora}:0.5", "--quantize", "none")["files"]
    ours, theirs = load_file(target), load_file(on_linux["path"])
    assert ours.keys() == theirs.keys() and all(relative_error(ours[name], theirs[name]) < 1e-3 for name in ours)
    # A drive's colon is not that of a strength, and a name that the code page lacks is still printed.
    said = windows.run(windows.pack / "wansprint", "bake", target, "--lora", lora, "-o", target.with_stem("猫 2"))
    assert load_file(target.with_stem("猫 2"))["blocks.0.ffn.0.weight"].dtype == torch.float8_e4m3fn
    assert "modèles cuits" in said


def test_a_sheet_renders_with_no_install_and_goes_on_where_it_was(windows, command, models):
    folder = windows.portable / "nuit d'été"
    folder.mkdir()
    image = windows.path(write_image(folder / "猫.png", 0))
    lora = windows.path(models / "loras/lightning.safetensors")
    flags = ["generate", *single_files(models, "i2v"), "--size", "32x32", "--frames", "5", "--steps", "2", *UNCOMPILED]
    for seed, done_before in ((1, 0), (2, 1)):
        rows = f"Name;Prompt;Image;Seed;LoRA\r\n猫;a;{image};{seed};{lora}:0.5\r\nb;b;猫.png\r\n"
        (folder / "rows.csv").write_bytes(rows.encode("utf-8-sig"))
        assert command(*flags, "--jobs", folder / "rows.csv", "-o", folder)["done_before"] == done_before
    assert [row["file"] for row in results_in(folder, ";")] == ["猫_2.mp4", "b.mp4"]
    command("generate", "--like", folder / "猫.mp4", "-o", folder / "again.mp4")
    clips = clips_in(folder)
    assert clips["again"] == clips["猫"] != clips["猫_2"]


def test_the_cache_is_in_the_users_folder_and_is_cleared(windows, command):
    [local] = windows.prefix.glob("drive_c/users/Équipe vidéo/AppData/Local")
    (folder := local / "wansprint").mkdir(exist_ok=True)
    for name in (f"after-{'a' * 16}-{'b' * 16}.jit", "my model.pt2"):
        (folder / name).write_text("12345")
    listed = command("cache", "list")
    assert listed["folder"] == windows.path(folder) and [row["bytes"] for row in listed["packages"]] == [5]
    assert command("cache", "clear")["removed"] == 1
    assert [path.name for path in folder.glob("*.*") if path.suffix != ".txt"] == ["my model.pt2"]


# No node starts a compile without a C++ compiler, so this does. It ends the build at the stage in its argument.
BUILD = """
import sys, time
sys.path.insert(0, sys.argv[1])
import torch
from wansprint.compile.children import build_packages
from wansprint.compile.spec import Job
from wansprint.engine.specs import patch_embed_spec

def on_progress(progress):
    if progress.stages == ("exporting",) and sys.argv[2] != "failure":
        print("started", flush=True)
        if sys.argv[2] == "cancel":
            raise KeyboardInterrupt
        time.sleep(600)

try:
    build_packages([Job(patch_embed_spec(256, 36), torch.device("cpu"), (), (), "aoti")], on_progress, print)
except BaseException as error:
    print(type(error).__name__, error, flush=True)
"""


def leftovers(windows):
    """Lists the folders of compiles, and the processes that work in one or watch over one."""
    folders = [path for path in windows.prefix.glob("drive_c/users/*/**/wansprint-*") if path.is_dir()]
    lines = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    return folders + [line for line in lines if "python_embeded" in line and re.search("janitor|compile.worker", line)]


@pytest.mark.parametrize("end", ["cancel", "kill"])
def test_a_compile_child_starts_and_leaves_nothing_when_it_is_ended(windows, installed, end):
    with windows.running("-c", BUILD, windows.pack, end) as parent:
        assert parent.stdout.readline().strip() == b"started"
        if end == "cancel":
            assert parent.stdout.readline().strip() == b"KeyboardInterrupt"
        else:
            assert len(leftovers(windows)) == 3
    deadline = time.monotonic() + 30 * (end == "kill")
    while leftovers(windows) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert leftovers(windows) == []


def test_a_compile_child_that_fails_names_the_cause(windows, installed):
    assert mentions(windows.run("-c", BUILD, windows.pack, "failure"), "compiling 'patch_embed' failed", "cl")
    assert leftovers(windows) == []


ADVICE = """
import sys
sys.path.insert(0, sys.argv[1])
from wansprint.compile.toolchain import Interpreter, missing_for_triton
for missing in missing_for_triton(Interpreter.this()):
    print(missing.remedy)
"""


def test_the_command_that_a_card_without_triton_is_given_installs_it(windows, installed):
    install, headers = windows.run("-c", ADVICE, windows.pack).splitlines()
    assert mentions(headers, "curl", windows.path(windows.portable / "python_embeded"), "tools/include tools/libs")
    windows.run("-c", "import os, sys; sys.exit(os.system(f'\"{sys.argv[1]}\"'))", install.removeprefix("Run: "))
    assert windows.run("-c", ADVICE, windows.pack).splitlines() == [headers]
    assert any(line.startswith("triton-windows==") for line in packages(windows))


def test_reading_and_trimming_a_mapped_weight_reach_the_system_and_change_no_byte(windows, installed):
    code = """
import sys
import torch
from safetensors.torch import load_file, save_file
sys.path.insert(0, r"ComfyUI\\custom_nodes\\WanSprint")
from wansprint.util.pages import Pages
save_file({"weight": torch.arange(1 << 20)}, "pages.safetensors")
weight = load_file("pages.safetensors")["weight"]
pages = Pages.of(weight)
for advise in (pages.read, pages.trim, pages.evict):
    advise()
print(pages.size, torch.equal(weight, torch.arange(1 << 20)))
"""
    assert windows.run("-c", code).split() == [str(8 << 20), "True"]
