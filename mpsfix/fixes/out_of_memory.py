"""MPS's out-of-memory error says where the memory is, and what to change."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mpsfix import sizes, tree
from mpsfix.backend import mps, system
from mpsfix.fixes.seams import error_notes, model_call
from mpsfix.patching.containment import Args, Kwargs, Original, Wrapper
from mpsfix.patching.fix import Fix
from mpsfix.patching.site import Site
from mpsfix.settings import Settings


@dataclass
class _LastCall:
    shapes: tree.Shapes = field(default_factory=dict)
    training: bool = False
    generating: bool = False
    model: Callable[[], Any] = lambda: None


def _last_call(site: Site) -> _LastCall:
    return _LastCall()


def _remember_calls(site: Site) -> Wrapper:
    last: _LastCall = site.shared(_last_call)

    def stage(original: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
        last.shapes, last.training = tree.shapes(args, kwargs), model.training
        last.generating, last.model = model_call.current.generating, weakref.ref(model)
        return original(*args, **kwargs)

    return stage


def _advice(last: _LastCall, settings: Settings) -> list[str]:
    rows = next(iter(last.shapes.values()), (2,))[0]
    if last.generating:
        advice = ["fewer prompts at once", "a lower max_new_tokens or num_beams"][rows == 1 :]
    elif last.training:
        advice = ["half the per_device_train_batch_size, with twice the gradient_accumulation_steps"][rows == 1 :]
        renamed = hasattr(last.model(), "is_activation_checkpointing")  # there the old name warns
        setting = "activation_checkpointing" if renamed else "gradient_checkpointing"
        advice += [] if getattr(last.model(), f"is_{setting}", False) else [f"{setting}=True"]
    else:
        advice = ["a lower per_device_eval_batch_size, or batch size"][rows == 1 :]
    if settings.memory_limit:
        advice.insert(0, f"a higher MPSFIX_MEMORY_LIMIT (now {sizes.describe(settings.memory_limit)})")
    if model_call.current.padded_shapes:
        advice.append("MPSFIX_PAD=off (this batch was padded)")
    return [*advice, "a shorter max_length", "a smaller model, or its weights in bfloat16"][:3]


def _explainer(site: Site) -> error_notes.Explain:
    def explain(error: BaseException) -> str | None:
        if not mps.is_out_of_memory(error):
            return None
        last: _LastCall = site.shared(_last_call)
        live, driver = mps.live_bytes(), mps.driver_bytes()
        other = max(0, system.footprint_bytes() - driver)
        lines = [
            f"tensors hold {sizes.describe(live)}, the cache {sizes.describe(driver - live)}, "
            f"and other memory of this process {sizes.describe(other)}."
        ]
        if last.shapes:
            lines.append("The batch: " + ", ".join(f"{name} {list(shape)}" for name, shape in last.shapes.items()))
        return "\n".join([*lines, "Most likely to help:", *(f"- {line}" for line in _advice(last, site.settings))])

    return explain


FIX = Fix(
    "out_of_memory",
    "the out-of-memory error says where the memory is and what to change",
    (
        *error_notes.parts("advice", _explainer),
        *model_call.parts("advice", model_call.Order.LAST_CALL, _remember_calls),
    ),
)
