"""`wansprint compile`"""

from argparse import Namespace

from ..attention.guard import Tally
from ..compile.cache import cache_folder
from ..devices import device_named
from ..doctor.findings import why_unwritable
from ..errors import WanSprintError
from ..load.model_file import read_outlines
from ..programs import Programs
from ..settings import Account
from .console import Console, Result
from .flags import dtype_of, settings_of, told


def run(args: Namespace, console: Console) -> Result:
    device, account, packages = device_named(args.device), Account(), []
    dtype, outlines = dtype_of(args, device), read_outlines(args.model)
    if cause := why_unwritable():
        raise WanSprintError(f"The cache, {cache_folder()}, is {cause}. Set WANSPRINT_CACHE to another folder.")
    if device.type == "cpu" and not args.device:
        account.warnings.append("There is no card here, so these packages are for the CPU, and no card will use them.")
    for outline in dict.fromkeys(outlines):
        programs = Programs(outline, settings_of(args).recipe(outline, device, dtype, account), device, dtype)
        rung = programs.build(Tally(), account, console.progress, more=[outline.stem_signature()])
        if rung.warnings:  # in a sampler a fallback is better than no video, but here it is a failure
            raise WanSprintError("\n".join(["The cache was not filled.", *rung.warnings]))
        packages += [path.name for path in rung.packages]
    dtype_name = str(dtype).removeprefix("torch.")
    account.lines.append(f"{len(packages)} packages for {dtype_name} on {device} are in {cache_folder()}.")
    data = {"folder": str(cache_folder()), "packages": packages, "compile": rung.backend, "quantize": programs.format}
    data |= {"device": str(device), "dtype": dtype_name, "lines": account.lines, "warnings": account.warnings}
    return Result(data, "\n".join(told(account)))
