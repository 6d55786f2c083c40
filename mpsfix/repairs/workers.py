"""Loads data in the main process where a DataLoader's workers cannot start.

macOS spawns workers where Linux forks them, so the dataset and the collator must be picklable and importable.
"""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import linecache
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sized
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader

from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch

_IN_THE_MAIN_PROCESS = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "timeout": 0}
_GUARD = re.compile("__main__|MainProcess|parent_process")
#: These functions only seed a worker, and the main process has been seeded already.
_SEEDING_FUNCTIONS = ("transformers.trainer_utils.seed_worker", "fabric.utilities.seed.pl_worker_init_function")
#: The program's own `worker_init_fn` counts as only seeding if it uses no names but these.
_NAMES_FOR_SEEDING = {
    *("torch", "np", "numpy", "random", "utils", "data", "get_worker_info", "id", "int", "args", "SEED"),
    *("seed", "set_seed", "manual_seed", "initial_seed", "get_state"),
}
# A dataset may hold millions of objects. Its first few show what kind they are.
_OBJECTS_SEARCHED, _ITEMS_SEARCHED = 5000, 64


class Workers(Fix):
    @patch(
        "torch.utils.data.dataloader",
        diffs=("transformers-worker-start-method", "sentence-transformers-worker-start-method"),
    )
    def watch_workers_start(self, module: ModuleType) -> None:
        # Asking for the device would start Metal just before a fork.
        self.patcher.wrap(module, "DataLoader._get_iterator", self._get_iterator, ask_device=False)

    def _get_iterator(self, call: Call) -> object:
        loader = call.instance
        context = loader.multiprocessing_context or torch.multiprocessing
        if not loader.num_workers:
            return call.proceed()
        forks = context.get_start_method() == "fork"
        reason = _why_a_fork_would_fail(loader) if forks else _why_workers_would_fail(loader)
        if forks and not reason:
            return call.proceed()
        need = _why_workers_are_needed(loader)
        if reason and need:
            self._explain_failure(reason, need)
            return call.proceed()
        if not reason:
            generator = loader.generator or torch.default_generator
            state = generator.get_state()
            try:
                with warnings.catch_warnings():
                    # This warning advises forking, which is unsafe with Metal.
                    warnings.filterwarnings("ignore", "Got pickle error")
                    return call.proceed()
            except Exception as error:
                if not _arose_in_pickling(error):
                    raise
                reason = f"its dataset or collator cannot be sent to them ({error})"
                if need:
                    self._explain_failure(reason, need)
                    raise
            # The failed attempt drew a seed. Restoring the state keeps the rows in the order that workers would give.
            generator.set_state(state)
        self.announce(f"a DataLoader loads in the main process, without its workers, because {reason}.", reason)
        loader.multiprocessing_context = None
        vars(loader).update(_IN_THE_MAIN_PROCESS)
        return call.proceed()

    def _explain_failure(self, reason: str, need: str) -> None:
        self.announce(
            f"macOS cannot start a DataLoader's workers, because {reason}. The main process cannot load in their "
            f"place, since {need}. Make the workers start, or set num_workers=0.",
            reason + need,
        )


def _why_workers_are_needed(loader: DataLoader[object]) -> str | None:
    """Returns why the main process might load other rows than the workers would, or None."""
    set_up: object = loader.worker_init_fn
    set_up = set_up.func if isinstance(set_up, functools.partial) else set_up
    name = f"{getattr(set_up, '__module__', '')}.{getattr(set_up, '__name__', '')}"
    names = set(set_up.__code__.co_names) if isinstance(set_up, FunctionType) else set()
    only_seeds = name.endswith(_SEEDING_FUNCTIONS) or (names <= _NAMES_FOR_SEEDING and any("seed" in n for n in names))
    if set_up is not None and not only_seeds:
        return "it would not call `worker_init_fn`"
    if loader.num_workers > 1 and isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset):
        return "each worker makes its own batches from an IterableDataset"
    return None


def _why_a_fork_would_fail(loader: DataLoader[object]) -> str | None:
    """Returns a reason if the dataset keeps its rows on MPS, judged by a tensor of the dataset's length.

    Other tensors on MPS, such as class weights, do no harm as long as the workers do not read them.
    """
    held = list(_held_by(loader.dataset))
    on_mps = {len(value) for value in held if issubclass(type(value), torch.Tensor) and value.is_mps and value.dim()}
    datasets = [loader.dataset, *(value for value in held if issubclass(type(value), torch.utils.data.Dataset))]
    if on_mps and any(isinstance(dataset, Sized) and len(dataset) in on_mps for dataset in datasets):
        return "its dataset keeps its rows in a tensor on MPS, which a forked process cannot use"
    return None


def _why_workers_would_fail(loader: DataLoader[object]) -> str | None:
    """Returns the reason for a failure that would show only inside a spawned worker, as a hang or a crash."""
    main = sys.modules["__main__"]
    path, name = getattr(main, "__file__", None), getattr(getattr(main, "__spec__", None), "name", "")
    # Workers do not import such a main module again.
    if path is None or path == "<stdin>" or name.endswith("__main__"):
        held = (
            value for root in (loader.collate_fn, loader.dataset, loader.worker_init_fn) for value in _held_by(root)
        )
        if any((value if type(value) is FunctionType else type(value)).__module__ == "__main__" for value in held):
            return "they cannot import a dataset or collator that is defined in a notebook or in __main__"
    elif (source := "".join(linecache.getlines(path))) and not _GUARD.search(source):
        return f'each would rerun all of {path}. Add `if __name__ == "__main__":` there to use workers'
    return None


def _held_by(root: object) -> Iterator[Any]:
    """Yields the objects that `root` refers to, breadth first. For a function it follows only the closure."""
    closed = (type, ModuleType, FrameType)
    queue, seen = collections.deque([root]), {id(root)}
    for _ in range(_OBJECTS_SEARCHED):
        if not queue:
            return
        yield (value := queue.popleft())
        if type(value) is FunctionType:
            parts: Any = value.__closure__ or ()
        elif type(value) in (list, tuple, set, dict):
            parts = value.values() if type(value) is dict else value
        else:
            parts = () if issubclass(type(value), closed) else gc.get_referents(value)
        for part in list(itertools.islice(parts, _ITEMS_SEARCHED)):
            if id(part) not in seen:
                seen.add(id(part))
                queue.append(part)


def _arose_in_pickling(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return "multiprocessing.reduction" in modules
