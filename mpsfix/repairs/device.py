"""Makes TrainingArguments, the Accelerator, pipelines, the model and its batch agree on one device."""

from __future__ import annotations

import functools
import logging
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from mpsfix import log, tree
from mpsfix.device import mps
from mpsfix.errors import DeviceError
from mpsfix.models import calls, origin
from mpsfix.models.calls import ModelCall
from mpsfix.patching import probes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch
from mpsfix.repairs.operation_modes import MoveWhereRefused

# Arguments with these suffixes always move to the model's device. If the main input is on MPS already, other tensors
# may be on the CPU on purpose.
_ALWAYS_WITH_THE_MODEL = ("_ids", "mask", "labels", "_embeds", "_values", "_features", "_positions")


class Device(Fix):
    patches_depend_on = ("device",)

    def runs_without_mps(self) -> bool:
        return self.settings.device in ("mps", "cpu")

    @patch("accelerate.state")
    def steer_accelerate(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "PartialState.__init__", self._set_up_state)

    @patch(
        "transformers.training_args",
        diffs=("transformers-accelerate-use-cpu", "transformers-4.30.2-device-dispatch"),
    )
    def align_arguments(self, module: ModuleType) -> None:
        if not self.runs_without_mps() and probes.holds(lambda: _arguments_follow_accelerate(module)):
            raise NotNeeded("this TrainingArguments already uses accelerate's device")
        self.patcher.wrap(module, "TrainingArguments._setup_devices", _with_accelerates_device)

    @patch("transformers.trainer")
    def align_trainer(self, module: ModuleType) -> None:
        for method in ("create_accelerator_and_postprocess", "train", "evaluate", "predict"):
            self.patcher.wrap(module.Trainer, method, _with_own_device)

    @patch("transformers.pipelines.base", optional=True)
    def steer_pipelines(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Pipeline.__init__", self._set_up_pipeline)

    @patch("transformers.modeling_utils")
    def steer_loading(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "PreTrainedModel.from_pretrained", self._from_pretrained)

    @patch("transformers.modeling_utils")
    def move_batches(self, _: ModuleType) -> None:
        for event, method in {
            calls.MODEL_CALL: "forward",
            calls.INNER_MODEL_CALL: "forward",
            calls.GENERATE: "generate",
        }.items():
            event.listen(self, functools.partial(_move_batch, method))

    def _forced(self) -> str | None:
        """Returns the device that MPSFIX_DEVICE or ACCELERATE_USE_CPU demands, or None."""
        says_cpu = os.environ.get("ACCELERATE_USE_CPU", "").strip().lower() in ("1", "y", "yes", "t", "true", "on")
        if self.settings.device != "mps":
            return "cpu" if says_cpu or self.settings.device == "cpu" else None
        if not mps.available():
            raise _cannot_force_mps(mps.why_unavailable())
        if says_cpu:
            raise _cannot_force_mps("ACCELERATE_USE_CPU, which `accelerate launch --cpu` sets, asks for the CPU")
        return "mps"

    def _set_up_state(self, call: Call) -> None:
        forced = self._forced()
        if forced == "mps" and call.get("cpu"):
            raise _cannot_force_mps("the script asks for the CPU (use_cpu, no_cuda or cpu=True)")
        if forced == "cpu":
            call.set("cpu", True)
        call.proceed()
        if forced == "mps" and (device := call.instance.device).type != "mps":
            raise _cannot_force_mps(f"accelerate is set up for {device} (ACCELERATE_TORCH_DEVICE, or a launcher)")

    def _set_up_pipeline(self, call: Call) -> None:
        model, asked = call.get("model"), call.get("device")
        if issubclass(type(model), torch.nn.Module) and getattr(model, "hf_device_map", None) is None:
            device = self._forced()
            if device is None and asked is None and any(state.get("_cpu") for state in _shared_states()):
                device = "cpu"
            # Older releases read a device index as a CUDA GPU, and by default leave the batch on the CPU.
            elif device is None and (model.device.type == "mps" if asked in (None, -1) else type(asked) is int):
                device = "mps"
            if device:
                call.set("device", device)
        call.proceed()

    def _from_pretrained(self, call: Call) -> object:
        if self._forced() == "cpu" and (places := call.get("device_map")) is not None:
            named = (places if isinstance(places, dict) else {"": places}).items()
            call.set("device_map", {name: place if str(place) in ("disk", "meta") else "cpu" for name, place in named})
        return call.proceed()


def _move_batch(method: str, call: ModelCall) -> MoveWhereRefused | None:
    is_library_code = origin.is_library_code(getattr(type(origin.without_adapters(call.model)), method, None))
    # The program's own code may pass CPU tensors to the models inside this one.
    call.reports_inner_calls |= not is_library_code
    on_cpu = [tensor.is_cpu for tensor in tree.tensors((call.args, call.kwargs)) if tensor.ndim]
    # A model that is split between devices decides for itself where its inputs go.
    if not any(on_cpu) or any(weight.is_cpu for weight in call.model.parameters()):
        return None
    if is_library_code:
        call.args = tree.map_tensors(call.args, _to_mps) if on_cpu[0] else call.args
        for name, value in call.kwargs.items():
            if on_cpu[0] or name.endswith(_ALWAYS_WITH_THE_MODEL):
                call.set(name, tree.map_tensors(value, _to_mps))
        return None
    # Only the program's own code knows which tensors it wants on the CPU, such as an RNN's lengths.
    if method == "generate":  # The prompt is concatenated with the generated tokens, so it must move.
        call.args = (*tree.map_tensors(call.args[:1], _to_mps), *call.args[1:])
    return MoveWhereRefused(_to_mps)


def _to_mps(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu or tensor.ndim == 0:
        return tensor
    log.once("batch moved", "a batch was on the CPU and its model on MPS, so batches are moved for you.")
    return tensor.to("mps")


def _cannot_force_mps(reason: str) -> DeviceError:
    return DeviceError(f"MPSFIX_DEVICE=mps cannot be met: {reason}. MPSFIX_DEVICE accepts auto, mps, cpu or cuda.")


def _shared_states() -> list[dict[str, Any]]:
    module = sys.modules.get("accelerate.state")
    return [module.PartialState._shared_state, module.AcceleratorState._shared_state] if module else []


def _with_accelerates_device(call: Call) -> object:
    device, state = call.proceed(), call.instance.distributed_state
    if state is None or state.device.type == device.type or state.device.type not in ("cpu", "mps"):
        return device
    call.instance._n_gpu = int(state.device.type == "mps")
    return state.device


def _with_own_device(call: Call) -> object:
    """Points accelerate's state at this Trainer's device.

    accelerate has one state for the whole process, and it follows whichever TrainingArguments was made last.
    """
    device = call.instance.args.device
    for state in _shared_states():
        if "device" in state and {state["device"].type, device.type} == {"cpu", "mps"}:
            state.update(device=device, _cpu=device.type == "cpu")
    return call.proceed()


def _arguments_follow_accelerate(module: ModuleType) -> bool:
    class Defaults(SimpleNamespace):
        def __getattr__(self, name: str) -> None:
            return None

    descriptor = vars(module.TrainingArguments)["_setup_devices"]

    def chosen(device: str) -> object:
        state = Defaults(device=torch.device(device), distributed_type=module.DistributedType.NO)
        set_up = probes.with_globals(
            getattr(descriptor, "func", None) or descriptor.fget,
            PartialState=lambda **_: state,
            AcceleratorState=Defaults(_reset_state=lambda **_: None),
            is_torch_mps_available=lambda: True,
            logger=logging.Logger("unheard", logging.CRITICAL),
        )
        return set_up(Defaults(ddp_timeout=1)).type

    return all(chosen(device) == device for device in ("cpu", "mps"))
