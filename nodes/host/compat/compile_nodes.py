"""Stock's and KJNodes' torch.compile nodes, which are taken as a request to compile."""

from comfy.model_patcher import ModelPatcher

from .stock_code import is_foreign

COMPILE_KEY = "torch.compile"


def take_compile_request(model: ModelPatcher) -> bool:
    """Removes what such a node has added, and says whether there was any. Older ones add an object patch."""
    wrappers = [by_key.pop(COMPILE_KEY) for by_key in model.wrappers.values() if COMPILE_KEY in by_key]
    keys = [key for key, patch in model.object_patches.items() if is_compiled_module(key, patch)]
    for key in keys:
        del model.object_patches[key]
    return bool(wrappers or keys)


def is_compiled_module(key: str, patch: object) -> bool:
    """Of one of the model's own modules, and not of another that a patch put in its place."""
    module = getattr(patch, "_modules", {}).get("_orig_mod")
    return key.startswith("diffusion_model") and module is not None and not is_foreign(module)
