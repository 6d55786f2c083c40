"""The warnings that a run will not fit its budget. `limit` is MPSFIX_MEMORY_LIMIT."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping

from torch import nn

from mpsfix import tree
from mpsfix.device import budget, mps
from mpsfix.features.fit import advice, plan, remedies
from mpsfix.features.fit.plan import Sizes
from mpsfix.features.fit.remedies import Remedy
from mpsfix.features.state import Step
from mpsfix.models.calls import Phase
from mpsfix.models.memory_needs import MemoryNeeds, Weights
from mpsfix.sizes import describe


def needs_of(sizes: Sizes, model: nn.Module) -> MemoryNeeds:
    weights = Weights.of(model)
    return MemoryNeeds(weights, plan.least_activations(sizes), sizes.loss, max(0, sizes.fixed - weights.allocated))


def budget_in_words(limit: int | None) -> str:
    size = describe(budget.budget_bytes(limit))
    return f"the {size} of MPSFIX_MEMORY_LIMIT" if limit else f"this Mac's budget of {size}"


class Warnings(advice.Advisor):
    def __init__(self) -> None:
        super().__init__()
        self._weighed: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def check_step(self, sizes: Sizes, step: Step, limit: int | None) -> int | None:
        """Warns if the step exceeds the budget, and then returns the bytes that it needs."""
        model, allowed = step.model, budget.budget_bytes(limit)
        # Gradients and Adam's state are at most thrice the weights. This bound saves most calls a walk over them.
        if 4 * sizes.fixed + plan.least_activations(sizes) + sizes.loss <= allowed:
            return None
        needs = needs_of(sizes, model)
        if needs.total <= allowed or not (model.training or needs.weights.optimizer_state):
            return None
        outcome = "may run out of memory" if limit else "is likely to make the Mac swap"
        amount = "about" if sizes.layer is not None and sizes.has_even_layers else "at least"
        alone = " The weights alone do not fit." * (needs.weights.total > allowed)
        self.warn(
            f"this training step needs {amount} {describe(needs.total)}, more than {budget_in_words(limit)}, "
            f"and {outcome}: {needs.describe()}.{alone}",
            remedies.ranked(needs, model, advice.run_of("train", tree.shapes(step.inputs))),
        )
        return needs.total

    def check_weights(
        self, model: nn.Module, phase: Phase, inputs: Callable[[], Mapping[str, object]], limit: int | None
    ) -> None:
        """Warns in inference if the weights exceed the budget. A training step has a fuller warning of its own."""
        allowed = budget.budget_bytes(limit)
        if mps.live_bytes() <= allowed or model in self._weighed:
            return
        self._weighed.add(model)
        if (needs := MemoryNeeds(Weights.of(model).for_inference())).total > allowed:
            self.warn(
                f"this model's weights take {describe(needs.total)}, more than {budget_in_words(limit)}, "
                "so the Mac is likely to swap.",
                remedies.ranked(needs, model, advice.run_of(phase, tree.shapes(inputs()))),
            )

    def check_unreached_model(self, limit: int | None) -> None:
        peak = mps.peak_live_bytes() if mps.has_device_allocator() else mps.driver_bytes()
        if peak > budget.budget_bytes(limit):
            took = f"training took {describe(peak)}, more than {budget_in_words(limit)}"
            self.warn(
                f"{took}, and mpsfix cannot optimize this model until you prepare it.", [Remedy(remedies.PREPARE)]
            )
