"""The patching layer, on a small module of its own."""

import sys
import types

import pytest

from mpsfix.patching.fix import Fix, Part
from mpsfix.patching.registry import Registry
from mpsfix.settings import Settings


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.calls = []

    def divide(by):
        module.calls.append(by)
        return 6 / by

    module.divide = divide
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def enabled(install, **settings):
    registry = Registry([Fix("sample", "a sample", (Part("only", "library", install),))])
    registry.enable(Settings(**settings))
    return registry


def fails_before(original, _, args, kwargs):
    raise KeyError("ours")


def fails_after(original, _, args, kwargs):
    try:
        return original(*args, **kwargs)
    finally:
        raise KeyError("ours")


@pytest.mark.parametrize("method", ["wrap", "wrap_traceable"])
@pytest.mark.parametrize("wrapper", [fails_before, fails_after])
def test_our_error_turns_the_fix_off_and_the_original_runs_once(library, said, method, wrapper):
    registry = enabled(lambda site: getattr(site, method)("divide", wrapper))
    assert [library.divide(2), library.divide(3)] == [3, 2]
    assert library.calls == [2, 3]
    assert len(said("the sample fix is off")) == 1
    assert (registry.status()["sample"].state, registry.status()["sample"].reason) == ("failed", "KeyError: 'ours'")


def test_strict_raises_our_error(library):
    enabled(lambda site: site.wrap("divide", fails_before), strict=True)
    with pytest.raises(KeyError, match="ours"):
        library.divide(2)


def test_the_users_error_passes_and_the_fix_stays_on(library):
    registry = enabled(lambda site: site.wrap("divide", lambda original, _, args, kwargs: original(*args)))
    with pytest.raises(ZeroDivisionError):
        library.divide(0)
    assert (library.calls, registry.status()["sample"].state) == ([0], "active")


def test_the_users_error_outranks_ours(library):
    enabled(lambda site: site.wrap("divide", fails_after))
    with pytest.raises(ZeroDivisionError):
        library.divide(0)
    assert library.calls == [0]


def test_a_fix_that_does_not_fit_steps_aside_whole_and_says_why(library, said):
    def install(site):
        site.wrap("divide", lambda *_: "patched")
        site.wrap("renamed_upstream", lambda *_: "patched")

    registry = enabled(install)
    assert library.divide(2) == 3
    assert "renamed_upstream" in registry.status()["sample"].reason
    assert said("the sample fix is off")


@pytest.mark.parametrize("method", ["wrap", "wrap_traceable"])
def test_disable_keeps_another_librarys_wrapper(library, method):
    registry = enabled(lambda site: getattr(site, method)("divide", lambda *_: 0))
    ours = library.divide
    library.divide = lambda by: ("theirs", ours(by))
    registry.disable()
    assert library.divide(2) == ("theirs", 3)
