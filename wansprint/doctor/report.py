"""Puts the sections together. A report is for a machine with a fault, so one section's failure does not end it."""

from collections.abc import Iterable, Mapping
from itertools import chain

import torch

from ..errors import first_line
from . import advice, findings
from .privacy import anonymous


def report(
    device: torch.device,
    dtype: torch.dtype,
    host: Mapping[str, Iterable[str]],
    host_steps: Iterable[str] = (),
    check: findings.Check = lambda: None,
) -> str:
    """`host` has more sections. `check` is called between probes, and cancels by raising."""
    sections = {
        "Versions": findings.versions(),
        **host,
        "Machine": findings.machine(device),
        "Compilers": findings.compilers(device),
        "Probes": findings.probes(device, dtype, check),
        "What auto picks": findings.picks(device, dtype, check),
        "Cache": findings.cache_state(),
    }
    lines = {title: _gathered(section) for title, section in sections.items()}
    steps = _gathered(chain(advice.machine_steps(device), host_steps, advice.small_steps(device)))
    lines = {
        "Next step": steps[:1] or ["None: nothing here is known to hold it back."],
        "After that": steps[1:],
        **lines,
    }
    texts = ("\n".join([title, *(f"  {line}" for line in some)]) for title, some in lines.items() if some)
    return anonymous("\n\n".join(texts))


def _gathered(section: Iterable[str]) -> list[str]:
    lines = []
    try:
        for line in section:
            lines.append(line)
    except Exception as error:
        if type(error).__name__ == "InterruptProcessingException":  # before ComfyUI made a cancel a BaseException
            raise
        lines.append(f"The rest of this section failed: {first_line(error)}")
    return lines
