"""Turns off the options that only save time or memory on a CUDA GPU."""

from __future__ import annotations

import functools
import importlib.util
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import ClassVar

from mpsfix.cuda.base import CudaFix
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch


class OptionFix(CudaFix):
    """Turns one option off."""

    option: ClassVar[str]
    notice: ClassVar[str]

    def works_here(self) -> bool:
        return False

    @patch("transformers.training_args")
    def patch_arguments(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "TrainingArguments.__post_init__", self._with_option_off)

    def _with_option_off(self, call: Call) -> object:
        if getattr(call.instance, self.option, None) and not self.works_here():
            setattr(call.instance, self.option, False)
            self.announce(self.notice)
        return call.proceed()


class Tf32(OptionFix):
    option = "tf32"
    notice = "tf32 needs CUDA, so matrix products keep the full precision of float32."


class Liger(OptionFix):
    option = "use_liger_kernel"
    notice = (
        "Liger's kernels need CUDA, so the model's own layers run. "
        "The results are the same to rounding; a step may take more memory."
    )

    def works_here(self) -> bool:
        return all(map(importlib.util.find_spec, ("liger_kernel", "triton")))


_STAYS = "on the device, since the CPU shares its memory with the Mac's GPU. The results are the same."


class Offloading(OptionFix):
    option = "activation_offloading"  # This option is TRL's.
    notice = f"activations are not offloaded, and stay {_STAYS}"

    @patch("transformers.cache_utils", optional=True)
    def keep_the_cache(self, module: ModuleType) -> None:
        if "offloading" in inspect.signature(module.Cache.__init__).parameters:
            self.patcher.replace(module.Cache, "__init__", self._without_offloading(module.Cache.__init__))
        elif hasattr(module, "OffloadedCache"):
            self.patcher.wrap(module, "OffloadedCache.__init__", lambda call: self._become(call, module.DynamicCache))
        else:
            raise NotNeeded("this transformers has no offloaded cache")

    @patch("transformers.modeling_utils")
    def keep_checkpointed_activations(self, module: ModuleType) -> None:
        for method in ("_activation_checkpointing_enable", "gradient_checkpointing_enable"):
            function = getattr(module.PreTrainedModel, method, None)
            if function and "offload" in inspect.signature(function).parameters:
                self.patcher.wrap(module.PreTrainedModel, method, self._enable_checkpointing)
                return
        raise NotNeeded("this transformers does not offload activations")

    def _without_offloading(self, original: Callable[..., None]) -> Callable[..., None]:
        """Returns a plain function to replace `Cache.__init__`.

        Compiled models make a cache, and through `super()` torch.compile can follow only plain functions in a closure.
        """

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
