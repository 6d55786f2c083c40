"""FlashAttention needs CUDA, so a model that asks for it gets torch's own attention, which gives the same result."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from mpsfix.cuda import packed_examples
from mpsfix.cuda.base import CudaFix
from mpsfix.models import calls, origin
from mpsfix.models.calls import ModelCall
from mpsfix.patching import probes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch

#: This attribute is set on the model, so that a copy such as DPO's reference model has it too. On the config it would
#: be saved to disk.
_ASKED = "_asked_for_flash_attention"


class FlashAttention(CudaFix):
    def set_up(self) -> None:
        #: This holds the `id` of each config whose model asked for flash attention. Inner models share that config.
        self._configs: set[int] = set()

    @patch("transformers.modeling_utils")
    def substitute_attention(self, module: ModuleType) -> None:
        if self._configs:  # The fix is being patched anew, after a model has asked.
            self._keep_packed_examples_apart()
        for method, wrapper in (
            ("_check_and_adjust_attn_implementation", self._choose_by_name),
            ("_autoset_attn_implementation", self._choose_in_config),
            ("_check_and_enable_flash_attn_2", self._leave_eager),
        ):
            if hasattr(module.PreTrainedModel, method):
                self.patcher.wrap(module.PreTrainedModel, method, wrapper)
                return
        raise NotNeeded("this transformers has no flash attention")

    def _keep_packed_examples_apart(self) -> None:
        """These patches are made only once a model has asked for flash attention."""
        # Before transformers 4.44, flash attention did not look for packed examples either.
        if probes.version_of("transformers") >= (4, 44) and self.patcher.is_first_time("packed examples"):
            self.patcher.when_imported("transformers.masking_utils", self._watch_masks)
            for event in (calls.MODEL_CALL, calls.INNER_MODEL_CALL):
                event.listen(self, self._before_model_call, off_mps_too=True)

    def _watch_masks(self, module: ModuleType) -> None:
        if hasattr(module, "find_packed_sequence_indices"):
            self.patcher.wrap(module, "find_packed_sequence_indices", packed_examples.count_search)
            guarded = packed_examples.guarded_in_compiled_code(module._preprocess_mask_arguments, self._configs)
            self.patcher.replace(module, "_preprocess_mask_arguments", guarded)

    def _before_model_call(self, call: ModelCall) -> AbstractContextManager[object] | None:
        call.reports_inner_calls = True
        if _ASKED in vars(model := origin.without_adapters(call.model)):
            self._remember(model.config)
        if call.generating or id(getattr(model, "config", None)) not in self._configs:
            return None
        return packed_examples.arrange_as_flash_attention_would(call)

    def _choose_by_name(self, call: Call) -> object:
        if not _needs_cuda(call.get("attn_implementation")):
            return call.proceed()
        if any("metal" in name for name in getattr(call.instance, "_compatible_flash_implementations", None) or ()):
            try:
                return call.proceed()
            except (ImportError, OSError, ValueError):
                pass  # The model's Metal kernel is not available.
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
        """Returns the attention to use instead. None lets transformers choose, which gives SDPA if the model has it."""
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
        self._keep_packed_examples_apart()
        return choice

    def _remember(self, config: Any) -> None:
        for part in _with_parts(config):
            if id(part) not in self._configs:
                self._configs.add(id(part))
                weakref.finalize(part, self._configs.discard, id(part))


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
