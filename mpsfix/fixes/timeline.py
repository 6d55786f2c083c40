"""Records memory per step (MPSFIX_TIMELINE), and adds it to Trainer's logs (MPSFIX_LOG_MEMORY)."""

from __future__ import annotations

import atexit
import datetime
import inspect
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpsfix import sizes, tree
from mpsfix.backend import mps, system
from mpsfix.fixes.seams import arguments, model_call
from mpsfix.patching.containment import Args, Kwargs, Original, Wrapper
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site

if TYPE_CHECKING:
    from mpsfix.timeline.recorder import Recorder

# `configure` installs the fixes anew, and the run goes on in the same file.
_recorders: dict[Path, Recorder] = {}


def _recorder(site: Site) -> Recorder:
    if (path := site.settings.timeline) is None:
        raise NotNeeded("MPSFIX_TIMELINE is not set")
    from mpsfix.timeline.recorder import Recorder

    about = {
        "started": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "ram": system.ram_bytes(),
        "skipped": sorted(site.settings.skip),
    }
    recorder = _recorders.setdefault(path, Recorder(path, about))

    def close() -> None:
        site.attempt(recorder.close)

    atexit.register(close)
    site.on_undo(lambda: atexit.unregister(close))
    return recorder


def _record_calls(site: Site) -> Wrapper:
    recorder: Recorder = site.shared(_recorder)

    def record(original: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
        current = model_call.current
        if (current.generating and current.in_model) or model_call.in_backward():  # part of a larger step
            return original(*args, **kwargs)
        learning = model.training and sys.modules["torch"].is_grad_enabled()
        phase = "generate" if current.generating else "train" if learning else "eval"
        names = list(inspect.signature(type(model).forward).parameters)[1:] if args else []
        shapes = tree.shapes((), dict(zip(names, args, strict=False)) | kwargs)
        recorder.begin()
        result = original(*args, **kwargs)
        recorder.add_call(phase, bool(model_call.is_on_mps(model)), shapes, current.padded_shapes)
        return result

    return record


def _record_optimizer_steps(site: Site) -> None:
    recorder: Recorder = site.shared(_recorder)

    def after_step(optimizer: Any, *_: object) -> None:
        site.attempt(lambda: recorder.end_training_step(mps.holds_weights_of(optimizer)))

    site.on_undo(site.module.register_optimizer_step_post_hook(after_step).remove)


def _record_releases(site: Site) -> None:
    recorder: Recorder = site.shared(_recorder)

    def recording(drops_graphs: bool) -> Wrapper:
        def empty_cache(original: Original, _: None, args: Args, kwargs: Kwargs) -> None:
            before = mps.driver_bytes()
            original(*args, **kwargs)
            recorder.add_release(before - mps.driver_bytes(), drops_graphs and mps.has_device_allocator())

        return empty_cache

    if mps.built():
        for module, drops_graphs in mps.release_functions():
            site.wrap_traceable("empty_cache", recording(drops_graphs), root=module)


def _log(original: Original, trainer: Any, args: Args, kwargs: Kwargs) -> Any:
    from mpsfix.timeline.recorder import readings

    logs, on_mps = arguments.get(args, kwargs, 0, "logs"), trainer.args.device.type == "mps"
    shown = {name: size for name, size in readings(on_mps).items() if on_mps or name in ("footprint", "swap")}
    figures = {f"memory_{name}_mib": round(size / sizes.MIB, 1) for name, size in shown.items()}
    logs.update(figures)
    try:
        return original(*args, **kwargs)
    finally:  # the same dict is what `evaluate` and `train` return
        for name in figures:
            logs.pop(name, None)


def _add_to_logs(site: Site) -> None:
    if not site.settings.log_memory:
        raise NotNeeded("MPSFIX_LOG_MEMORY is not set")
    site.wrap("Trainer.log", _log)


def _needs_a_setting(site: Site) -> None:
    if not FIX.asked_for(site.settings):
        raise NotNeeded("neither MPSFIX_TIMELINE nor MPSFIX_LOG_MEMORY is set")


FIX = Fix(
    "timeline",
    "records memory per step, in a file or in Trainer's logs",
    (
        Part("settings", None, _needs_a_setting),
        *model_call.parts("file", model_call.Order.TIMELINE, _record_calls, around_generate=True, on_any_device=True),
        Part("file", "torch.optim.optimizer", _record_optimizer_steps),
        Part("file", "torch.mps", _record_releases),
        Part("logs", "transformers.trainer", _add_to_logs, optional=True),
    ),
    reports=("huggingface/transformers#30119",),
    asked_for=lambda settings: settings.timeline is not None or settings.log_memory,
)
