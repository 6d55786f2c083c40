"""A language model's loss is computed in chunks, and its full logits are built only if the program reads them."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, dtype, nn

from mpsfix import tree
from mpsfix.device import budget, mps
from mpsfix.device.execution import address_of, is_transformed
from mpsfix.features.loss import chunks, divergence, plain_tensors, program_code, tied_embedding, trainer, trl
from mpsfix.features.loss.chunks import SpareMemory, is_large, is_worth_chunks
from mpsfix.features.loss.head import linear, positions
from mpsfix.features.loss.report import SMALL, CallReport, LossReport, UsageHistory
from mpsfix.features.loss.source import Source
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import Step, thread
from mpsfix.models import description, origin
from mpsfix.models.trainer import LogitsUse
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.status import Figures, Outcome

_NOT_PLAIN = "the head has an adapter, or is not a plain linear layer"


class Loss(RewriteFix):
    def set_up(self) -> None:
        super().set_up()
        self._report = LossReport(self.figures, self.note, self.contained)
        #: How the program has used the logits, by head and by whether gradients were wanted.
        self._usage: weakref.WeakKeyDictionary[nn.Module, dict[bool, UsageHistory]] = weakref.WeakKeyDictionary()
        self._program = program_code.ProgramCode()
        self._may_have_lazy_logits = False

    def begin_run(self) -> None:
        super().begin_run()
        # Logits that are left from the last run keep that run's report, so its figures are detached from the fix's.
        self._report, earlier = replace(self._report, unbuilt=Counter(), last_reason=None), self._report
        earlier.figures = Figures()

    def outcome(self) -> Outcome:
        reason, added_work = self._report.last_reason, "split the loss into more GPU calls"
        if self.figures.get("largest_logits_avoided"):
            return Outcome("computed the loss in chunks", added_work)
        if "divergences_narrowed" in self.figures:
            return Outcome("computed the distillation loss in smaller tiles", added_work)
        if "losses_in_chunks" in self.figures:
            built = f"built the full logits too, because {reason}" if reason else added_work
            return Outcome("computed the loss in chunks", built)
        return Outcome(not_used=reason and f"the chunked loss, because {reason}")

    @patch("torch")
    def patch_compile(self, _: ModuleType) -> None:
        self.patcher.wrap(torch, "compile", plain_tensors.compile_for_plain_tensors, ask_device=False)

    @patch("torch._dynamo.eval_frame", optional=True)
    def patch_compiled_modules(self, module: ModuleType) -> None:
        initialize = plain_tensors.initialize_for_plain_tensors
        self.patcher.wrap(module, "OptimizedModule._initialize", initialize, ask_device=False)

    @patch("transformers.trainer", optional=True)
    def patch_trainer(self, module: ModuleType) -> None:
        trainer.patch_for_lazy_logits(self.patcher, module)

    @patch("trl.kernels.chunked_logprob", diffs=("trl-tile-size",), optional=True)
    def patch_trl(self, module: ModuleType) -> None:
        trl.patch_fused_head(self.patcher, module, self._defer_fused_head, self._report_for_trl)

    @patch("trl.kernels.chunked_divergence", optional=True)
    def patch_distillation(self, module: ModuleType) -> None:
        count = functools.partial(self.figures.add, "divergences_narrowed")
        divergence.patch_divergence(self.patcher, module, self._ceiling, count)

    @patch("trl.trainer.sft_trainer", optional=True)
    def patch_older_trl(self, module: ModuleType) -> None:
        if not hasattr(module, "_chunked_cross_entropy_loss"):
            raise NotNeeded("this TRL has no chunked loss of its own")
        self.patcher.wrap(module, "_chunked_cross_entropy_loss", self._on_trls_own_chunks)

    def _on_trls_own_chunks(self, call: Call) -> object:
        if any(tensor.is_mps for tensor in tree.tensors((call.args, call.kwargs))):
            self._report_for_trl("TRL before 1.15 computes its loss in chunks of its own")
        return call.proceed()

    def run_embedding(self, step: Step, layer: nn.Embedding, ids: Tensor) -> Tensor | None:
        """Runs an embedding that is tied to a head whose logits the trainer will drop.

        For any other it returns None.
        """
        is_tied = id(layer._parameters.get("weight")) == step.description.head_id
        # If the loss had a second term, its gradient of the weight would be held beside the head's, and nothing would
        # be saved.
        is_whole_loss = step.logits_use is LogitsUse.DROPPED and step.is_stock_step
        if not (is_tied and is_whole_loss) or step.in_layer or not tied_embedding.is_worthwhile(layer, ids):
            return None
        if self.why_self_check_fails("tied_embedding", layer.weight.dtype):
            return None
        rows, passed = tied_embedding.look_up(ids, _handed_on(step, layer.weight), layer.padding_idx)
        step.tied = layer.weight, passed
        self.figures.add("tied_lookups")
        return rows

    def report_adapted_head(self, step: Step) -> None:
        """The lean form of an adapter does not call its base layer, so such a head may never reach `run_head`."""
        ids = step.inputs.get("input_ids")
        if isinstance(ids, Tensor) and is_large(ids.numel(), step.description.vocabulary):
            self._report.left_alone(step.description.name, _NOT_PLAIN)

    def run_head(self, step: Step, layer: nn.Linear, hidden: Tensor, make_room: Callable[[int], None]) -> Tensor | None:
        """Runs a layer that may be the head. Returns None where torch's own code is to run."""
        weight = _handed_on(step, layer.weight) if step.tied and _is_unseen_head(step, layer) else None
        logits = self._defer_head(step, layer, hidden, weight, make_room)
        if logits is None and weight is not None:
            return F.linear(hidden, weight, layer.bias)
        return logits

    def _defer_head(
        self, step: Step, layer: nn.Linear, hidden: Tensor, weight: Tensor | None, make_room: Callable[[int], None]
    ) -> Tensor | None:
        """Returns lazy logits, or None if this layer is not the head or the logits must be real.

        If `weight` is given, it is used in place of the layer's.
        """
        if not isinstance(hidden, Tensor) or not hidden.is_mps or is_transformed():
            return None
        name, entries = step.description.name, positions(hidden) * layer.out_features
        if not is_large(positions(hidden), layer.out_features):
            self._report.left_alone(name, SMALL)
            return None
        if not (path := description.path_to(layer, step.model, step.description.outside_ids)):
            return None
        unseen = origin.only_libraries_see(path)
        logits_use = LogitsUse.UNKNOWN if step.logits_use is LogitsUse.DROPPED and not unseen else step.logits_use
        usage = (
            UsageHistory()
            if logits_use is LogitsUse.DROPPED
            else self._usage.setdefault(layer, {}).setdefault(torch.is_grad_enabled(), UsageHistory())
        )
        expected = usage.begin_call()
        report = CallReport(
            self._report, name, entries, make_room, usage, expected.reduces or logits_use is LogitsUse.REDUCED
        )
        report.spare, report.head_may_change = self._spare_memory(step, layer.out_features), not step.is_stock_step
        reading = LogitsUse.READ if expected.reads else logits_use
        weight = layer.weight if weight is None else weight
        reason = _why_not_deferred(path, logits_use, expected) or (
            logits_use is not LogitsUse.DROPPED and self._why_plain_logits()
        )
        outcome = reason or linear(hidden, weight, layer.bias, reading, report, None, self._why_check_fails)
        if isinstance(outcome, str):
            self._report.left_alone(name, outcome)
            make_room(entries)
            return None
        logits, source = outcome
        if self.patcher.is_first_time("assignment to .data"):
            plain_tensors.patch_data_assignment(self.patcher)
        if logits_use is not LogitsUse.DROPPED and (notebook := sys.modules.get("IPython.core.interactiveshell")):
            self._may_have_lazy_logits = True
            self.patcher.wrap_once(notebook.InteractiveShell, "run_code", self._before_cell)
        protect = functools.partial(_protect, weakref.ref(source), weakref.ref(layer))
        if not unseen:
            protect()
        elif logits_use is not LogitsUse.DROPPED:
            # The head is copied after the model has returned, so that the copy and the loss's chunks never exist
            # together.
            step.before_return.append(protect)
        return logits

    def _ceiling(self) -> int:
        return budget.live_ceiling(self.settings.memory_limit)

    def _spare_memory(self, step: Step, vocabulary: int) -> SpareMemory | None:
        gradients = step.description.first_gradients() if torch.is_grad_enabled() else 0
        return chunks.spare_memory(self._ceiling(), mps.live_bytes() + gradients, vocabulary)

    def _why_plain_logits(self) -> str | None:
        if place := self._program.place_that_needs_plain_tensors():
            return f"the code at {place} may need logits whose type is exactly torch.Tensor"
        return "Python runs at its interactive prompt" if program_code.is_at_a_plain_prompt() else None

    def _before_cell(self, call: Call) -> object:
        """Builds the lazy logits that earlier cells left in a notebook's variables, if a cell needs plain tensors."""
        if self._may_have_lazy_logits and self._program.place_that_needs_plain_tensors():
            self._may_have_lazy_logits = False
            variables = call.instance.user_ns
            own_objects = [one for one in variables.values() if not isinstance(one, type | ModuleType)]
            plain_tensors.with_plain_tensors([variables, *(getattr(one, "__dict__", None) for one in own_objects)])
        return call.proceed()

    def _report_for_trl(self, reason: str) -> None:
        self._report.left_alone("TRL", reason)

    def _defer_fused_head(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, of_product: dtype
    ) -> Tensor | None:
        outcome: tuple[Tensor, Source] | str = SMALL
        # The lower threshold applies here, since TRL's own tiles take more memory than whole logits would.
        if is_worth_chunks(len(hidden), len(weight)):
            report = CallReport(self._report, "TRL", len(hidden) * len(weight))
            if (step := thread.step) and (spare := self._spare_memory(step, len(weight))):
                report.spare = spare._replace(room=0)  # TRL's own loss never holds the whole logits.
            outcome = linear(hidden, weight, bias, LogitsUse.DROPPED, report, of_product, self._why_check_fails)
        if isinstance(outcome, str):
            self._report_for_trl(outcome)
            return None
        return outcome[0]

    def _why_check_fails(self, of_product: dtype) -> str | None:
        return self.why_self_check_fails("loss", of_product, torch.is_grad_enabled())


def _is_unseen_head(step: Step, layer: nn.Linear) -> bool:
    if id(layer._parameters.get("weight")) != step.description.head_id:
        return False
    return bool(
        path := description.path_to(layer, step.model, step.description.outside_ids)
    ) and origin.only_libraries_see(path)


def _handed_on(step: Step, weight: Tensor) -> Tensor:
    """Returns the alias that the tied embedding made of this weight, or the weight itself if that has been replaced."""
    if (tied := step.tied) is None or tied[0] is not weight or not weight.requires_grad:
        return weight
    return tied[1] if address_of(tied[1]) == address_of(weight) else weight


def _why_not_deferred(path: list[nn.Module], logits_use: LogitsUse, expected: UsageHistory) -> str | None:
    """`path` leads from the model to its head."""
    if type(path[-1]) is not torch.nn.Linear or origin.has_adapter(path):
        return _NOT_PLAIN
    if origin.has_hooks(path[-1]):
        return "the head has a hook"
    if expected.differentiates_both:
        return "the program backpropagates through the logits as well as through the loss"
    if mps.release().vmap_loses_subclasses and logits_use is not LogitsUse.DROPPED:
        return "this torch would crash if the program passed the logits to vmap"
    return None


def _protect(source: weakref.ref[Source], layer: weakref.ref[nn.Linear]) -> None:
    """Copies what the logits are made from. The layer is held weakly, so that kept logits do not keep a model alive."""
    if (unread := source()) is not None:
        unread.protect(lambda: None if (alive := layer()) is None else alive._parameters.get("weight"))
