"""Arguments, accelerator, pipeline, model and batch agree on one device."""

from __future__ import annotations

import inspect
import logging
import os
import sys
from types import SimpleNamespace
from typing import Any

from mpsfix import log, tree
from mpsfix.backend import mps
from mpsfix.errors import DeviceError
from mpsfix.fixes.seams import arguments, model_call, probes
from mpsfix.patching.containment import Args, Kwargs, Original, Wrapper
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site

# Beside a main input that is on MPS already, other tensors may be on the CPU on purpose (an RNN's lengths).
_ALWAYS_WITH_THE_MODEL = ("_ids", "mask", "labels", "_embeds", "_values", "_features", "_positions")


def _forced(site: Site) -> str | None:
    """The device that a variable demands, if one does."""
    variable_says_cpu = os.environ.get("ACCELERATE_USE_CPU", "").strip().lower() in ("1", "y", "yes", "t", "true", "on")
    if site.settings.device != "mps":
        return "cpu" if variable_says_cpu or site.settings.device == "cpu" else None
    if not mps.available():
        raise _cannot_force_mps(mps.why_unavailable())
    if variable_says_cpu:
        raise _cannot_force_mps("ACCELERATE_USE_CPU, which `accelerate launch --cpu` sets, asks for the CPU")
    return "mps"


def _cannot_force_mps(reason: str) -> DeviceError:
    return DeviceError(f"MPSFIX_DEVICE=mps cannot be met: {reason}. MPSFIX_DEVICE accepts auto, mps or cpu.")


def _shared_states() -> list[dict[str, Any]]:
    module = sys.modules.get("accelerate.state")
    return [module.PartialState._shared_state, module.AcceleratorState._shared_state] if module else []


def _steer_accelerate(site: Site) -> None:
    def set_up(original: Original, state: Any, args: Args, kwargs: Kwargs) -> None:
        forced = _forced(site)
        if forced == "mps" and arguments.get(args, kwargs, 0, "cpu"):
            raise _cannot_force_mps("the script asks for the CPU (use_cpu, no_cuda or cpu=True)")
        if forced == "cpu":
            args, kwargs = arguments.replace(args, kwargs, 0, "cpu", True)
        original(*args, **kwargs)
        if forced == "mps" and state.device.type != "mps":
            raise _cannot_force_mps(f"accelerate is set up for {state.device} (ACCELERATE_TORCH_DEVICE, or a launcher)")

    site.wrap("PartialState.__init__", set_up)


def _arguments_follow_accelerate(module: Any) -> bool:
    class Defaults(SimpleNamespace):
        def __getattr__(self, name: str) -> None:
            return None

    descriptor = vars(module.TrainingArguments)["_setup_devices"]

    def chosen(device: str) -> Any:
        state = Defaults(device=sys.modules["torch"].device(device), distributed_type=module.DistributedType.NO)
        set_up = probes.with_stand_ins(
            getattr(descriptor, "func", None) or descriptor.fget,
            PartialState=lambda **_: state,
            AcceleratorState=Defaults(_reset_state=lambda **_: None),
            is_torch_mps_available=lambda: True,
            logger=logging.Logger("unheard", logging.CRITICAL),
        )
        return set_up(Defaults(ddp_timeout=1)).type

    return all(chosen(device) == device for device in ("cpu", "mps"))


def _align_arguments(site: Site) -> None:
    if site.settings.device == "auto" and probes.holds(lambda: _arguments_follow_accelerate(site.module)):
        raise NotNeeded("TrainingArguments takes accelerate's device")

    def setup_devices(original: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
        device, training_arguments = original(*args, **kwargs), args[0]
        state = training_arguments.distributed_state
        if state is None or state.device.type == device.type or state.device.type not in ("cpu", "mps"):
            return device
        training_arguments._n_gpu = int(state.device.type == "mps")
        return state.device

    site.wrap("TrainingArguments._setup_devices", setup_devices)


def _align_trainer(site: Site) -> None:
    """accelerate has one state for the process, and it belongs to whichever TrainingArguments was made last."""

    def with_own_device(original: Original, trainer: Any, args: Args, kwargs: Kwargs) -> Any:
        device = trainer.args.device
        for state in _shared_states():
            if "device" in state and {state["device"].type, device.type} == {"cpu", "mps"}:
                state.update(device=device, _cpu=device.type == "cpu")
        return original(*args, **kwargs)

    for method in ("create_accelerator_and_postprocess", "train", "evaluate", "predict"):
        site.wrap(f"Trainer.{method}", with_own_device)


def _steer_pipelines(site: Site) -> None:
    position = list(inspect.signature(site.module.Pipeline.__init__).parameters).index("device") - 1

    def set_up(original: Original, pipeline: Any, args: Args, kwargs: Kwargs) -> None:
        model, asked = arguments.get(args, kwargs, 0, "model"), arguments.get(args, kwargs, position, "device")
        if isinstance(model, sys.modules["torch"].nn.Module) and getattr(model, "hf_device_map", None) is None:
            device = _forced(site)
            if device is None and asked is None and any(state.get("_cpu") for state in _shared_states()):
                device = "cpu"
            # Older releases take an index for a CUDA card, and by default leave the batch on the CPU.
            elif device is None and (model.device.type == "mps" if asked in (None, -1) else type(asked) is int):
                device = "mps"
            if device:
                args, kwargs = arguments.replace(args, kwargs, position, "device", device)
        original(*args, **kwargs)

    site.wrap("Pipeline.__init__", set_up)


def _steer_loading(site: Site) -> None:
    def from_pretrained(original: Original, _: type, args: Args, kwargs: Kwargs) -> Any:
        if _forced(site) == "cpu" and (places := kwargs.get("device_map")) is not None:
            names = places if isinstance(places, dict) else {"": places}
            on_cpu = {name: place if str(place) in ("disk", "meta") else "cpu" for name, place in names.items()}
            kwargs = {**kwargs, "device_map": on_cpu}
        return original(*args, **kwargs)

    site.wrap("PreTrainedModel.from_pretrained", from_pretrained)


def _move_batches(site: Site) -> Wrapper:
    def to_mps(tensor: Any) -> Any:
        if not tensor.is_cpu or tensor.ndim == 0:
            return tensor
        log.once("batch moved", "a batch was on the CPU and its model on MPS, so batches are moved for you.")
        return tensor.to("mps")

    def stage(original: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
        on_cpu = [tensor.is_cpu for tensor in tree.tensors((args, kwargs)) if tensor.ndim]
        # A model that is split between devices has a plan of its own.
        if any(on_cpu) and not any(weight.is_cpu for weight in model.parameters()):
            args = tree.map_tensors(args, to_mps) if on_cpu[0] else args
            kwargs = {
                name: tree.map_tensors(value, to_mps) if on_cpu[0] or name.endswith(_ALWAYS_WITH_THE_MODEL) else value
                for name, value in kwargs.items()
            }
        return original(*args, **kwargs)

    return stage


FIX = Fix(
    "device",
    "arguments, accelerator, pipelines, model and batch agree on the device",
    (
        Part("accelerator", "accelerate.state", _steer_accelerate),
        Part(
            "arguments",
            "transformers.training_args",
            _align_arguments,
            ("transformers-accelerate-use-cpu", "transformers-4.30.2-device-dispatch"),
        ),
        Part("trainer", "transformers.trainer", _align_trainer),
        Part("pipelines", "transformers.pipelines.base", _steer_pipelines, optional=True),
        Part("loading", "transformers.modeling_utils", _steer_loading),
        *model_call.parts("batches", model_call.Order.DEVICE, _move_batches, around_generate=True),
    ),
    reports=("huggingface/transformers#24697",),
    asked_for=lambda settings: settings.device != "auto",
)
