"""The 8-bit update has no MPS kernel, and paged state is CUDA's managed memory."""

from __future__ import annotations

import copy
import importlib.util
import sys
from types import ModuleType

from mpsfix.fixes.compatibility.base import CudaFix
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch

_BITSANDBYTES = {
    "adamw_torch": ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
    "rmsprop": ("rmsprop_bnb_8bit",),
    "galore_adamw": ("galore_adamw_8bit",),
    "galore_adamw_layerwise": ("galore_adamw_8bit_layerwise",),
    # torch has neither of these, so they still need bitsandbytes.
    "lion_32bit": ("lion_8bit", "paged_lion_8bit", "paged_lion_32bit"),
    "ademamix": ("ademamix_8bit", "paged_ademamix_8bit", "paged_ademamix_32bit"),
}
_NEAREST = {asked: nearest for nearest, names in _BITSANDBYTES.items() for asked in names}
# These are left alone where their package is installed.
_NEAREST_WITHOUT = {
    "adamw_torch_8bit": ("torchao", "adamw_torch"),
    "adamw_torch_4bit": ("torchao", "adamw_torch"),
    "adamw_apex_fused": ("apex", "adamw_torch"),
    "rmsprop_bnb": ("bitsandbytes", "rmsprop"),
    "rmsprop_bnb_32bit": ("bitsandbytes", "rmsprop"),
}
_NOT_QUANTIZED = (
    "Its state is not quantized (32-bit for float32 weights), so it takes up to {times} times the memory, "
    "and the numbers differ slightly."
)
_NOT_PAGED = "Its state stays in memory, and the numbers may differ slightly."


class Optimizers(CudaFix):
    name = "optimizers"
    purpose = "8-bit and paged optimizers become their plain 32-bit equals"

    @patch("transformers.trainer", "trainer")
    def substitute_in_trainer(self, module: ModuleType) -> None:
        self.check_no_cuda()
        self.patcher.wrap(module, "Trainer.get_optimizer_cls_and_kwargs", self._choose_optimizer)

    @patch("bitsandbytes.optim.optimizer", "bitsandbytes", optional=True)
    def substitute_in_bitsandbytes(self, module: ModuleType) -> None:
        self.check_no_cuda()
        self.patcher.wrap(module, "Optimizer8bit.get_config", self._configure_weight)
        self.patcher.wrap(module, "Optimizer8bit.__init__", self._set_up_without_paging)

    def _choose_optimizer(self, call: Call) -> object:
        arguments = call.get("args")
        asked = str(getattr(arguments.optim, "value", arguments.optim))
        if nearest := _nearest(asked, arguments.device.type):
            # A copy, so that checkpoints still say what the script asked for.
            call.set("args", arguments := copy.copy(arguments))
            vars(arguments)["optim"] = sys.modules["transformers.training_args"].OptimizerNames(nearest)
            bits = 8 if "8bit" in asked else 4 if "4bit" in asked else None
            difference = _NOT_QUANTIZED.format(times=32 // bits) if bits else _NOT_PAGED
            self.announce(f'optim="{asked}" cannot run here, so "{nearest}" does. {difference}', asked)
        return call.proceed()

    def _set_up_without_paging(self, call: Call) -> object:
        if call.get("is_paged"):
            call.set("is_paged", False)
            self.announce(f"paging needs CUDA, so this optimizer is not paged. {_NOT_PAGED}", "paged")
        return call.proceed()

    def _configure_weight(self, call: Call) -> object:
        config = call.proceed()
        if config["optim_bits"] == 8 and call.get("group")["params"][call.get("pindex")].is_mps:
            config["optim_bits"] = 32
            self.announce(f"MPS has no 8-bit update, so this optimizer has 32. {_NOT_QUANTIZED.format(times=4)}")
        return config


def _nearest(asked: str, device: str) -> str | None:
    if asked in _NEAREST_WITHOUT:
        package, nearest = _NEAREST_WITHOUT[asked]
        return None if importlib.util.find_spec(package) else nearest
    has_cpu_kernel = device == "cpu" and "paged" not in asked and importlib.util.find_spec("bitsandbytes")
    return None if has_cpu_kernel else _NEAREST.get(asked)
