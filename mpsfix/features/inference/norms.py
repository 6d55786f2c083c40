"""In `generate`, an RMS norm takes two or three launches, where transformers' takes eight or nine."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpsfix.device import execution, mps
from mpsfix.device.execution import cast
from mpsfix.features import guards
from mpsfix.features.decisions import Decisions
from mpsfix.features.lean.adapters import is_weight
from mpsfix.features.lean.forms import Norm
from mpsfix.features.rewrite import RewriteFix


def fused_norm(hidden: Tensor, gain: Tensor, epsilon: float, ones: Tensor | None) -> Tensor:
    """It rounds where transformers does. Releases of torch's kernel differ in where they round a half-precision gain.

    So given `ones`, the kernel only normalizes, and the gain follows as in Llama. Otherwise it computes in float32.
    """
    if ones is not None:
        return gain * torch.rms_norm(hidden, ones.shape, ones, epsilon)
    if hidden.dtype is torch.float32:
        return torch.rms_norm(hidden, gain.shape, gain, epsilon)
    return cast(torch.rms_norm(cast(hidden, torch.float32), gain.shape, gain, epsilon), hidden.dtype)


class _PreparedNorm(NamedTuple):
    dtype: torch.dtype
    weight: Tensor
    version: int
    #: These are the last three arguments of `fused_norm`.
    arguments: tuple[Tensor, float, Tensor | None]


class Norms:
    """Serves one call of `generate`. It prepares a norm at its first call, and again if its weight changes."""

    def __init__(self, fix: RewriteFix) -> None:
        self._fix, self._decisions = fix, Decisions()
        #: None means that the norm runs transformers' own code.
        self._norms: dict[nn.Module, _PreparedNorm | None] = {}
        self._ones: dict[object, Tensor] = {}

    def run(self, form: Norm, module: nn.Module, hidden: Tensor) -> Tensor | None:
        """Returns None where transformers' own code is to run."""
        if type(hidden) is not Tensor or torch.is_grad_enabled():
            return None
        if (prepared := self._norms.get(module)) is None and module in self._norms:
            return None
        weight = module._parameters.get("weight")
        is_current = prepared and prepared.weight is weight and prepared.weight._version == prepared.version
        if not (prepared and is_current and prepared.dtype is hidden.dtype):
            prepared = self._norms[module] = self._fix.attempt(self._prepare, form, module, hidden)
        # transformers' result has the layout of its input, and the kernel's is contiguous.
        return fused_norm(hidden, *prepared.arguments) if prepared and hidden.is_contiguous() else None

    def _prepare(self, form: Norm, module: nn.Module, hidden: Tensor) -> _PreparedNorm | None:
        weight: Any = module._parameters.get("weight")
        if not (mps.release().has_fused_rms_norm and is_weight(weight) and weight.shape == hidden.shape[-1:]):
            return None
        if not (hidden.is_mps and hidden.numel() and execution.is_plain(hidden)) or "_norm" in vars(module):
            return None
        if reason := guards.why_calls_are_watched() or form.why_not(module, self._decisions):
            self._fix.stand_aside("some norms decode unchanged", reason)
            return None
        if self._fix.why_self_check_fails("decoding", hidden.dtype, training=False):
            return None
        self._fix.figures.add("norms")
        gain, ones = weight.detach(), None
        if not form.rounds_before_gain:
            gain = form.offset + gain.float() if form.offset else gain.float()
        elif not hidden.dtype is weight.dtype is torch.float32:
            if (key := (len(weight), hidden.dtype)) not in self._ones:
                self._ones[key] = hidden.new_ones(len(weight))
            ones = self._ones[key]
        return _PreparedNorm(hidden.dtype, weight, weight._version, (gain, form.epsilon(module, self._decisions), ones))
