"""PEFT casts a quantized model's frozen embedding and head to float32, which doubles them and adds no information."""

from __future__ import annotations

import functools
import logging
import sys
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mpsfix import log
from mpsfix.device import budget, execution
from mpsfix.features.fit import plan
from mpsfix.models import memory_needs, origin
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.outcome import Outcome
from mpsfix.settings import Settings
from mpsfix.sizes import describe

if TYPE_CHECKING:
    from torch import nn

    from mpsfix.patching.tensor_functions import Operation


class Qlora(Fix):
    name = "qlora"
    purpose = "keeps a QLoRA's frozen embedding and head in 16 bits when memory is short"
    order = -1  # `loss` must get the 16 bits of TRL's head

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._is_watching = False

    @patch("peft.utils.other", "preparation", optional=True)
    def patch_preparation(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "prepare_model_for_kbit_training", self._prepare)

    @patch("transformers.modeling_utils", "preparation")
    def patch_compile(self, _: ModuleType) -> None:
        self.patcher.wrap(sys.modules["torch"], "compile", self._compile, ask_device=False)

    @patch("trl.kernels.chunked_logprob", "trl", optional=True)
    def patch_trl(self, module: ModuleType) -> None:
        from mpsfix.features.loss.trl import wrap_fused_head

        wrap_fused_head(self.patcher, module, _with_stored_head)

    def outcome(self) -> Outcome:
        return Outcome("kept the frozen embedding and head in 16 bits" if self.bytes_saved() else None)

    def bytes_saved(self) -> int:
        """In the models that are alive now."""
        if not self._models:
            return 0
        from mpsfix.features.quantized.compact_weight import CompactWeight

        return memory_needs.size_of(
            [one for model in self._models for one in model.parameters() if type(one) is CompactWeight]
        )

    def _prepare(self, call: Call) -> object:
        from torch import nn

        from mpsfix.features.quantized.compact_weight import keep_compact

        model = call.get("model")
        weights = _embedding_and_head(model)
        saved = memory_needs.size_of(weights)
        if weights and plan.keeps_sixteen_bits(
            _bytes_after_casts(model), budget.live_ceiling(self.settings.memory_limit)
        ):
            self._watch_direct_readers()
            heads = {id(part._parameters.get("weight")) for part in model.modules() if type(part) is nn.Linear}
            for weight in weights:
                report = functools.partial(self._report_widening, memory_needs.size_of([weight]))
                keep_compact(weight, report, is_head=id(weight) in heads)
            self._models.add(model)
            self.figures.add("bytes_saved", saved)
            kept = f"the frozen embedding and head stay in 16 bits, which saves {describe(saved)}"
            self.note("kept", kept)
            log.once("qlora", f"{kept}. Your code still sees float32, and the results are the same.", logging.INFO)
        return call.proceed()

    def _watch_direct_readers(self) -> None:
        """These read a tensor's memory without asking its class."""
        from mpsfix.features import data_attribute
        from mpsfix.patching import tensor_functions

        if not self._is_watching:
            data_attribute.watch(self.patcher)
            self.patcher.on_undo(tensor_functions.add_repair(lambda *_: None))  # which puts the stand-ins in place
            self.patcher.on_undo(tensor_functions.add_redirect(_widen_before_copy))
            self.patcher.on_undo(lambda: setattr(self, "_is_watching", False))
            self._is_watching = True

    def _compile(self, call: Call) -> object:
        """A function may use any model, but only one that must be a single graph cannot leave that to eager code."""
        if not self._is_watching:
            return call.proceed()
        from torch import nn

        from mpsfix.features.quantized.compact_weight import widen

        target = call.get("model")
        models = [owner] if isinstance(owner := getattr(target, "__self__", target), nn.Module) else []
        if call.get("fullgraph") and (target is None or not origin.is_library_code(target)):
            models += self._models
        for weight in (weight for model in models for weight in model.parameters()):
            widen(weight, "torch.compile")
        return call.proceed()

    def _report_widening(self, size: int, use: str) -> None:
        self.figures["bytes_saved"] = max(0, self.figures.get("bytes_saved", 0) - size)
        widened = (
            f"a frozen weight went from 16 bits back to float32, which takes {describe(size)} more. That was "
            f"triggered by {use}"
        )
        self.note(use, widened)
        log.once(f"qlora {use}", f"{widened}.", logging.INFO)


def _embedding_and_head(model: Any) -> list[nn.Parameter]:
    """Those of their weights that PEFT is about to cast."""
    from torch import bfloat16, float16, nn

    if not (getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False)):
        return []
    vocabulary = {getattr(part, "num_embeddings", 0) for part in model.modules() if isinstance(part, nn.Embedding)}
    parts = (
        part
        for part in model.modules()
        if isinstance(part, nn.Embedding) or (type(part) is nn.Linear and part.out_features in vocabulary)
    )
    weights = {id(weight := part._parameters.get("weight")): weight for part in parts}.values()
    return [
        weight
        for weight in weights
        if type(weight) is nn.Parameter
        and weight.is_mps
        and weight.dtype in (float16, bfloat16)
        and weight.grad is None
    ]


def _bytes_after_casts(model: nn.Module) -> int:
    halves = (
        weight for weight in model.parameters() if weight.element_size() == 2 and not hasattr(weight, "quant_state")
    )
    return memory_needs.Weights.of(model).total + memory_needs.size_of(halves)


def _widen_before_copy(operation: Operation) -> None:
    if operation.name in ("tensor", "as_tensor", "asarray", "Tensor.new_tensor") and not execution.is_compiling():
        from mpsfix.features.quantized.compact_weight import widen

        for value in (*operation.args, *operation.kwargs.values()):
            widen(value, f"torch.{operation.name}")


def _with_stored_head(call: Call) -> object:
    """TRL casts the head a slice at a time."""
    from mpsfix.features.quantized.compact_weight import stored

    call.set("weight", stored(call.get("weight")))
    return call.proceed()
