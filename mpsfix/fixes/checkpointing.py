"""Gradient checkpointing replays the dropout masks of the forward pass."""

from __future__ import annotations

import contextlib
import functools
from types import ModuleType

from mpsfix.backend import mps
from mpsfix.integrations import checkpoint
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch


class Checkpointing(Fix):
    name = "checkpointing"
    purpose = "makes gradient checkpointing reuse the same dropout masks, so that gradients are right"

    @patch("torch.utils.checkpoint", "generator", diffs=("torch-checkpoint-generator",))
    def replay_the_generator(self, module: ModuleType) -> None:
        if mps.checkpoint_saves_generator():
            raise NotNeeded("this torch already saves the MPS random generator")
        checkpoint.surround_replays(self.patcher, module, _with_generator_as_now)


def _with_generator_as_now(call: Call) -> checkpoint.Surroundings:
    if not call.get("preserve_rng_state", True):
        return contextlib.nullcontext
    return functools.partial(mps.generator_at, mps.generator_state())
