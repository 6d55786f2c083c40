"""Gives the governor its moments between steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mpsfix import tree
from mpsfix.backend import mps, system
from mpsfix.fixes import memory_limit
from mpsfix.fixes.seams import model_call
from mpsfix.memory.governor import Governor
from mpsfix.patching.containment import Args, Kwargs, Original, Wrapper
from mpsfix.patching.fix import Fix, Part
from mpsfix.patching.site import Site


def _governor(site: Site) -> Governor:
    return Governor(mps, system, site.settings.memory_limit)


def _before_model_calls(site: Site) -> Wrapper:
    governor: Governor = site.shared(_governor)

    def stage(original: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
        if not model_call.in_backward():
            shapes = None if model_call.current.generating else tree.shapes(args, kwargs)
            governor.before_call(shapes, (id(model), model.training))
        return original(*args, **kwargs)

    return stage


def _before_batches(site: Site) -> None:
    """For loops whose model is no transformers model, and so gives the governor no calls."""
    governor: Governor = site.shared(_governor)

    def governed(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        calls = None
        for batch in batches:
            if calls == governor.calls:
                site.attempt(lambda: before_batch(loader, batch))  # noqa: B023 (called at once)
            calls = governor.calls
            yield batch

    def before_batch(loader: Any, batch: Any) -> None:
        tensors = tuple(tree.tensors(batch))
        if any(tensor.is_mps for tensor in tensors):
            governor.before_call(tree.shapes(tensors, {}), id(loader))

    def iterate(original: Original, loader: Any, args: Args, kwargs: Kwargs) -> Iterator[Any]:
        return governed(loader, original(*args, **kwargs))

    for loader_class in ("DataLoaderShard", "DataLoaderDispatcher"):
        site.wrap(f"{loader_class}.__iter__", iterate)


def _after_optimizer_steps(site: Site) -> None:
    """The last resort, for loops that prepare neither a transformers model nor their data."""
    governor: Governor = site.shared(_governor)
    calls_at_last_step: list[int] = []

    def step(original: Original, optimizer: Any, args: Args, kwargs: Kwargs) -> Any:
        result = original(*args, **kwargs)
        # Several steps without a call, because one call may be followed by a step of each of several optimizers.
        if calls_at_last_step.count(governor.calls) >= 2 and mps.holds_weights_of(optimizer):
            governor.before_call(None)
            calls_at_last_step[:] = [governor.calls]
        calls_at_last_step[:] = [*calls_at_last_step[-1:], governor.calls]
        return result

    site.wrap_traceable("AcceleratedOptimizer.step", step)


FIX = Fix(
    "governor",
    "releases the cache between steps when varying shapes have bloated it",
    (
        *model_call.parts("model_calls", model_call.Order.GOVERNOR, _before_model_calls),
        Part("batches", "accelerate.data_loader", _before_batches, optional=True),
        Part("optimizer", "accelerate.optimizer", _after_optimizer_steps, optional=True),
        *memory_limit.PARTS,
    ),
    reports=("huggingface/transformers#33717", "huggingface/transformers#30119", "huggingface/transformers#27181"),
)
