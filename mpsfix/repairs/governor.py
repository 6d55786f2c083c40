"""Lets `ReleasePolicy` empty torch's cache before model calls and batches, and after optimizer steps."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from types import ModuleType

from mpsfix import sizes, tree
from mpsfix.device import execution, mps, system
from mpsfix.models import calls
from mpsfix.models.calls import ModelCall
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.optimizer_step import OPTIMIZER_STEP
from mpsfix.patching.status import Outcome
from mpsfix.repairs.release_policy import ReleasePolicy


class Governor(Fix):
    def set_up(self) -> None:
        self._policy = ReleasePolicy(mps, system)
        self._calls_at_last_step = 0

    @patch("torch")
    def follow_steps(self, _: ModuleType) -> None:
        calls.MODEL_CALL.listen(self, self._before_model_call)
        OPTIMIZER_STEP.listen(self, self._after_optimizer_step)

    def _before_model_call(self, call: ModelCall) -> None:
        if not (execution.in_backward() or execution.is_transformed()):
            shapes = None if call.generating else tree.shapes(call.inputs)
            self._before_call(shapes, (id(call.model), call.model.training))

    def before_unpadded_layers(self, tokens: int) -> None:
        self._count(self._policy.before_unpadded_layers(tokens))

    def _after_optimizer_step(self, on_mps: bool) -> None:
        """Runs the policy in loops that have neither a transformers model nor a loader from accelerate."""
        if self._policy.calls == self._calls_at_last_step:
            self._before_call(None, None)
        self._calls_at_last_step = self._policy.calls

    @patch("accelerate.data_loader", optional=True)
    def patch_loaders(self, module: ModuleType) -> None:
        """Runs the policy before each batch, for loops that have no transformers model and perhaps no optimizer."""
        for loader_class in ("DataLoaderShard", "DataLoaderDispatcher"):
            self.patcher.wrap(module, f"{loader_class}.__iter__", self._iterate)

    def outcome(self) -> Outcome:
        if not (freed := self.figures.get("largest_release")):
            return Outcome()
        releases = self.figures["releases"]
        return Outcome(
            f"freed up to {sizes.describe(freed)} of torch's cache at a time",
            f"waited for the GPU {'once' if releases == 1 else f'{releases:,} times'} to free the cache",
        )

    def _before_call(self, shapes: tree.Shapes | None, phase: Hashable) -> None:
        self._count(self._policy.before_call(shapes, phase, self.settings.memory_limit))

    def _count(self, freed: int | None) -> None:
        if freed is not None:
            self.figures.add("releases")
            self.figures.keep_largest("largest_release", freed)

    def _iterate(self, call: Call) -> Iterator[object]:
        return self._governed(id(call.instance), call.proceed())

    def _governed(self, loader: int, batches: Iterator[object]) -> Iterator[object]:
        calls_before = None
        for batch in batches:
            if calls_before == self._policy.calls and self.is_on():
                with self.contained():
                    self._before_batch(loader, batch)
            calls_before = self._policy.calls
            yield batch

    def _before_batch(self, loader: int, batch: object) -> None:
        if any(tensor.is_mps for tensor in tree.tensors(batch)):
            named = {str(path): leaf for path, leaf in tree.leaves(batch).items()}
            self._before_call(tree.shapes(named), loader)
