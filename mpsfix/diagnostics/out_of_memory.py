"""Adds a note to MPS's out-of-memory error that says where the memory is, and what to change."""

from __future__ import annotations

import dataclasses
import traceback
import weakref
from dataclasses import dataclass
from types import ModuleType

from torch import nn

from mpsfix import sizes, tree
from mpsfix.device import budget, mps, system
from mpsfix.features import other_models
from mpsfix.features.fit import advice, remedies
from mpsfix.features.fit.fix import Fit
from mpsfix.features.fit.remedies import Remedy, Run
from mpsfix.models import calls, error_notes, memory_needs, trainer
from mpsfix.models.calls import ModelCall
from mpsfix.models.memory_needs import MemoryNeeds, Weights
from mpsfix.patching.fix import Fix, patch

#: An error inside one of these functions arose while loading. `Module.to` moves its weights in `_apply`.
_LOADING = ("from_pretrained", "_apply")


@dataclass(frozen=True)
class _LastCall:
    shapes: tree.Shapes
    run: Run
    model: weakref.ref[nn.Module]


class OutOfMemory(Fix):
    _last: _LastCall | None = None

    @patch("torch")
    def explain_errors(self, _: ModuleType) -> None:
        error_notes.explain_errors(self, self.explain)
        self.use(memory_needs.REMEMBER_OPTIMIZERS)
        self.use(trainer.ANNOUNCE_SETTINGS)
        for event in (calls.MODEL_CALL, other_models.OTHER_MODEL_CALL):
            event.listen(self, self._remember_call)

    def _remember_call(self, call: ModelCall) -> None:
        shapes = tree.shapes(call.inputs)
        self._last = _LastCall(shapes, advice.run_of(call.phase, shapes), weakref.ref(call.model))

    def explain(self, error: BaseException) -> str | None:
        if not mps.is_out_of_memory(error):
            return None
        live, driver = mps.live_bytes(), mps.driver_bytes()
        other = max(0, system.footprint_bytes() - driver)
        lines = [
            f"tensors hold {sizes.describe(live)}, the cache {sizes.describe(driver - live)}, "
            f"and other memory of this process {sizes.describe(other)}."
        ]
        is_loading = any(frame.f_code.co_name in _LOADING for frame, _ in traceback.walk_tb(error.__traceback__))
        if self._last and self._last.shapes and not is_loading:
            shapes = ", ".join(f"{name} {list(shape)}" for name, shape in self._last.shapes.items())
            lines.append(f"The batch: {shapes}")
        if is_loading:
            found = remedies.while_loading()
        elif (last := self._last) and (model := last.model()) is not None:
            needs = self._account(model, last.run, live + mps.refused_bytes(error))
            if last.run.phase == "train":
                lines.append(f"A training step needs at least {sizes.describe(needs.total)}: {needs.describe()}.")
            run = dataclasses.replace(last.run, checkpointing=self._checkpointing(model, last.run))
            found = remedies.ranked(needs, model, run)
        else:
            unreached = [remedies.PREPARE] * (not other_models.is_any_prepared())
            found = [Remedy(text) for text in (*unreached, "a smaller batch", "a smaller model")]
        if limit := self.settings.memory_limit:
            found.insert(0, Remedy(f"a higher MPSFIX_MEMORY_LIMIT (now {sizes.describe(limit)})"))
        return "\n".join([*lines, self.peer(Fit).warnings.listing(found)])

    def _account(self, model: nn.Module, run: Run, wanted: int) -> MemoryNeeds:
        """Breaks down the memory that the failed call needed. `wanted` is the live tensors plus the refused bytes."""
        fit = self.peer(Fit)
        planned = fit.last_needs(model) if fit.is_on() and run.phase == "train" else None
        if planned and planned.total > budget.live_ceiling(self.settings.memory_limit):
            return planned
        # The `fit` fix did not predict the error, so the activations are estimated from what the failed call held.
        weights, other = Weights.of(model), planned.other if planned else 0
        activations = max(0, wanted - weights.allocated - other)
        return MemoryNeeds(weights if run.phase == "train" else weights.for_inference(), activations, other=other)

    def _checkpointing(self, model: nn.Module, run: Run) -> str | None:
        if (
            run.phase != "train"
            or self.peer(Fit).is_on()
            or not getattr(model, "supports_gradient_checkpointing", False)
        ):
            return None
        # A release that has the new name warns about the old one.
        renamed = hasattr(model, "is_activation_checkpointing")
        name = "activation_checkpointing" if renamed else "gradient_checkpointing"
        return (
            None if getattr(model, f"is_{name}", False) else f"{name}=True" if run.trainer else f"model.{name}_enable()"
        )
