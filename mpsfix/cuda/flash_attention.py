"""FlashAttention needs CUDA. torch's own attention computes the same."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mpsfix.cuda.base import CudaFix
from mpsfix.models import origin
from mpsfix.models.calls import ModelCall, ModelCallFix, Order
from mpsfix.patching import probes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.settings import Settings

#: Marks the model itself, so that a copy such as a DPO's reference has it too. A mark on the config would be saved.
_ASKED = "_asked_for_flash_attention"


class FlashAttention(CudaFix, ModelCallFix):
    name = "flash_attention"
    purpose = "gives torch's attention to a model that asks for flash attention"
    order = Order.DEVICE
    sees_models_off_mps = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        #: By `id`, the configs of the models that asked. The models inside one share its config.
        self._configs: set[int] = set()
        self._has_been_asked = False

    @patch("transformers.modeling_utils", "models")
    def substitute_attention(self, module: ModuleType) -> None:
        self.check_no_cuda()
        for method, wrapper in (
            ("_check_and_adjust_attn_implementation", self._choose_by_name),
            ("_autoset_attn_implementation", self._choose_in_config),
            ("_check_and_enable_flash_attn_2", self._leave_eager),
        ):
            if hasattr(module.PreTrainedModel, method):
                self.patcher.wrap(module.PreTrainedModel, method, wrapper)
                return
        raise NotNeeded("this transformers has no flash attention")

    @patch("transformers.masking_utils", optional=True)
    def watch_masks(self, module: ModuleType) -> None:
        self.check_model_calls_needed()
        from mpsfix.cuda import packed_examples

        if hasattr(module, "find_packed_sequence_indices"):
            self.patcher.wrap(module, "find_packed_sequence_indices", packed_examples.count_search)
            guarded = packed_examples.guarded_in_compiled_code(module._preprocess_mask_arguments, self._configs)
            self.patcher.replace(module, "_preprocess_mask_arguments", guarded)

    def check_model_calls_needed(self) -> None:
        # Before 4.44, flash attention did not look for packed examples either.
        if not self._has_been_asked or probes.version_of("transformers") < (4, 44):
            raise NotNeeded("no model relies on flash attention to keep packed examples apart")

    def on_model_call(self, call: ModelCall) -> object:
        if _ASKED in vars(model := origin.without_adapters(call.model)):
            self._remember(model.config)
        if call.generating or id(getattr(model, "config", None)) not in self._configs:
            return call.proceed()
        from mpsfix.cuda import packed_examples

        return packed_examples.run_as_flash_attention_would(call)

    on_inner_model_call = on_model_call

    def _choose_by_name(self, call: Call) -> object:
        if not _needs_cuda(call.get("attn_implementation")):
            return call.proceed()
        if any("metal" in name for name in getattr(call.instance, "_compatible_flash_implementations", None) or ()):
            try:
                return call.proceed()
            except (ImportError, OSError, ValueError):
                pass  # the model's Metal kernel cannot be had
        call.set("attn_implementation", self._substitute(call.instance.config))
        vars(call.instance)[_ASKED] = True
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
        """None lets transformers choose: SDPA where the model has it."""
        configs = list(_with_parts(config))
        choice = "eager" if any(map(_differs_under_sdpa, configs)) else None
        for part in configs[1:]:
            if _needs_cuda(getattr(part, "_attn_implementation", None)):
                part._attn_implementation_internal = choice
        self.announce(
            "flash attention needs CUDA, so the model uses torch's own attention. "
            "The results are the same to rounding; long sequences may take more memory."
        )
        self._remember(config)
        if not self._has_been_asked:
            self._has_been_asked = True
            self._watch_model_calls()
        return choice

    def _remember(self, config: Any) -> None:
        for part in _with_parts(config):
            if id(part) not in self._configs:
                self._configs.add(id(part))
                weakref.finalize(part, self._configs.discard, id(part))

    def _watch_model_calls(self) -> None:
        """Makes the patches that were not needed when their modules were imported."""
        for one in self.patches():
            if not one.part and one.module in sys.modules:
                self._outcomes.pop(one, None)
                self.install(one, sys.modules[one.module])


def _needs_cuda(name: object) -> bool:
    if not isinstance(name, str) or "metal" in name:
        return False
    return name.removeprefix("paged|").startswith("flash_attention_") or ("/" in name and "flash" in name)


def _differs_under_sdpa(config: Any) -> bool:
    """SDPA cannot cap the scores, and before transformers 4.41 some models left their window out of its mask."""
    loses_window = getattr(config, "sliding_window", None) and probes.version_of("transformers") < (4, 41)
    return bool(loses_window or getattr(config, "attn_logit_softcapping", None))


def _with_parts(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            yield from _with_parts(part)
