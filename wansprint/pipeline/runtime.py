"""What an optimized transformer's blocks and hooks share."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Thread, current_thread
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..attention.guard import Tally
from ..devices import free_memory
from ..model.block import BlockProgram, in_groups, no_pause
from ..parallel.ranks import Ranks
from ..parallel.ulysses import Ulysses
from ..programs import Programs
from ..settings import Account, no_progress

log = logging.getLogger(__name__)


@dataclass
class Call:
    """What the hooks have found out about one call of the transformer."""

    tokens: int = 0
    """On all ranks together."""
    rows: Tensor | None = None
    """With a timestep for each token: which of the distinct ones each of this rank's tokens has."""
    fitted: dict[bool, BlockProgram] = field(default_factory=dict)


@dataclass
class Runtime:
    """It refers to no module, so that dropping the model frees its weights at once."""

    tally: Tally
    ranks: Ranks | None
    programs: dict[torch.device, Programs] = field(default_factory=dict)
    _calls: WeakKeyDictionary[Thread, Call] = field(default_factory=WeakKeyDictionary)

    def begin_call(self, tokens: int) -> None:
        self._calls[current_thread()] = Call(tokens)

    @property
    def call(self) -> Call:
        """This thread's, since a service may call one model from several."""
        return self._calls.setdefault(current_thread(), Call())

    @property
    def own_tokens(self) -> slice:
        return self.ranks.own(self.call.tokens) if self.ranks else slice(None)

    def on(self, device: torch.device) -> Programs:
        if device not in self.programs:
            earlier, account = next(iter(self.programs.values())), Account()
            log.warning("WanSprint: optimized for %s, and now set up again for %s.", earlier.device, device)
            programs = earlier.moved(device)
            programs.build(self.tally, account, no_progress)
            for warning in account.warnings:
                log.warning("WanSprint: %s", warning)
            self.programs[device] = programs
        return self.programs[device]

    def program(self, programs: Programs, kind: bool, x: Tensor) -> BlockProgram:
        """Split to fit the memory that is free at a call's first block."""
        if kind not in self.call.fitted:
            program, footprint, (batch, tokens, _) = programs.programs[kind], programs.footprint(kind), x.shape
            room = free_memory(x.device) - (batch - 1) * tokens * footprint.row
            chunk, group = footprint.fitting(tokens, program.chunk, room)[0]
            if self.ranks:
                # Every rank has to make the same exchanges, whatever its memory. So heads are grouped only after them.
                attention = partial(in_groups, program.self_attention, -(-group // self.ranks.size), no_pause)
                program = replace(program, self_attention=Ulysses(self.ranks, self.call.tokens, attention))
                group = program.heads
            self.call.fitted[kind] = replace(program, chunk=chunk, group=group)
        return self.call.fitted[kind]
