"""Opens the model that a run names."""

from pathlib import Path

from ..engine.renderer import ModelSource, Setup
from ..native.source import SingleFiles
from ..util.errors import WanSprintError
from ..util.libraries import required


def open_source(setup: Setup) -> ModelSource:
    if Path(setup.model).is_file():
        return SingleFiles(setup)
    if Path(setup.model).suffix in (".safetensors", ".gguf"):
        raise WanSprintError(f"{setup.model} does not exist.")
    if setup.model_low or setup.umt5 or setup.vae:
        raise WanSprintError(f"--model-low, --umt5 and --vae go with a single file, and {setup.model} is none.")
    for module in ("accelerate", "transformers", "diffusers"):
        required(module)
    from ..pipeline.renderer import PipelineFolder  # diffusers takes seconds to import.

    return PipelineFolder(setup)
