"""Makes 8-bit and paged optimizers run. bitsandbytes' 8-bit update has no MPS kernel, and paging needs CUDA."""

from __future__ import annotations

import copy
import importlib.util
import sys
import weakref
from types import ModuleType
from typing import Any

from torch import nn

from mpsfix.device import cuda, mps
from mpsfix.errors import MpsfixError
from mpsfix.features.quantized import bitsandbytes, eight_bit_adam
from mpsfix.features.quantized.half_precision_adamw import HalfPrecisionAdamW
from mpsfix.features.rewrite import RewriteFix
from mpsfix.patching.call import Call
from mpsfix.patching.fix import NotNeeded, patch
from mpsfix.patching.optimizer_step import OPTIMIZER_STEP

_NEAREST = {
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"), "adamw_torch"),
    **dict.fromkeys(("rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"), "rmsprop"),
    "galore_adamw_8bit": "galore_adamw",
    "galore_adamw_8bit_layerwise": "galore_adamw_layerwise",
    **dict.fromkeys(("adamw_torch_8bit", "adamw_torch_4bit", "adamw_apex_fused"), "adamw_torch"),
}
#: The other names of `_NEAREST` are bitsandbytes'.
_PACKAGES = {"adamw_torch_8bit": "torchao", "adamw_torch_4bit": "torchao", "adamw_apex_fused": "apex"}
_INSTALL = "pip install --upgrade bitsandbytes"
_NOT_QUANTIZED = (
    "Its state is not quantized, so it takes up to {times} times the memory, and the numbers differ slightly."
)


class Optimizers(RewriteFix):
    patches_depend_on = ("device",)

    def set_up(self) -> None:
        super().set_up()
        self._trainers: weakref.WeakSet[Any] = weakref.WeakSet()

    def runs_without_mps(self) -> bool:
        return self.settings.device == "cpu"

    def check_needed(self) -> None:
        if cuda.built():
            raise NotNeeded("this torch has CUDA")

    @patch("transformers.trainer")
    def substitute_in_trainer(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Trainer.__init__", self._remember_trainer)
        self.patcher.wrap(module, "Trainer.create_optimizer", self._create_optimizer)
        self.patcher.wrap(module, "Trainer.get_optimizer_cls_and_kwargs", self._choose_optimizer)

    @patch("bitsandbytes.optim.optimizer", diffs=("bitsandbytes-8bit-optimizers",), optional=True)
    def patch_bitsandbytes(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Optimizer8bit.__init__", self._set_up_without_paging)
        self.patcher.wrap(module, "Optimizer8bit.get_config", self._configure_weight)
        self.patcher.wrap(module, "Optimizer8bit.load_state_dict", self._load_state)
        self.patcher.wrap(module.F, "optimizer_update_8bit_blockwise", self._update_eight_bit_state)
        OPTIMIZER_STEP.listen(self, lambda _: eight_bit_adam.end_step())
        self.patcher.wrap(module.F, "optimizer_update_32bit", _update_float32_state)

    def _remember_trainer(self, call: Call) -> None:
        call.proceed()
        self._trainers.add(call.instance)

    def _create_optimizer(self, call: Call) -> object:
        optimizer = call.proceed()
        is_substitute = _nearest(call.instance.args) and type(optimizer).__module__.startswith(("torch.", "mpsfix."))
        if is_substitute and (register := getattr(optimizer, "register_load_state_dict_pre_hook", None)):
            register(_refuse_bitsandbytes_state)
        return optimizer

    def _choose_optimizer(self, call: Call) -> object:
        arguments = call.get("args")
        # Older releases, and subclasses that make their own optimizer, do not pass the model.
        models = [call.get("model"), *(trainer.model for trainer in self._trainers if trainer.args is arguments)]
        nearest = _nearest(arguments)
        dtypes = _trained_dtypes(models) if nearest else set()
        # torch's optimizers give NaN on float16 weights. Only AdamW has a substitute for them, so the others keep their
        # error.
        if nearest is None or ("torch.float16" in dtypes and nearest != "adamw_torch"):
            return call.proceed()
        self._announce_substitute(_asked(arguments), nearest)
        # The arguments are copied, so that checkpoints still say what the script asked for.
        call.set("args", arguments := copy.copy(arguments))
        vars(arguments)["optim"] = sys.modules["transformers.training_args"].OptimizerNames(nearest)
        optimizer_class, options = call.proceed()
        # torch's state has the weight's dtype, and in bfloat16 a mean that is multiplied by 0.999 never decays.
        if nearest == "adamw_torch" and dtypes & {"torch.float16", "torch.bfloat16"}:
            return HalfPrecisionAdamW, options
        if nearest == "adamw_torch" and mps.release().has_fused_adamw:
            options["fused"] = True
        return optimizer_class, options

    def _announce_substitute(self, asked: str, nearest: str) -> None:
        bits = 8 if "8bit" in asked else 4 if "4bit" in asked else None
        difference = _NOT_QUANTIZED.format(times=32 // bits) if bits else "The numbers may differ slightly."
        if asked not in _PACKAGES:
            difference += f" To use {asked}, run `{_INSTALL}`."
        elif bits:
            difference += f' For 8-bit state: `{_INSTALL}`, and use optim="adamw_8bit".'
        self.announce(f'optim="{asked}" cannot run here, so "{nearest}" is used. {difference}', asked)

    def _set_up_without_paging(self, call: Call) -> object:
        if call.get("is_paged"):
            call.set("is_paged", False)
            self.announce(
                "paged optimizers need CUDA, so this optimizer's state stays in memory. The results are the same.",
                "paged",
            )
        return call.proceed()

    def _configure_weight(self, call: Call) -> object:
        config = call.proceed()
        is_eight_bit_on_mps = config["optim_bits"] == 8 and call.get("group")["params"][call.get("pindex")].is_mps
        if is_eight_bit_on_mps and not any(map(bitsandbytes.has_eight_bit_kernel, ("CPU", "MPS"))):
            config["optim_bits"] = 32
            older = "this bitsandbytes has no 8-bit update that runs on MPS, so this optimizer uses 32 bits."
            self.announce(f"{older} {_NOT_QUANTIZED.format(times=4)} For 8 bits: `{_INSTALL}`.")
        return config

    def _load_state(self, call: Call) -> object:
        if bitsandbytes.holds_torch_state(saved := call.get("state_dict")):
            call.set("state_dict", bitsandbytes.from_torch_state(call.instance, saved))
            self.announce(
                "this checkpoint holds the state of a torch optimizer, so it was converted for bitsandbytes.",
                "converted",
            )
        return call.proceed()

    def _update_eight_bit_state(self, call: Call) -> object:
        has_kernel = bitsandbytes.has_eight_bit_kernel
        if not call.get("p").is_mps or has_kernel("MPS") or not has_kernel("CPU") or call.get("skip_zeros"):
            return call.proceed()
        arguments = call.named_arguments()
        if eight_bit_adam.covers(arguments) and not self.why_self_check_fails("eight_bit_adam", arguments["p"].dtype):
            eight_bit_adam.update(arguments, bitsandbytes.can_compile())
            self.figures.add("eight_bit_adam_updates")
        else:
            bitsandbytes.update_eight_bit_state(arguments)
        # Index 0 stands for zero. A small variance that is rounded to it, beside a mean that is not, would move its
        # weight by mean / eps. bitsandbytes' quantizer for the CPU never gives that index either.
        if (variance := arguments.get("state2")) is not None:
            variance.clamp_(min=1)
        return None


def _update_float32_state(call: Call) -> object:
    if not call.get("p").is_mps or call.get("skip_zeros"):
        return call.proceed()
    bitsandbytes.update_state(call.function, call.named_arguments())
    return None


def _asked(arguments: Any) -> str:
    return str(getattr(arguments.optim, "value", arguments.optim))


def _nearest(arguments: Any) -> str | None:
    """Returns the substitute's name, or None if the requested optimizer can run or has no equivalent in torch."""
    if (asked := _asked(arguments)) not in _NEAREST:
        return None
    # The substitute would drop options such as a momentum or stochastic rounding. GaLore's own are passed on.
    if getattr(arguments, "optim_args", None) and not asked.startswith("galore"):
        return None
    can_run = importlib.util.find_spec(_PACKAGES[asked]) if asked in _PACKAGES else bitsandbytes.is_usable()
    return None if can_run else _NEAREST[asked]


def _trained_dtypes(models: list[nn.Module | None]) -> set[str]:
    weights = (weight for model in models if model is not None for weight in model.parameters())
    return {str(weight.dtype) for weight in weights if weight.requires_grad}


def _refuse_bitsandbytes_state(_: object, state_dict: dict[str, Any]) -> None:
    if bitsandbytes.holds_own_state(state_dict):
        raise MpsfixError(f"This checkpoint has the state of a bitsandbytes optimizer. To resume it: `{_INSTALL}`.")
