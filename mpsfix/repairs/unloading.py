"""A deleted model's memory goes back to macOS, and emptying the cache keeps the compiled code that is still in use."""

from __future__ import annotations

import gc
import operator
import os
import site
import sys
import sysconfig
import threading
import traceback
import weakref
from types import FrameType, ModuleType

from torch import nn

from mpsfix.device import budget, execution, mps, system
from mpsfix.features import other_models
from mpsfix.models import calls
from mpsfix.models.calls import ModelCall
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch
from mpsfix.sizes import MIB

#: A release waits for the GPU. It is made only if this much has been freed, and the cache is this large.
_LEAST_FREED, _SMALLEST_CACHE = 8 * MIB, 128 * MIB
#: A model's weights may outlive it, as when PEFT unloads an adapter. mpsfix waits this many collections for them.
_MOST_COLLECTIONS = 64
#: Compiled code is kept up to this size, and up to this share of the budget.
_MOST_KEPT_GRAPHS, _SHARE_FOR_GRAPHS = 256 * MIB, 1 / 32


class Unloading(Fix):
    def set_up(self) -> None:
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: These threads, in this process, have called a model on MPS.
        self._threads: set[int] = set()
        self._process: int | None = None
        #: While a deleted model's weights are awaited, this much was live before it was deleted.
        self._live_before_deletion = self._collections_left = 0
        #: This is the most that has been live at a model call, since the last release for torch.cuda.empty_cache().
        self._most_live = 0
        self._has_called_since_emptying = False
        #: This is `_memory_beside_tensors` after the compiled code was last dropped.
        self._without_graphs: tuple[int, int] | None = None

    @patch("torch")
    def follow_models(self, _: ModuleType) -> None:
        for event in (calls.MODEL_CALL, other_models.OTHER_MODEL_CALL):
            event.listen(self, self._before_model_call)
        self.patcher.on_undo(self._remove_callback)

    @patch("torch.mps")
    def keep_compiled_code(self, module: ModuleType) -> None:
        if not mps.has_device_allocator():
            raise NotNeeded("emptying this torch's cache keeps its compiled code")
        self.patcher.wrap(module, "empty_cache", self._empty_cache)

    def on_cuda_empty_cache(self) -> None:
        """A script that runs on "mps" has called torch.cuda.empty_cache(), which does nothing without CUDA.

        Many call it at every step, so the cache is released only once half of the tensors have gone.
        """
        # Until a model has run on MPS, `_is_only_user` is false, and nothing here starts Metal.
        has_unloaded = self._is_only_user() and mps.live_bytes() < self._most_live // 2
        if has_unloaded and self.attempt(self._release):
            self._most_live = 0

    def _before_model_call(self, call: ModelCall) -> None:
        self._has_called_since_emptying = True
        if call.model not in self._models:
            self._models.add(call.model)
            weakref.finalize(call.model, self._on_deletion).atexit = False
        self._threads.add(threading.get_ident())
        self._process = os.getpid()
        if not call.generating or not self._most_live:
            self._most_live = max(self._most_live, mps.live_bytes())
        self._collections_left = 0  # This model will reuse the cache.

    def _on_deletion(self) -> None:
        """Python frees the weights only after this, so the release waits for the end of a garbage collection."""
        if self._is_only_user() and self.is_on() and not self._collections_left:
            self._live_before_deletion, self._collections_left = mps.live_bytes(), _MOST_COLLECTIONS
            if self._after_collection not in gc.callbacks:
                gc.callbacks.append(self._after_collection)

    def _after_collection(self, phase: str, _: object) -> None:
        is_waiting = phase == "stop" and self._collections_left > 0
        if is_waiting and self._is_only_user() and calls.is_outside_models() and not execution.in_backward():
            self.attempt(self._release_if_freed)

    def _release_if_freed(self) -> None:
        self._collections_left -= 1
        has_freed = mps.live_bytes() <= self._live_before_deletion - _LEAST_FREED
        if has_freed and self._release():
            self._collections_left = 0

    def _remove_callback(self) -> None:
        """It stays until now, since removing one during a collection makes Python skip the next in the list."""
        self._collections_left = 0
        if self._after_collection in gc.callbacks:
            gc.callbacks.remove(self._after_collection)

    def _is_only_user(self) -> bool:
        """MPS may crash if one thread empties the cache while another uses the GPU, and a fork cannot use it at all."""
        if self._process != os.getpid() or sys.is_finalizing():
            return False
        others = {ident: frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()}
        return self._threads.isdisjoint(others) and not any(map(_runs_users_code, others.values()))

    def _release(self) -> bool:
        driver = mps.driver_bytes()
        if driver - mps.live_bytes() < _SMALLEST_CACHE:
            return False
        self._release_keeping_few_graphs()
        self.figures.add("releases")
        self.figures.keep_largest("largest_release", driver - mps.driver_bytes())
        return True

    def _empty_cache(self, call: Call) -> object:
        """Without a model call since the last time, the program is cleaning up, and so loses the compiled code too."""
        is_between_steps, self._has_called_since_emptying = self._has_called_since_emptying, False
        if mps.is_releasing_everything() or not (is_between_steps and self._models):
            return call.proceed()
        self._release_keeping_few_graphs()
        return None

    def _release_keeping_few_graphs(self) -> None:
        """Shapes that repeat compile nothing new, so their code never grows to the size at which it is dropped."""
        mps.release_buffers()
        earlier = self._without_graphs
        graphs = None if earlier is None else max(map(operator.sub, _memory_beside_tensors(), earlier))
        most = min(_MOST_KEPT_GRAPHS, _SHARE_FOR_GRAPHS * budget.budget_bytes(self.settings.memory_limit))
        if mps.has_device_allocator() and (graphs is None or graphs > most or not self._models):
            mps.release_everything()
            self._without_graphs = _memory_beside_tensors()
        else:
            self.figures.add("releases_that_kept_graphs")


def _runs_users_code(frame: FrameType) -> bool:
    """A notebook and a progress bar have threads of their own, which run only installed code and never use the GPU."""
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), "<")
    return any(not caller.f_code.co_filename.startswith(installed) for caller, _ in traceback.walk_stack(frame))


def _memory_beside_tensors() -> tuple[int, int]:
    """Returns it for the driver and for the whole process, since compiled code takes some of each."""
    live = mps.live_bytes()
    return mps.driver_bytes() - live, system.footprint_bytes() - live
