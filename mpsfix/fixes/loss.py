"""A language model's loss is computed in chunks, and its logits are built only if the program reads them."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

from mpsfix import tree
from mpsfix.backend import mps
from mpsfix.backend.execution import is_transformed
from mpsfix.fixes.rewrite import RewriteFix
from mpsfix.hooks import trainer_loss
from mpsfix.hooks.model_call import ModelCall, ModelCallFix, Order
from mpsfix.memory import headroom
from mpsfix.models import head as heads
from mpsfix.models import origin
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch
from mpsfix.rewrites.loss.account import SMALL, Account, Entry
from mpsfix.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor, dtype, nn

    from mpsfix.hooks.trl import FusedHeadCall
    from mpsfix.rewrites.loss.source import Source

_LIBRARIES_THAT_COMPILE = ("transformers.", "peft.", "trl.", "torch._", "torch.nn.attention.")


class Loss(RewriteFix, ModelCallFix):
    name = "loss"
    purpose = "a language model's loss never builds the logits"
    order = Order.LOSS

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._account = Account(self.figures, self.note, self.contained, headroom.request_for_logits)
        self._sources: weakref.WeakSet[Source] = weakref.WeakSet()
        self._program_compiles = False

    def begin_run(self) -> None:
        super().begin_run()
        # Logits that are left from the last run report to its account, which no longer shows.
        self._account, earlier = replace(self._account, unbuilt=Counter(), last_reason=None), self._account
        earlier.figures = {}

    def summary(self) -> str | None:
        return self._account.summary()

    @patch("transformers.modeling_utils", "heads")
    def patch_heads(self, _: ModuleType) -> None:
        from mpsfix.hooks.head import patch_data_assignment, patch_linear_layers

        patch_linear_layers(self.patcher)
        patch_data_assignment(self.patcher, _with_plain_tensors)

    @patch("torch", "heads")
    def patch_compile(self, torch: ModuleType) -> None:
        self.patcher.wrap(torch, "compile", self._on_compile, ask_device=False)

    @patch("transformers.trainer", "trainer", optional=True)
    def patch_trainer(self, module: ModuleType) -> None:
        trainer_loss.patch_trainer(self.patcher, module, _with_plain_tensors)

    @patch("transformers.trainer_pt_utils", "trainer", optional=True)
    def patch_trainer_utilities(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "LabelSmoother.__call__", _smooth_labels)
        self.patcher.wrap(module, "nested_concat", _concatenate_plain_tensors)

    @patch("trl.kernels.chunked_logprob", "trl", diffs=("trl-tile-size",), optional=True)
    def patch_trl(self, module: ModuleType) -> None:
        from mpsfix.hooks.trl import patch_fused_head

        patch_fused_head(self.patcher, module, self._on_fused_head)

    def on_model_call(self, call: ModelCall) -> object:
        if call.generating or call.instance is not call.model:  # compiled, or inside sentence-transformers
            return call.proceed()
        from mpsfix.hooks.head import handling_linear_layers

        widths = heads.vocabulary_sizes(origin.without_adapters(call.model))
        unprotected: list[tuple[weakref.ref[Source], nn.Linear]] = []

        def on_linear(layer: nn.Linear, hidden: Tensor) -> Tensor | None:
            if getattr(layer, "out_features", 0) in widths and self.is_on():
                with self.contained():
                    return self._on_head(call, layer, hidden, unprotected)
            return None

        with handling_linear_layers(on_linear):
            outputs = call.proceed()
        for reference, layer in unprotected:
            if (source := reference()) is not None:
                _protect(source, layer)
        return outputs

    def _on_head(
        self,
        call: ModelCall,
        layer: nn.Linear,
        hidden: Tensor,
        unprotected: list[tuple[weakref.ref[Source], nn.Linear]],
    ) -> Tensor | None:
        from torch import Tensor, is_grad_enabled, nn

        from mpsfix.rewrites.loss.chunks import is_large
        from mpsfix.rewrites.loss.head import Fate, linear, positions

        if not isinstance(hidden, Tensor) or not hidden.is_mps or is_transformed():
            return None
        name = type(origin.without_adapters(call.model)).__name__
        if not is_large(positions(hidden), layer.out_features):
            self._account.left_alone(name, SMALL)
            return None
        if not (path := heads.path_to(layer, call.model)):
            return None
        unseen = heads.only_libraries_see(path)
        plan = trainer_loss.plan_for(call.model)
        fate = Fate.READ if plan == "read" else Fate.DROPPED if plan == "dropped" and unseen else Fate.UNKNOWN
        outcome: tuple[Tensor, Source] | str
        if type(layer) is not nn.Linear or any("base_layer" in holder._modules for holder in path):
            outcome = "the head has an adapter, or is not a plain linear layer"
        elif heads.has_hooks(layer):
            outcome = "the head has a hook"
        elif self._program_compiles and fate is not Fate.DROPPED:
            outcome = "the program compiles code of its own, which needs real logits"
        elif mps.release().vmap_loses_subclasses and fate is not Fate.DROPPED:
            outcome = "this torch would crash if the program passed them to vmap"
        else:
            entry = Entry(self._account, name, positions(hidden) * layer.out_features)
            outcome = linear(hidden, layer.weight, layer.bias, fate, entry, failed_check=self._failed_check)
        if isinstance(outcome, str):
            self._account.left_alone(name, outcome)
            if is_grad_enabled():
                headroom.request_for_logits(positions(hidden) * layer.out_features)
            return None
        logits, source = outcome
        self._sources.add(source)
        if not unseen:
            _protect(source, layer)
        elif fate is Fate.UNKNOWN:  # later, so that the copy and the loss's chunks never exist together
            unprotected.append((weakref.ref(source), layer))
        return logits

    def _on_fused_head(self, call: FusedHeadCall) -> dict[str, Tensor] | None:
        from mpsfix.rewrites.loss.head import Fate, linear
        from mpsfix.rewrites.loss.trainers import Sampling, token_log_probs

        entry = Entry(self._account, "TRL", len(call.hidden) * len(call.weight))
        outcome = linear(call.hidden, call.weight, call.bias, Fate.DROPPED, entry, call.dtype, self._failed_check)
        if isinstance(outcome, str):
            self._account.left_alone("TRL", outcome)
            return None
        logits = Sampling(call.scale, call.cap, call.temperature).apply(outcome[0])
        return token_log_probs(logits, call.targets, call.labelled, call.statistics)

    def _failed_check(self, of_product: dtype) -> str | None:
        return self.failed_check("loss", of_product, sys.modules["torch"].is_grad_enabled())

    def _on_compile(self, call: Call) -> object:
        """torch.compile runs what touches deferred logits uncompiled, which `fullgraph` makes an error."""
        target = call.get("model")
        home = getattr(target, "__module__", None) or ""
        if target is not None and not home.startswith(_LIBRARIES_THAT_COMPILE):
            self._program_compiles = True
            if self._sources:
                call.set("fullgraph", False)
        return call.proceed()


def _protect(source: Source, layer: nn.Linear) -> None:
    reference = weakref.ref(layer)  # logits that are kept must not keep a deleted model
    source.protect(lambda: None if (alive := reference()) is None else alive._parameters.get("weight"))


def _with_plain_tensors(value: object) -> object:
    if "mpsfix.rewrites.loss.tensor" not in sys.modules:
        return value
    from mpsfix.rewrites.loss.tensor import DeferredLogits, plain

    return tree.map_tensors(value, lambda tensor: plain(tensor) if isinstance(tensor, DeferredLogits) else tensor)


def _concatenate_plain_tensors(call: Call) -> object:
    """Before transformers 4.44 it asserts that both have one type. A subclass's `prediction_step` may give ours."""
    for name in ("tensors", "new_tensors"):
        call.set(name, _with_plain_tensors(call.get(name)))
    return call.proceed()


def _smooth_labels(call: Call) -> object:
    from mpsfix.rewrites.loss.tensor import scorer_of
    from mpsfix.rewrites.loss.trainers import smoothed_loss

    output, labels, smoother = call.get("model_output"), call.get("labels"), call.instance
    logits = next(iter([output.get("logits")] if isinstance(output, dict) else output), None)
    if logits is None or scorer_of(logits) is None:
        return call.proceed()
    if call.get("shift_labels"):
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    loss = smoothed_loss(logits, labels, smoother.epsilon, smoother.ignore_index, call.get("num_items_in_batch"))
    return call.proceed() if loss is None else loss
