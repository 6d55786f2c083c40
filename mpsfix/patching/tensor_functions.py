"""Replaces the builtins of torch that place a tensor, such as `Tensor.to` and `torch.zeros`.

Decoding calls these hundreds of times for each token. So, unlike under `Patcher.wrap`, the original runs first, and
a fix is asked only after it has raised.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from mpsfix.device import mps
from mpsfix.patching.callers import is_probing_for
from mpsfix.patching.equal_proxy import EqualProxy
from mpsfix.patching.fix import Fix
from mpsfix.patching.patch_set import SharedPatches, patch

_FACTORIES = """
    tensor as_tensor asarray scalar_tensor empty empty_strided zeros ones full eye arange linspace logspace
    rand randn randint randperm normal tril_indices triu_indices fft.fftfreq fft.rfftfreq
    bartlett_window blackman_window hamming_window hann_window kaiser_window
"""
_FUNCTIONS_OF_A_TENSOR = """
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like multinomial sum cumsum
"""
_METHODS = """
    to cuda double type numpy pin_memory record_stream random_ sum cumsum
    new_tensor new_empty new_zeros new_ones new_full
"""


class Operation(NamedTuple):
    #: This is the name under `torch`: "zeros", "Tensor.to" or "Generator". A method's tensor is the first of `args`.
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def with_keywords(self, **changed: object) -> Operation:
        return self._replace(kwargs=self.kwargs | changed)

    def run(self) -> Any:
        """Runs it through the replacement, so that another fix can have its turn."""
        replacement = make_generator if self.name == "Generator" else _replacements()[self.name]
        return replacement(*self.args, **self.kwargs)


#: What is to run in place of an operation.
Substitute = Callable[[], object]
Repair = Callable[[Operation, Exception], Substitute | None]
Redirect = Callable[[Operation], Substitute | None]

_repairs: list[Repair] = []
_redirects: list[Redirect] = []


class _Replacements(SharedPatches):
    @patch("torch")
    def replace_builtins(self, _: ModuleType) -> None:
        for name, replacement in _replacements().items():
            self.patcher.replace(*_place_of(name), replacement)

    @patch("torch._dynamo.eval_frame")
    def hide_from_the_compiler(self, module: ModuleType) -> None:
        """torch.compile would otherwise take each for a function to compile, when uncompiled code calls it."""
        for function in (EqualProxy.__call__, _Function.__call__, _Method.__get__, _new_generator, make_generator):
            module.skip_code(function.__code__)


_REPLACEMENTS = _Replacements()


def repair_refusals(fix: Fix, concerns: Callable[[Operation, Exception], bool], substitute_for: Repair) -> None:
    """Asks the fix about each operation that torch refuses, until the fix is undone.

    `concerns` must not ask for the device, since most errors have nothing to do with it. If `substitute_for` gives
    None, the error stands.
    """

    def repair(operation: Operation, error: Exception) -> Substitute | None:
        if mps.is_device_error(error):
            return None
        with fix.contained():
            if concerns(operation, error) and not is_probing_for(type(error), fix.settings) and fix.is_on():
                return substitute_for(operation, error)
        return None

    _repairs.append(repair)
    fix.patcher.on_undo(lambda: _repairs.remove(repair))
    fix.use(_REPLACEMENTS)


def redirect_operations(fix: Fix, redirect: Redirect) -> None:
    """Asks the fix before each operation. That also works while torch.compile traces, when nothing raises."""
    _redirects.append(redirect)
    fix.patcher.on_undo(lambda: _redirects.remove(redirect))


def _repairing(name: str, original: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        if _redirects and (substitute := _first(_redirects, Operation(name, args, kwargs))):
            return substitute()
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if not (substitute := _first(_repairs, Operation(name, args, kwargs), error)):
                raise
        return substitute()

    call.__name__ = call.__qualname__ = original.__name__
    return call


def _new_generator(*args: object, **kwargs: object) -> object:
    return type.__call__(torch._C.Generator, *args, **kwargs)


#: `generator_class.py` sends the calls of `torch.Generator` here.
make_generator = _repairing("Generator", _new_generator)


def _first(handlers: Sequence[Callable[..., Substitute | None]], *arguments: object) -> Substitute | None:
    for handler in tuple(handlers):
        if substitute := handler(*arguments):
            return substitute
    return None


class _Replacement(EqualProxy):
    def __init__(self, name: str, original: Callable[..., object]) -> None:
        super().__init__(original, _repairing(name, original))


class _Method(_Replacement):
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else MethodType(self._self_call, instance)


class _Function(_Replacement):
    def __init__(self, name: str, original: Callable[..., object], takes_tensor: bool) -> None:
        super().__init__(name, original)
        self._self_takes_tensor = takes_tensor
        # TorchScript, where this torch has it, finds its builtins by `id`.
        script_builtins: Any = sys.modules.get("torch.jit._builtins")
        if hasattr(script_builtins, "_find_builtin") and (operator_name := script_builtins._find_builtin(original)):
            script_builtins._register_builtin(self, operator_name)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        # The original would hand itself to `__torch_function__`, where `func is torch.zeros` must hold.
        tensors = args[:1] if self._self_takes_tensor else ()
        if has_torch_function_unary(tensors[0] if tensors else None):
            return handle_torch_function(self, tensors, *args, **kwargs)
        return self._self_call(*args, **kwargs)


def _place_of(name: str) -> tuple[object, str]:
    parent, _, attribute = name.rpartition(".")
    return (getattr(torch, parent) if parent else torch), attribute


@functools.cache
def _replacements() -> dict[str, _Replacement]:
    """Makes the replacements only once, since programs and TorchScript may keep them past `disable`."""
    kinds: dict[str, Callable[[str, Any], _Replacement]] = {
        **dict.fromkeys(_FACTORIES.split(), functools.partial(_Function, takes_tensor=False)),
        **dict.fromkeys(_FUNCTIONS_OF_A_TENSOR.split(), functools.partial(_Function, takes_tensor=True)),
        **{f"Tensor.{name}": _Method for name in _METHODS.split()},
    }
    return {name: kind(name, getattr(*_place_of(name))) for name, kind in kinds.items()}
