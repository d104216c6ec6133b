"""`wansprint doctor`"""

from argparse import Namespace

from ..devices import device_named
from ..doctor.report import as_text, examine
from .console import Console, Result
from .flags import dtype_of


def run(args: Namespace, console: Console) -> Result:
    device = device_named(args.device)
    console.progress("Trying the kernels", 0)
    sections = examine(device, dtype_of(args, device), {}, check=lambda: console.progress("Trying the kernels", 0))
    console.progress("Trying the kernels", 1)
    return Result({"sections": sections}, as_text(sections))
