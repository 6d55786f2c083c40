"""Everything that mpsfix could patch, as it is now."""

import functools
import os
import sys

_LIBRARIES = ("accelerate", "transformers", "peft", "trl", "sentence_transformers", "torch")


def take():
    modules = [os, sys, *(module for name, module in list(sys.modules.items()) if name.partition(".")[0] in _LIBRARIES)]
    spaces = {
        module.__name__: object.__getattribute__(module, "__dict__")
        for module in modules
        if isinstance(module, type(os))
    }
    for space in list(spaces.values()):
        # Not `type(value) is type`, which would miss every class with a metaclass.
        classes = [value for value in list(space.values()) if issubclass(type(value), type)]
        spaces |= {f"{owner.__module__}.{owner.__qualname__} {id(owner)}": vars(owner) for owner in classes}
    found = {(owner, name): value for owner, space in spaces.items() for name, value in list(space.items())}
    return {
        key: value.func if issubclass(type(value), functools.cached_property) else value
        for key, value in found.items()
        if callable(value) or hasattr(type(value), "__get__") or key[1] == "gc"
    }


def changed_since(before):
    """A class or module that has come since is no change, but a new method of an old one is."""
    now, owners = take(), {owner for owner, _ in before}
    keys = (key for key in now.keys() | before.keys() if key[0] in owners)
    return sorted(key for key in keys if now.get(key) is not before.get(key))


def made_by_mpsfix():
    def is_ours(value):
        for part in ("fget", "__func__"):
            value = getattr(value, part, value) if type(value) in (property, classmethod, staticmethod) else value
        if type(value) is type(take):
            return value.__globals__.get("__name__", "").startswith("mpsfix.")
        return type(value).__module__.startswith("mpsfix.")

    return sorted(key for key, value in take().items() if is_ours(value))
