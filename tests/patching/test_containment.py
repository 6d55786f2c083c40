"""The patching layer, on a small module of its own."""

import sys
import types
from unittest import mock

import pytest
import torch

from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.registry import Registry
from mpsfix.patching.table import FixSpec
from mpsfix.settings import Settings


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.calls = []

    def divide(by):
        module.calls.append(by)
        return 6 / by

    module.divide = module.original = divide
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def wrapping(wrapper, name="sample", paths=("divide",)):
    @patch("library")
    def wrap_paths(self, module):
        for path in paths:
            self.patcher.wrap(module, path, wrapper)

    return name, type("Sample", (Fix,), {"wrap_paths": wrap_paths})


def enabled(*fixes, **settings):
    classes = dict(fixes)
    registry = Registry([FixSpec(name, name, "a sample") for name in classes])
    with mock.patch("mpsfix.patching.registry.class_of", lambda spec: classes[spec.name]):
        registry.enable(Settings(**settings))
    return registry


def fails_before(call):
    call.set("by", 100)
    raise KeyError("ours")


def fails_after(call):
    try:
        return call.proceed()
    finally:
        raise KeyError("ours")


@pytest.mark.parametrize("wrapper", [fails_before, fails_after])
def test_our_error_undoes_the_fix_and_the_original_runs_once(library, said, wrapper):
    registry = enabled(wrapping(wrapper))
    assert library.divide is not library.original
    assert [library.divide(2), library.divide(3)] == [3, 2]
    assert library.calls == [2, 3]
    assert library.divide is library.original
    assert len(said("the sample fix is off")) == 1
    assert (registry.status()["sample"].state, registry.status()["sample"].reason) == ("failed", "KeyError: 'ours'")


def test_strict_raises_our_error(library):
    enabled(wrapping(fails_before), strict=True)
    with pytest.raises(KeyError, match="ours"):
        library.divide(2)


def test_the_users_error_passes_and_the_fix_stays_on(library):
    registry = enabled(wrapping(lambda call: call.proceed()))
    with pytest.raises(ZeroDivisionError):
        library.divide(0)
    assert (library.calls, registry.status()["sample"].state) == ([0], "active")


def test_the_users_error_outranks_ours(library):
    enabled(wrapping(fails_after))
    with pytest.raises(ZeroDivisionError):
        library.divide(0)
    assert library.calls == [0]


def test_the_devices_error_passes_and_the_fix_stays_on(library):
    def wrapper(call):
        raise torch.AcceleratorError("a kernel's index is out of range")

    registry = enabled(wrapping(wrapper))
    with pytest.raises(torch.AcceleratorError):
        library.divide(2)
    assert (library.calls, registry.status()["sample"].state) == ([], "active")


def test_a_fix_that_does_not_fit_steps_aside_whole_and_says_why(library, said):
    registry = enabled(wrapping(lambda _: "patched", paths=("divide", "renamed_upstream")))
    assert library.divide is library.original
    assert "renamed_upstream" in registry.status()["sample"].reason
    assert said("the sample fix is off")


@pytest.mark.parametrize("direction", [1, -1], ids=["the inner fails", "the outer fails"])
def test_of_two_fixes_on_one_function_the_other_goes_on(library, direction):
    doubling = wrapping(lambda call: 2 * call.proceed(), "doubling")
    registry = enabled(*[doubling, wrapping(fails_after)][::direction])
    assert [library.divide(by=2), library.divide(3)] == [6, 4]
    assert library.calls == [2, 3]
    registry.disable()
    assert library.divide is library.original


def test_disable_keeps_another_librarys_wrapper(library):
    registry = enabled(wrapping(lambda _: 0))
    ours = library.divide
    library.divide = lambda by: ("theirs", ours(by))
    registry.disable()
    assert library.divide(2) == ("theirs", 3)
