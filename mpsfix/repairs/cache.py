"""Makes accelerate's functions for freeing memory free MPS memory too."""

from __future__ import annotations

import gc
import sys
import traceback
import weakref
from types import ModuleType, SimpleNamespace

import torch

from mpsfix import log
from mpsfix.device import mps
from mpsfix.errors import causes_of
from mpsfix.patching import probes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch

_HELD_BY_THE_ACCELERATOR = ("_schedulers", "_optimizers", "_models", "_dataloaders")


class Cache(Fix):
    @patch("accelerate.utils.memory", diffs=("accelerate-0.23.0-cache-release",))
    def empty_cache_after_collecting(self, module: ModuleType) -> None:
        if hasattr(module, "clear_device_cache"):
            raise NotNeeded("this accelerate already empties the MPS cache")
        # `release_memory` and `find_executable_batch_size` call `gc.collect` just before they empty CUDA's cache. A
        # wrapper around those functions would keep their arguments alive.
        self.patcher.replace(module, "gc", SimpleNamespace(collect=self._collect))

    @patch("accelerate.utils.memory", diffs=("accelerate-out-of-memory-error",))
    def recognise_out_of_memory(self, module: ModuleType) -> None:
        if all(map(module.should_reduce_batch_size, _out_of_memory_errors())):
            raise NotNeeded("this accelerate already recognizes MPS's out-of-memory errors")
        self.patcher.wrap(module, "should_reduce_batch_size", _reduce_when_out_of_memory)

    @patch("accelerate.utils.memory", diffs=("accelerate-retry-traceback",))
    def free_the_failed_attempt(self, module: ModuleType) -> None:
        if hasattr(module, "clear_device_cache") and probes.holds(lambda: _retry_frees_the_attempt(module)):
            raise NotNeeded("this accelerate frees a failed attempt's tensors before it empties the cache")
        self.patcher.wrap(module, "should_reduce_batch_size", _clear_frames_when_reducing)

    @patch("accelerate.accelerator", diffs=("accelerate-free-memory-order",))
    def drop_references_first(self, module: ModuleType) -> None:
        if probes.holds(lambda: _drops_references_first(module)):
            raise NotNeeded("this accelerate drops its references before it empties the cache")
        self.patcher.wrap(module, "Accelerator.free_memory", _free_memory)

    @patch("accelerate.utils.memory")
    def free_a_failed_cell_on_request(self, module: ModuleType) -> None:
        if hasattr(module, "clear_device_cache"):  # In older releases, `_collect` frees the failed cell.
            self.patcher.wrap(module, "clear_device_cache", _after_freeing_the_failed_cell)

    @patch("transformers.trainer", optional=True)
    def free_a_failed_cell_before_training(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Trainer.train", _after_freeing_the_failed_cell)

    def _collect(self) -> int:
        with self.contained():
            _free_the_failed_cell()
        collected = gc.collect()
        if self.is_on():
            with self.contained():
                mps.release_everything()
        return collected


def _reduce_when_out_of_memory(call: Call) -> bool:
    error = call.get("exception")
    out_of_memory = mps.is_out_of_memory(error)
    if out_of_memory and mps.FAILED_COMMAND in str(error):
        log.once(
            "retry after failed work",
            "the GPU ran out of memory partway through an operation, so a smaller batch is tried. If that operation "
            "was an optimizer step, the weights are damaged: give Trainer a model_init, or restart with the smaller "
            "batch.",
        )
    return bool(call.proceed()) or out_of_memory


def _clear_frames_when_reducing(call: Call) -> bool:
    error = call.get("exception")
    reduce = _reduce_when_out_of_memory(call)
    if reduce:
        _clear_frames(causes_of(error))
    return reduce


def _clear_frames(errors: list[BaseException]) -> None:
    for error in errors:
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Before Python 3.13, printing a traceback can leave a copy of the frame's variables. Reading `f_locals`
            # refreshes that copy.
            frame.f_locals  # noqa: B018


def _ran_out_of_memory(error: BaseException) -> bool:
    """Counts the CPU's out-of-memory errors too, since the CPU and the GPU share their memory."""
    return mps.is_out_of_memory(error) or isinstance(error, MemoryError) or "can't allocate memory" in str(error)


def _free_the_failed_cell() -> None:
    """Frees the tensors of a step that ran out of memory, which a notebook or REPL keeps with its last error."""
    errors = causes_of(getattr(sys, "last_value", None))
    if not any(_ran_out_of_memory(error) and error.__traceback__ for error in errors):
        return
    _clear_frames(errors)
    # A frame also holds its function, and so whatever that closes over.
    for error in errors:
        error.__traceback__ = None
    sys.last_traceback = None
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        shell.InteractiveTB.tb = None
    gc.collect()
    log.once(
        "failed cell",
        "freed the tensors that the last out-of-memory error held, so %debug can no longer inspect that error.",
    )


def _after_freeing_the_failed_cell(call: Call) -> object:
    _free_the_failed_cell()
    return call.proceed()


def _free_memory(call: Call) -> object:
    for name in _HELD_BY_THE_ACCELERATOR:
        setattr(call.instance, name, [])
    return call.proceed()


def _out_of_memory_errors() -> list[Exception]:
    return [
        RuntimeError(f"{mps.OUT_OF_MEMORY} (MPS allocated: 1 GiB)"),
        RuntimeError("Invalid buffer size: 20 GiB"),
        getattr(torch, "OutOfMemoryError", RuntimeError)(f"{mps.FAILED_COMMAND}: Insufficient Memory"),
    ]


def _drops_references_first(module: ModuleType) -> bool:
    accelerator = SimpleNamespace(_models=[object()])
    held_at_release: list[bool] = []
    probes.with_globals(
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

    retrying = probes.with_globals(
        module.find_executable_batch_size,
        should_reduce_batch_size=lambda error: True,
        clear_device_cache=lambda **_: freed.extend(ref() is None for ref in held),
    )
    retrying(attempt)()
    return any(freed)
