"""FlashAttention needs CUDA. torch's own attention computes the same."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mpsfix.errors import DeviceError
from mpsfix.fixes.compatibility.base import CudaFix
from mpsfix.hooks.model_call import ModelCall, Order
from mpsfix.patching import probes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch

CANNOT_PACK = (
    "This batch packs several examples into one row, and this transformers keeps them apart only with flash "
    "attention, which needs CUDA. Upgrade transformers to 4.57 or later, or pad the examples instead."
)


class FlashAttention(CudaFix):
    name = "flash_attention"
    purpose = "gives torch's attention to a model that asks for flash attention"
    order = Order.DEVICE

    _watches_calls = False

    @patch("transformers.modeling_utils", "models")
    def substitute_attention(self, module: ModuleType) -> None:
        self.check_no_cuda()
        self._watches_calls = False
        for method, wrapper in (
            ("_check_and_adjust_attn_implementation", self._choose_by_name),
            ("_autoset_attn_implementation", self._choose_in_config),
            ("_check_and_enable_flash_attn_2", self._leave_eager),
        ):
            if hasattr(module.PreTrainedModel, method):
                self.patcher.wrap(module.PreTrainedModel, method, wrapper)
                return
        raise NotNeeded("this transformers has no flash attention")

    def _choose_by_name(self, call: Call) -> object:
        if not _needs_cuda(call.get("attn_implementation")):
            return call.proceed()
        if any("metal" in name for name in getattr(call.instance, "_compatible_flash_implementations", None) or ()):
            try:
                return call.proceed()
            except (ImportError, OSError, ValueError):
                pass  # the model's Metal kernel cannot be had
        call.set("attn_implementation", self._substitute(call.instance.config))
        return call.proceed()

    def _choose_in_config(self, call: Call) -> object:
        config = call.get("config")
        if call.get("use_flash_attention_2") or _needs_cuda(config._attn_implementation):
            call.set("use_flash_attention_2", False)
            config._attn_implementation_internal = self._substitute(config)
        return call.proceed()

    def _leave_eager(self, call: Call) -> object:
        self._substitute(config := call.get("config"))
        return config

    def _substitute(self, config: Any) -> str | None:
        """None lets transformers choose: SDPA where the model has it. That has no cap on the scores."""
        configs = list(_with_parts(config))
        choice = "eager" if any(getattr(one, "attn_logit_softcapping", None) for one in configs) else None
        for part in configs[1:]:
            if _needs_cuda(getattr(part, "_attn_implementation", None)):
                part._attn_implementation_internal = choice
        self.announce(
            "flash attention needs CUDA, so the model uses torch's own attention. "
            "The results are the same to rounding; long sequences may take more memory."
        )
        if not self._watches_calls and probes.version_of("transformers") >= (4, 44):
            self._watches_calls = True
            base = sys.modules["transformers.modeling_utils"].PreTrainedModel
            self.patcher.wrap(base, "__call__", _keep_packed_examples_apart, call_type=ModelCall)
        return choice


def _needs_cuda(name: object) -> bool:
    if not isinstance(name, str) or "metal" in name:
        return False
    return name.removeprefix("paged|").startswith("flash_attention_") or ("/" in name and "flash" in name)


def _with_parts(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            yield from _with_parts(part)


def _keep_packed_examples_apart(call: ModelCall) -> object:
    """Flash attention finds them by their positions. The others do so only in a call that makes no cache."""
    if call.generating or not call.is_outermost:
        return call.proceed()
    inputs = call.inputs
    positions = inputs.get("position_ids")
    if positions is None or any(
        inputs.get(name) is not None for name in ("attention_mask", "past_key_values", "cache")
    ):
        return call.proceed()
    finds_them = hasattr(sys.modules.get("transformers.masking_utils"), "find_packed_sequence_indices")
    makes_cache = inputs.get("use_cache") is None and getattr(call.model.config, "use_cache", False)
    if (makes_cache or not finds_them) and positions.ndim == 2 and bool((positions[:, 1:] == 0).any()):
        if not finds_them:
            raise DeviceError(CANNOT_PACK)
        call.set("use_cache", False)
    return call.proceed()
