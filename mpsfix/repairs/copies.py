"""Keeps copies to MPS on the calling thread, and makes them blocking where a non-blocking copy is unsafe."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import ModuleType

from mpsfix.device import mps
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch
from mpsfix.repairs import transfer
from mpsfix.repairs.operation_modes import BlockingCopies


class Copies(Fix):
    def set_up(self) -> None:
        self._modules_seen: set[str] = set()

    @patch("transformers.core_model_loading", optional=True)
    def load_on_this_thread(self, module: ModuleType) -> None:
        if not {"thread_pool", "device"} <= inspect.signature(module.spawn_materialize).parameters.keys():
            raise NotNeeded("this transformers does not use the device in its loader threads")
        self.patcher.wrap(module, "spawn_materialize", _without_threads)

    @patch("accelerate.utils.operations")
    def block_for_batches(self, module: ModuleType) -> None:
        self._block(module, "send_to_device")

    @patch("accelerate.utils.modeling")
    def block_for_weights(self, module: ModuleType) -> None:
        self._block(module, "set_module_tensor_to_device")

    @patch(transfer.TOKENIZER_BATCHES, optional=True)
    @patch(transfer.PROCESSOR_BATCHES, optional=True)
    def block_for_batch_classes(self, module: ModuleType) -> None:
        _check_blocking_needed()
        self.patcher.wrap(transfer.batch_class(module), "to", _blocking_to)

    @patch("transformers.cache_utils", optional=True)
    def block_in_module(self, module: ModuleType) -> None:
        """Some caches and models pass `non_blocking=True` whatever the device."""
        if module.__name__ not in self._modules_seen:
            self._modules_seen.add(module.__name__)
            self.patcher.on_undo(self._modules_seen.clear)
            for owner, name in _functions_that_pass_the_flag(module):
                self.patcher.wrap(owner, name, _with_blocking_copies)

    @patch("transformers.modeling_utils")
    def block_in_models(self, module: ModuleType) -> None:
        self._block_in_package("transformers.models.")
        self.patcher.wrap(module, "PreTrainedModel.post_init", self._post_init)

    def _block(self, module: ModuleType, function: str) -> None:
        _check_blocking_needed()
        if "non_blocking" not in inspect.signature(getattr(module, function)).parameters:
            raise NotNeeded(f"{function} makes only blocking copies")
        self.patcher.wrap(module, function, _blocking)

    def _block_in_package(self, package: str) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith(package) and name.rpartition(".")[2].startswith(("modeling_", "processing_")):
                self.block_in_module(module)

    def _post_init(self, call: Call) -> object:
        for home in {owner.__module__ for owner in type(call.instance).__mro__} - self._modules_seen:
            if home.startswith("transformers.models."):
                self._block_in_package(home.rpartition(".")[0] + ".")
        return call.proceed()


def _check_blocking_needed() -> None:
    if mps.release().keeps_copy_source:
        raise NotNeeded("this torch keeps the source of a non-blocking copy alive")


def _without_threads(call: Call) -> object:
    if mps.is_device(call.get("device")):
        call.set("thread_pool", None)
    return call.proceed()


def _blocking(call: Call) -> object:
    if mps.is_device(call.get("device")):
        call.set("non_blocking", False)
    return call.proceed()


def _blocking_to(call: Call) -> object:
    if call.kwargs.get("non_blocking") and transfer.goes_to_mps(call):
        call.set("non_blocking", False)
    return call.proceed()


def _with_blocking_copies(call: Call) -> object:
    with BlockingCopies(only_from_mps=mps.release().keeps_copy_source):
        return call.proceed()


def _functions_that_pass_the_flag(module: ModuleType) -> Iterator[tuple[object, str]]:
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    for owner in (module, *(cls for cls in classes if cls.__module__ == module.__name__)):
        for name, function in list(vars(owner).items()):
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                constants = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_consts", ())
                if any(isinstance(keywords, tuple) and "non_blocking" in keywords for keywords in constants):
                    yield owner, name
