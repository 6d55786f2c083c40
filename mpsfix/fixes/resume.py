"""A resumed run draws the random numbers of the unbroken one."""

from __future__ import annotations

import base64
import sys
from collections.abc import Sequence
from typing import Any

from mpsfix.backend import mps
from mpsfix.fixes.seams import probes
from mpsfix.fixes.seams.checkpoint_files import CheckpointFile
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site


def _collect(models: Sequence[Any]) -> str | None:
    if models and not any(weight.is_mps for model in models for weight in model.parameters()):
        return None
    return base64.b64encode(bytes(mps.rng_state().tolist())).decode()


def _restore(models: Sequence[Any], state: str) -> None:
    torch = sys.modules["torch"]
    mps.set_rng_state(torch.tensor(list(base64.b64decode(state, validate=True)), dtype=torch.uint8, device="cpu"))


_FILE = CheckpointFile("mpsfix_generator.json", _collect, _restore)


def _in_trainer(site: Site) -> None:
    if probes.mentions_mps(site.module.Trainer._load_rng_state):
        # Checkpoints from before the upgrade still hold the generator in our file.
        _FILE.load_with_trainer(site)
        raise NotNeeded("Trainer saves the MPS generator")
    _FILE.attach_to_trainer(site)


def _in_accelerate(site: Site) -> None:
    if probes.mentions_mps(site.module.load_accelerator_state):
        _FILE.load_with_accelerator(site)
        raise NotNeeded("accelerate saves the MPS generator")
    _FILE.attach_to_accelerator(site)


FIX = Fix(
    "resume",
    "checkpoints keep the MPS random generator",
    (
        Part("trainer", "transformers.trainer", _in_trainer, ("transformers-checkpoint-generator",)),
        Part("accelerate", "accelerate.accelerator", _in_accelerate),
    ),
)
