"""Keeps Trainer from asking for pinned memory, which torch refuses with a warning wherever there is MPS."""

from __future__ import annotations

from types import ModuleType

from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch


class PinMemory(Fix):
    @patch("transformers.training_args", diffs=("transformers-pin-memory",))
    def turn_pinning_off(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "TrainingArguments.__post_init__", _without_pinning)


def _without_pinning(call: Call) -> None:
    call.proceed()
    # One transformers release freezes TrainingArguments, so a plain assignment would raise.
    vars(call.instance)["dataloader_pin_memory"] = False
