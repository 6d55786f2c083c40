"""Two more ways to patch a module's function, for where `Patcher.wrap` is too slow or does not reach."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace

from mpsfix.patching import wrapped
from mpsfix.patching.call import Call
from mpsfix.patching.equal_proxy import EqualProxy
from mpsfix.patching.patcher import Patcher


def wrap_without_aliases(patcher: Patcher, module: ModuleType, name: str, wrapper: Callable[[Call], object]) -> None:
    """For a function that is always called through its module, such as `torch.cuda.synchronize`.

    Saves the search of every module for copies of the name, which is slow for dozens. Never starts Metal.
    """
    original = getattr(module, name)
    holder = SimpleNamespace(**{name: original})
    patcher.wrap(holder, name, wrapper, ask_device=False)
    proxy = EqualProxy(original, getattr(holder, name))
    # pickle looks for a function in the module that defines it.
    for home in {module, sys.modules[original.__module__]}:
        patcher.replace(home, name, proxy)


def replace_with_aliases(patcher: Patcher, module: ModuleType, name: str, function: Callable[..., object]) -> None:
    """For a change that compiled code must get too. It reaches the copies that `from module import name` made."""
    original = getattr(module, name)
    patcher.replace(module, name, function)
    wrapped.rebind_aliases(module, original, function)
    patcher.on_undo(lambda: wrapped.rebind_aliases(module, function, original))
