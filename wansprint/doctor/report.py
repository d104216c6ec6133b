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
    cancels: tuple[type[BaseException], ...] = (),
) -> str:
    """`host` has more sections. `check` is called between probes, and cancels by raising one of `cancels`."""
    sections = {
        "Versions": findings.versions(),
        **host,
        "Machine": findings.machine(device),
        "Compilers": findings.compilers(device),
        "Probes": findings.probes(device, dtype, check),
        "What auto picks": findings.picks(device, dtype, check),
        "Cache": findings.cache_state(),
    }
    lines = {title: _gathered(section, cancels) for title, section in sections.items()}
    steps = _gathered(chain(advice.machine_steps(device), host_steps, advice.small_steps(device)), cancels)
    lines = {
        "Next step": steps[:1] or ["None: nothing here is known to hold it back."],
        "After that": steps[1:],
        **lines,
    }
    texts = ("\n".join([title, *(f"  {line}" for line in some)]) for title, some in lines.items() if some)
    return anonymous("\n\n".join(texts))


def _gathered(section: Iterable[str], cancels: tuple[type[BaseException], ...]) -> list[str]:
    lines = []
    try:
        for line in section:
            lines.append(line)
    except cancels:
        raise
    except Exception as error:
        lines.append(f"The rest of this section failed: {first_line(error)}")
    return lines
