"""Saves the MPS generator in checkpoints, so that a resumed run draws the random numbers of an uninterrupted one."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import nn

from mpsfix.device import mps
from mpsfix.models.checkpoint_files import CheckpointFileFix
from mpsfix.patching import probes
from mpsfix.patching.fix import NotNeeded, patch


class Resume(CheckpointFileFix):
    file_name, file_version = "mpsfix_generator.json", 1

    @patch("transformers.trainer", diffs=("transformers-checkpoint-generator",))
    def patch_trainer(self, module: ModuleType) -> None:
        self.keep_file_with_trainer(module)

    @patch("accelerate.accelerator")
    def patch_accelerator(self, module: ModuleType) -> None:
        upstream_saves_it = probes.version_of("accelerate") >= (1, 16) and mps.release().restores_generator
        # The file is always read, since a checkpoint that was saved under an older accelerate has the generator only
        # there.
        self.keep_file_with_accelerator(module, write=not upstream_saves_it)
        if upstream_saves_it:
            raise NotNeeded("this accelerate already saves the MPS random generator")

    def state_to_save(self, models: Sequence[nn.Module]) -> str | None:
        if models and not any(weight.is_mps for model in models for weight in model.parameters()):
            return None
        return base64.b64encode(bytes(mps.generator_state().tolist())).decode()

    def restore_state(self, models: Sequence[nn.Module], state: str, version: int) -> None:
        values = list(base64.b64decode(state, validate=True))
        mps.set_generator_state(torch.tensor(values, dtype=torch.uint8, device="cpu"))
