"""MPS's out-of-memory error says where the memory is, and what to change."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpsfix import sizes, tree
from mpsfix.backend import mps, system
from mpsfix.hooks.error_notes import ErrorNoteFix
from mpsfix.hooks.model_call import ModelCall, Phase

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class _LastCall:
    shapes: tree.Shapes
    phase: Phase
    model: weakref.ref[nn.Module]


class OutOfMemory(ErrorNoteFix):
    name = "out_of_memory"
    purpose = "the out-of-memory error says where the memory is and what to change"

    _last: _LastCall | None = None

    def on_model_call(self, call: ModelCall) -> object:
        self._last = _LastCall(tree.shapes(call.inputs), call.phase, weakref.ref(call.model))
        return self.with_note(call)

    def explain(self, error: BaseException) -> str | None:
        if not mps.is_out_of_memory(error):
            return None
        live, driver = mps.live_bytes(), mps.driver_bytes()
        other = max(0, system.footprint_bytes() - driver)
        lines = [
            f"tensors hold {sizes.describe(live)}, the cache {sizes.describe(driver - live)}, "
            f"and other memory of this process {sizes.describe(other)}."
        ]
        if self._last and self._last.shapes:
            lines.append(
                "The batch: " + ", ".join(f"{name} {list(shape)}" for name, shape in self._last.shapes.items())
            )
        return "\n".join([*lines, "Most likely to help:", *(f"- {line}" for line in self._remedies()[:3])])

    def _remedies(self) -> list[str]:
        remedies = []
        if limit := self.settings.memory_limit:
            remedies.append(f"a higher MPSFIX_MEMORY_LIMIT (now {sizes.describe(limit)})")
        if last := self._last:
            if next(iter(last.shapes.values()), (2,))[0] > 1:
                remedies.append(_SMALLER_BATCH[last.phase])
            if last.phase == "generate":
                remedies.append("a lower max_new_tokens or num_beams")
            elif last.phase == "train":
                renamed = hasattr(last.model(), "is_activation_checkpointing")  # there the old name warns
                setting = "activation_checkpointing" if renamed else "gradient_checkpointing"
                if not getattr(last.model(), f"is_{setting}", False):
                    remedies.append(f"{setting}=True")
        return [*remedies, "a shorter max_length", "a smaller model, or its weights in bfloat16"]


_SMALLER_BATCH = {
    "generate": "fewer prompts at once",
    "train": "half the per_device_train_batch_size, with twice the gradient_accumulation_steps",
    "eval": "a lower per_device_eval_batch_size, or batch size",
}
