"""Environments in which a server really lacks a compiler, the CUDA toolkit or a library."""

import os
import re
from pathlib import Path

CPP_AND_TOOLKIT = r"\+\+|^(nvcc|ptxas|cuobjdump|nvdisasm|hipcc|cl|icpx)$"
EVERY_COMPILER = rf"{CPP_AND_TOOLKIT}|(^|-)(gcc|cc|clang|tcc)(-[\d.]+)?$"


def without_programs(folder: Path, hidden: str) -> dict[str, str]:
    """Its PATH has every other program, and its CUDA toolkit is an empty folder. Inductor and Triton start afresh."""
    programs, toolkit = folder / "bin", folder / "no-toolkit"
    programs.mkdir(parents=True)
    toolkit.mkdir()
    for place in map(Path, os.environ["PATH"].split(os.pathsep)):
        for program in place.iterdir() if place.is_dir() else ():
            if not re.search(hidden, program.name) and not os.path.lexists(programs / program.name):
                (programs / program.name).symlink_to(program.absolute())
    caches = {"TRITON_CACHE_DIR": str(folder / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    return {
        "PATH": str(programs),
        "CUDA_HOME": str(toolkit),
        "CUDA_PATH": str(toolkit),
        "CXX": "g++",
        "CC": "gcc",
        **caches,
    }


def without_libraries(folder: Path, missing: tuple[str, ...], broken: tuple[str, ...] = ()) -> dict[str, str]:
    """Python does not find the `missing` ones, and the `broken` ones raise when they are imported."""
    (site := folder / "site").mkdir(parents=True)
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({missing!r}))\n")
    for name in broken:
        (site / f"{name}.py").write_text("raise OSError('undefined symbol: made_for_another_torch')\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
