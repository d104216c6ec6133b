"""Patches that a WanSprint model cannot honour. Each is refused by name, with the way out."""

from comfy.ldm.wan.model import WanModel
from comfy.model_patcher import ModelPatcher

from ...wansprint.errors import WanSprintError

MOVE_IT = "is tied to the original layers. Put that node after WanSprint's nodes."
HOOK_LORAS = (
    "A hook LoRA changes weights between steps, which a WanSprint model cannot do. "
    "Load it with a LoRA loader, or take WanSprint's nodes out of this branch."
)
NO_CFG_SPLIT = (
    "MultiGPU CFG Split cannot be used with WanSprint's nodes, whose model is made for one device. Take one of them "
    "out. At cfg 1 it has nothing to split, and `wansprint generate` under torchrun shares one video among cards."
)
SELECT_FIRST = "Put Select Model Device or Select CLIP Device before WanSprint's nodes, which choose kernels for it."


def check_adoptable(model: ModelPatcher) -> None:
    """For a stock MODEL, at the first of our nodes."""
    if "diffusion_model" in model.object_patches:
        raise WanSprintError(f"The patch on diffusion_model {MOVE_IT}")
    if not isinstance(model.get_model_object("diffusion_model"), WanModel):
        raise WanSprintError(f"WanSprint needs a Wan model, and this is {type(model.model).__name__}.")
    for key in model.injections:
        raise WanSprintError(f"The patch '{key}' {MOVE_IT}")
    check_loadable(model)


def check_loadable(model: ModelPatcher) -> None:
    """For patches that fail wherever they stand."""
    if any("torch.compile" in by_key for by_key in model.wrappers.values()):
        raise WanSprintError("TorchCompileModel cannot be used with WanSprint's nodes. Use WanSprint Compile instead.")
    if model.additional_models.get("multigpu"):
        raise WanSprintError(NO_CFG_SPLIT)
    for key in model.weight_wrapper_patches:
        raise WanSprintError(f"WanSprint cannot apply the weight wrapper on {key}. Take out the node that adds it.")
