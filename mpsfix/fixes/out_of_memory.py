"""MPS's out-of-memory error says where the memory is, and what to change."""

from __future__ import annotations

import dataclasses
import weakref
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix import sizes, tree
from mpsfix.backend import mps, system
from mpsfix.fixes.fit import Fit, remember_optimizer
from mpsfix.hooks.error_notes import ErrorNoteFix
from mpsfix.hooks.model_call import ModelCall, Phase
from mpsfix.memory import budget
from mpsfix.memory.account import Account, Weights
from mpsfix.patching.fix import patch

if TYPE_CHECKING:
    from torch import nn

_SMALLER_BATCH = {
    "generate": "fewer prompts at once",
    "train": "half the per_device_train_batch_size, with twice the gradient_accumulation_steps",
    "eval": "a lower per_device_eval_batch_size, or batch size",
}


@dataclass(frozen=True)
class _LastCall:
    shapes: tree.Shapes
    phase: Phase
    model: weakref.ref[nn.Module]

    @property
    def rows(self) -> int:
        return next(iter(self.shapes.values()), (2,))[0]


class OutOfMemory(ErrorNoteFix):
    name = "out_of_memory"
    purpose = "the out-of-memory error says where the memory is and what to change"

    _last: _LastCall | None = None

    @patch("torch.optim.optimizer")
    def patch_optimizers(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Optimizer.__init__", remember_optimizer, ask_device=False)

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
            shapes = ", ".join(f"{name} {list(shape)}" for name, shape in self._last.shapes.items())
            lines.append(f"The batch: {shapes}")
        if account := self._account():
            lines.append(f"A training step needs at least {sizes.describe(account.total)}: {account.describe()}.")
        limit = self.settings.memory_limit
        if account and account.total > budget.live_ceiling(limit):
            remedies = account.remedies()[:3]
        else:  # the account does not explain the error: one tensor was too large, or this is no training step
            remedies = self._general_remedies(account.checkpointing_setting if account else None)[:3]
        if limit:
            remedies.insert(0, f"a higher MPSFIX_MEMORY_LIMIT (now {sizes.describe(limit)})")
        return "\n".join([*lines, "Most likely to help:", *(f"- {remedy}" for remedy in remedies)])

    def _account(self) -> Account | None:
        if not self._last or self._last.phase != "train" or (model := self._last.model()) is None:
            return None
        if (fit := self.peer(Fit)).is_on() and (account := fit.last_account(model)):
            return dataclasses.replace(account, rows=self._last.rows)
        # Without `fit`, the activations are those that the failed step had got to.
        weights = Weights.of(model)
        renamed = hasattr(model, "is_activation_checkpointing")  # there the old name warns
        name = "activation_checkpointing" if renamed else "gradient_checkpointing"
        setting = None if getattr(model, f"is_{name}", False) else f"{name}=True"
        return Account(weights, max(0, mps.live_bytes() - weights.allocated), 0, 0, self._last.rows, setting)

    def _general_remedies(self, checkpointing_setting: str | None) -> list[str]:
        remedies = []
        if self._last and self._last.rows > 1:
            remedies.append(_SMALLER_BATCH[self._last.phase])
        if self._last and self._last.phase == "generate":
            remedies.append("a lower max_new_tokens or num_beams")
        if checkpointing_setting:
            remedies.append(checkpointing_setting)
        return [*remedies, "a shorter max_length", "a smaller model, or its weights in bfloat16"]
