"""What saved workflows and API prompts rely on. Entries here may be added at the end, and never changed."""

import os
import subprocess
import sys

import pytest

from harness.client import OPENER
from harness.environment import ROOT
from harness.server import PACK_FOLDER

pytestmark = pytest.mark.core

# Required inputs, optional inputs, outputs.
CONTRACT = {
    "WanSprintFuseLora": (["model", "lora_name", "strength"], [], ["MODEL"]),
    "WanSprintFuseLightx2v": (
        ["model_high", "model_low", "lora_high", "lora_low", "strength_high", "strength_low"],
        [],
        ["MODEL", "MODEL"],
    ),
    "WanSprintQuantize": (["model", "format"], ["keep_blocks"], ["MODEL"]),
    "WanSprintCompile": (["model", "backend"], ["preset", "options"], ["MODEL"]),
    "WanSprintAttention": (["model", "mode"], ["tolerance"], ["MODEL"]),
    "WanSprintXformers": (["model", "enabled"], ["check_backward"], ["MODEL", "STRING"]),
    "WanSprintQuantizeTextEncoder": (["clip"], [], ["CLIP"]),
    "WanSprintSave": (["model", "filename_prefix"], [], []),
    "WanSprintLoadDiffusers": (["folder"], [], ["MODEL", "MODEL"]),
    "WanSprintProfile": (
        ["model", "token_counts"],
        ["sm_counts", "warmup", "runs", "seconds_per_cell"],
        ["IMAGE", "STRING"],
    ),
    "WanSprintExecutor": (["model", "mode"], ["plan", "plan_json", "profile"], ["MODEL"]),
    "WanSprintDoctor": ([], ["model"], ["STRING"]),
    "WanSprintCompare": (["reference", "candidate"], ["fps"], ["IMAGE", "STRING"]),
    "WanSprintStepTimer": (["model", "side", "run"], [], ["MODEL"]),
}


@pytest.mark.parametrize("node", CONTRACT)
def test_a_node_keeps_its_inputs_in_order_and_its_help_page_names_them(cpu, node):
    info = cpu.request(f"/object_info/{node}")[node]
    required, optional, _ = CONTRACT[node]
    assert (
        info["input_order"].get("required", []),
        info["input_order"].get("optional", []),
        info["output"],
    ) == CONTRACT[node]
    with OPENER.open(f"{cpu.url}/extensions/{PACK_FOLDER}/docs/{node}.md") as response:
        page = response.read().decode()
    assert [name for name in required + optional if f"`{name}`" not in page] == []


def test_the_engine_imports_neither_comfyui_nor_a_heavy_library():
    code = """
import importlib, pkgutil, sys, wansprint
for module in pkgutil.walk_packages(wansprint.__path__, "wansprint."):
    if ".kernels." not in module.name and ".pipeline." not in module.name:
        importlib.import_module(module.name)
heavy = ("comfy", "torchao", "diffusers", "triton", "torch._inductor", "matplotlib")
print([name for name in heavy if name in sys.modules])
"""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == "[]"
