"""accelerate's ways of freeing memory really free MPS memory."""

from __future__ import annotations

import gc
import traceback
import weakref
from types import SimpleNamespace
from typing import Any

from mpsfix.backend import mps
from mpsfix.fixes.seams import arguments, probes
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site

_HELD_BY_THE_ACCELERATOR = ("_schedulers", "_optimizers", "_models", "_dataloaders")


def _empty_on_collect(site: Site) -> None:
    module = site.module
    users = (module.release_memory, module.find_executable_batch_size)
    if all({"clear_device_cache", "mps"} & set(probes.words(function)) for function in users):
        raise NotNeeded("accelerate empties the MPS cache")

    def collect() -> int:
        collected = gc.collect()
        site.attempt(mps.release_everything)
        return collected

    # Both functions collect garbage just before they empty CUDA's cache. A wrapper around them would
    # keep their arguments alive, and would miss names imported earlier.
    site.replace(module, "gc", SimpleNamespace(collect=collect))


def _let_go_first(site: Site) -> None:
    words = probes.words(site.module.Accelerator.free_memory)
    if probes.holds(lambda: words.index("_models") < words.index("release_memory")):
        raise NotNeeded("accelerate drops its references before it empties the cache")

    def free_memory(original: Original, accelerator: Any, args: Args, kwargs: Kwargs) -> Any:
        for name in _HELD_BY_THE_ACCELERATOR:
            setattr(accelerator, name, [])
        return original(*args, **kwargs)

    site.wrap("Accelerator.free_memory", free_memory)


def _recognise_out_of_memory(site: Site) -> None:
    texts = (f"{mps.OUT_OF_MEMORY} (MPS allocated: 1 GiB)", "Invalid buffer size: 20 GiB")
    if all(site.module.should_reduce_batch_size(RuntimeError(text)) for text in texts):
        raise NotNeeded("accelerate knows MPS's out-of-memory errors")

    def should_reduce(original: Original, _: None, args: Args, kwargs: Kwargs) -> bool:
        return original(*args, **kwargs) or mps.is_out_of_memory(arguments.get(args, kwargs, 0, "exception"))

    site.wrap("should_reduce_batch_size", should_reduce)


def _retry_frees_the_attempt(module: Any) -> bool:
    class Held:
        pass

    held: list[weakref.ref[Held]] = []
    freed: list[bool] = []

    def attempt(batch_size: int) -> None:
        if not held:
            tensor = Held()
            held.append(weakref.ref(tensor))
            raise RuntimeError

    retrying = probes.with_stand_ins(
        module.find_executable_batch_size,
        should_reduce_batch_size=lambda error: True,
        clear_device_cache=lambda **_: freed.extend(ref() is None for ref in held),
    )
    retrying(attempt)()
    return any(freed)


def _drop_the_failed_attempt(site: Site) -> None:
    if hasattr(site.module, "clear_device_cache") and probes.holds(lambda: _retry_frees_the_attempt(site.module)):
        raise NotNeeded("accelerate lets go of a failed attempt before it empties the cache")

    def should_reduce(original: Original, _: None, args: Args, kwargs: Kwargs) -> bool:
        reduce: bool = original(*args, **kwargs)
        error = arguments.get(args, kwargs, 0, "exception")
        while reduce and error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        return reduce

    site.wrap("should_reduce_batch_size", should_reduce)


FIX = Fix(
    "cache",
    "release_memory, free_memory and find_executable_batch_size return MPS memory",
    (
        Part("release_memory", "accelerate.utils.memory", _empty_on_collect, ("accelerate-0.23.0-cache-release",)),
        Part("out_of_memory", "accelerate.utils.memory", _recognise_out_of_memory),
        Part("retry", "accelerate.utils.memory", _drop_the_failed_attempt, ("accelerate-retry-traceback",)),
        Part("free_memory", "accelerate.accelerator", _let_go_first, ("accelerate-free-memory-order",)),
    ),
    reports=("huggingface/transformers#27181",),
)
