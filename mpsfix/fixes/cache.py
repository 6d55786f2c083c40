"""accelerate's ways of freeing memory really free MPS memory."""

from __future__ import annotations

import gc
import traceback
import weakref
from types import ModuleType, SimpleNamespace

from mpsfix.backend import mps
from mpsfix.patching import probes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch

_HELD_BY_THE_ACCELERATOR = ("_schedulers", "_optimizers", "_models", "_dataloaders")


class Cache(Fix):
    name = "cache"
    purpose = "release_memory, free_memory and find_executable_batch_size return MPS memory"
    reports = ("huggingface/transformers#27181",)

    @patch("accelerate.utils.memory", "release_memory", diffs=("accelerate-0.23.0-cache-release",))
    def empty_cache_after_collecting(self, module: ModuleType) -> None:
        if hasattr(module, "clear_device_cache"):
            raise NotNeeded("accelerate empties the MPS cache")
        # Both functions collect garbage just before they empty CUDA's cache. A wrapper around them would
        # keep their arguments alive.
        self.patcher.replace(module, "gc", SimpleNamespace(collect=self._collect))

    @patch("accelerate.utils.memory", "out_of_memory", diffs=("accelerate-out-of-memory-error",))
    def recognise_out_of_memory(self, module: ModuleType) -> None:
        if all(map(module.should_reduce_batch_size, _out_of_memory_errors())):
            raise NotNeeded("accelerate knows MPS's out-of-memory errors")
        self.patcher.wrap(module, "should_reduce_batch_size", _reduce_when_out_of_memory)

    @patch("accelerate.utils.memory", "retry", diffs=("accelerate-retry-traceback",))
    def free_the_failed_attempt(self, module: ModuleType) -> None:
        if hasattr(module, "clear_device_cache") and probes.holds(lambda: _retry_frees_the_attempt(module)):
            raise NotNeeded("accelerate lets go of a failed attempt before it empties the cache")
        self.patcher.wrap(module, "should_reduce_batch_size", _clear_frames_when_reducing)

    @patch("accelerate.accelerator", "free_memory", diffs=("accelerate-free-memory-order",))
    def drop_references_first(self, module: ModuleType) -> None:
        if probes.holds(lambda: _drops_references_first(module)):
            raise NotNeeded("accelerate drops its references before it empties the cache")
        self.patcher.wrap(module, "Accelerator.free_memory", _free_memory)

    def _collect(self) -> int:
        collected = gc.collect()
        if self.is_on():
            with self.contained():
                mps.release_everything()
        return collected


def _reduce_when_out_of_memory(call: Call) -> bool:
    return bool(call.proceed()) or mps.is_out_of_memory(call.get("exception"))


def _clear_frames_when_reducing(call: Call) -> bool:
    error = call.get("exception")
    reduce = _reduce_when_out_of_memory(call)
    while reduce and error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    return reduce


def _free_memory(call: Call) -> object:
    for name in _HELD_BY_THE_ACCELERATOR:
        setattr(call.instance, name, [])
    return call.proceed()


def _out_of_memory_errors() -> list[Exception]:
    import torch

    return [
        RuntimeError(f"{mps.OUT_OF_MEMORY} (MPS allocated: 1 GiB)"),
        RuntimeError("Invalid buffer size: 20 GiB"),
        getattr(torch, "OutOfMemoryError", RuntimeError)(f"{mps.FAILED_COMMAND}: Insufficient Memory"),
    ]


def _drops_references_first(module: ModuleType) -> bool:
    accelerator = SimpleNamespace(_models=[object()])
    held_at_release: list[bool] = []
    probes.with_stand_ins(
        module.Accelerator.free_memory, release_memory=lambda: held_at_release.append(bool(accelerator._models))
    )(accelerator)
    return held_at_release == [False]


def _retry_frees_the_attempt(module: ModuleType) -> bool:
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
