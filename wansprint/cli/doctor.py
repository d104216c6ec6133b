"""`wansprint doctor`"""

from argparse import Namespace
from functools import partial

from ..doctor.report import as_text, examine
from ..util.devices import device_named
from .console import CommandResult, Console
from .flags import dtype_of


def run(args: Namespace, console: Console) -> CommandResult:
    device = device_named(args.device)
    console.progress("Trying the kernels", 0)
    check = partial(console.progress, "Trying the kernels", 0)
    sections = examine(device, dtype_of(args, device), {}, check=check, retime=args.retime)
    console.progress("Trying the kernels", 1)
    return CommandResult({"sections": sections}, as_text(sections))
