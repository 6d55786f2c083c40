"""Copies to MPS are made by the calling thread, and it waits for them."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mpsfix.backend import mps
from mpsfix.fixes.seams import arguments, transfers
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site


def _load_on_this_thread(site: Site) -> None:
    parameters = list(inspect.signature(site.module.spawn_materialize).parameters)
    if parameters[0] != "thread_pool" or "device" not in parameters:
        raise NotNeeded("this transformers hands no device to its loader threads")
    position = parameters.index("device")

    def spawn(original: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
        if mps.is_device(arguments.get(args, kwargs, position, "device")):
            args, kwargs = arguments.replace(args, kwargs, 0, "thread_pool", None)
        return original(*args, **kwargs)

    site.wrap("spawn_materialize", spawn)


def _block(function_name: str) -> Callable[[Site], None]:
    """For a function with `device` and `non_blocking` parameters."""

    def install(site: Site) -> None:
        parameters = list(inspect.signature(getattr(site.module, function_name)).parameters)
        if "non_blocking" not in parameters:
            raise NotNeeded(f"{function_name} always waits")
        device, flag = parameters.index("device"), parameters.index("non_blocking")

        def wrapper(original: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
            if mps.is_device(arguments.get(args, kwargs, device, "device")):
                args, kwargs = arguments.replace(args, kwargs, flag, "non_blocking", False)
            return original(*args, **kwargs)

        site.wrap_traceable(function_name, wrapper)

    return install


def _block_batch_class(site: Site) -> None:
    def to(original: Original, batch: Any, args: Args, kwargs: Kwargs) -> Any:
        if kwargs.get("non_blocking") and transfers.goes_to_mps(args, kwargs):
            kwargs = {**kwargs, "non_blocking": False}
        return original(*args, **kwargs)

    site.wrap_traceable(transfers.BATCH_METHODS[site.module.__name__], to)


@functools.cache
def _blocking_mode() -> Any:
    torch = sys.modules["torch"]

    class BlockingCopies(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        def __torch_function__(self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
            kwargs = kwargs or {}
            if kwargs.get("non_blocking"):
                kwargs = {**kwargs, "non_blocking": False}
            return function(*args, **kwargs)

    return BlockingCopies


def _functions_that_pass_the_flag(module: Any) -> Iterator[tuple[object, str, Any]]:
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    for owner in (module, *(cls for cls in classes if cls.__module__ == module.__name__)):
        for name, function in list(vars(owner).items()):
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                constants = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_consts", ())
                if any(isinstance(keywords, tuple) and "non_blocking" in keywords for keywords in constants):
                    yield owner, name, function


class _HardCodedCopies:
    """Some caches and models pass `non_blocking=True` whatever the device."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._done: set[str] = set()

    def block_in(self, module: Any) -> None:
        if module.__name__ not in self._done:
            self._done.add(module.__name__)
            for owner, name, function in _functions_that_pass_the_flag(module):
                self._site.replace(owner, name, self._blocking(function))

    def _blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        mode = _blocking_mode()

        @functools.wraps(function)  # some are a `forward`, where a wrapt proxy would stop torch.compile
        def blocking(*args: Any, **kwargs: Any) -> Any:
            with mode():
                return function(*args, **kwargs)

        return blocking


def _block_in_module(site: Site) -> None:
    site.shared(_HardCodedCopies).block_in(site.module)


def _block_in_models(site: Site) -> None:
    def block_family(package: str) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith(package) and name.rpartition(".")[2].startswith(("modeling_", "processing_")):
                site.shared(_HardCodedCopies).block_in(module)

    def post_init(original: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
        for home in {cls.__module__ for cls in type(model).__mro__} - seen:
            seen.add(home)
            if home.startswith("transformers.models."):
                block_family(home.rpartition(".")[0] + ".")
        return original(*args, **kwargs)

    seen: set[str] = set()
    block_family("transformers.models.")
    site.wrap("PreTrainedModel.post_init", post_init)


FIX = Fix(
    "copies",
    "no loader thread and no non-blocking copy touches MPS",
    (
        Part("loader_threads", "transformers.core_model_loading", _load_on_this_thread, optional=True),
        Part("batches", "accelerate.utils.operations", _block("send_to_device")),
        *(Part("batches", module, _block_batch_class, optional=True) for module in transfers.BATCH_METHODS),
        Part("weights", "accelerate.utils.modeling", _block("set_module_tensor_to_device")),
        Part("models", "transformers.cache_utils", _block_in_module, optional=True),
        Part("models", "transformers.modeling_utils", _block_in_models),
    ),
    reports=("huggingface/transformers#48029", "pytorch/pytorch#189690"),
)
