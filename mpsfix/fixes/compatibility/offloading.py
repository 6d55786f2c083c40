"""Offloading to the CPU needs CUDA's streams, and frees nothing in a Mac's shared memory."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType

from mpsfix.fixes.compatibility.training_options import OptionFix
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch

_STAYS = "on the device, since the CPU shares its memory with the Mac's GPU. The results are the same."


class Offloading(OptionFix):
    name = "offloading"
    purpose = "keeps an offloaded KV cache or activations on MPS, which shares the CPU's memory"
    option = "activation_offloading"  # TRL's
    notice = f"activations are not offloaded, and stay {_STAYS}"

    @patch("transformers.cache_utils", "cache", optional=True)
    def keep_the_cache(self, module: ModuleType) -> None:
        self.check_no_cuda()
        if "offloading" in inspect.signature(module.Cache.__init__).parameters:
            self.patcher.replace(module.Cache, "__init__", self._without_offloading(module.Cache.__init__))
        elif hasattr(module, "OffloadedCache"):
            self.patcher.wrap(module, "OffloadedCache.__init__", lambda call: self._become(call, module.DynamicCache))
        else:
            raise NotNeeded("this transformers has no offloaded cache")

    @patch("transformers.modeling_utils", "checkpointing")
    def keep_checkpointed_activations(self, module: ModuleType) -> None:
        self.check_no_cuda()
        for method in ("_activation_checkpointing_enable", "gradient_checkpointing_enable"):
            function = getattr(module.PreTrainedModel, method, None)
            if function and "offload" in inspect.signature(function).parameters:
                self.patcher.wrap(module.PreTrainedModel, method, self._enable_checkpointing)
                return
        raise NotNeeded("this transformers does not offload activations")

    def _without_offloading(self, original: Callable[..., None]) -> Callable[..., None]:
        """Compiled models make a cache, and behind `super()` the compiler follows only closures of plain functions."""

        def keeps_it() -> bool:
            if is_on := self.is_on():
                self._announce_cache()
            return is_on

        @functools.wraps(original)
        def set_up(*args: object, **kwargs: object) -> None:
            if kwargs.get("offloading") and keeps_it():
                kwargs["offloading"] = False
            original(*args, **kwargs)

        return set_up

    def _become(self, call: Call, plain: type) -> None:
        call.instance.__class__ = plain
        call.instance.__init__()
        self._announce_cache()

    def _announce_cache(self) -> None:
        self.announce(f"the KV cache is not offloaded, and stays {_STAYS}", "cache")

    def _enable_checkpointing(self, call: Call) -> object:
        if call.get("offload"):
            call.set("offload", False)
            self.announce(self.notice)
        return call.proceed()
