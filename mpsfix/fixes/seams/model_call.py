"""The outermost call of a transformers model, which several fixes pass through in a fixed order."""

from __future__ import annotations

import contextlib
import enum
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mpsfix import log
from mpsfix.backend import mps
from mpsfix.patching.containment import Args, Contained, Kwargs, Wrapper, hide_our_frames
from mpsfix.patching.fix import Part
from mpsfix.patching.site import Site, is_compiling, replace
from mpsfix.tree import Shapes


class Order(enum.IntEnum):
    """From the caller to the model."""

    ERROR_NOTES = enum.auto()
    LAST_CALL = enum.auto()
    FLOAT64 = enum.auto()
    DEVICE = enum.auto()
    GROWTH = enum.auto()
    TIMELINE = enum.auto()
    PADDING = enum.auto()
    GOVERNOR = enum.auto()


@dataclass
class _Stage:
    order: Order
    run: Contained
    around_generate: bool
    on_any_device: bool


class _Current(threading.local):
    in_model = False
    #: True from the start of `generate`, for the model calls that it makes as well.
    generating = False
    #: Set by the padding stage for the stages outside it.
    padded_shapes: Shapes | None = None


@dataclass
class _Seam:
    stages: list[_Stage] = field(default_factory=list)
    model_classes: set[type] = field(default_factory=set)
    patched: dict[tuple[type, str], Callable[[], None]] = field(default_factory=dict)

    def patch(self, owner: type, name: str, make: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Plain functions go here, not wrapt proxies, because torch.compile has to trace through them."""
        if (owner, name) in self.patched:
            return

        def inherited(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(owner, instance), name)(*args, **kwargs)

        own = vars(owner).get(name)
        patch = make(own or inherited)
        self.patched[owner, name] = replace(owner, name, functools.wraps(own)(patch) if own else patch)

    def leave(self, stage: _Stage) -> None:
        self.stages.remove(stage)
        while not self.stages and self.patched:
            self.patched.popitem()[1]()


current = _Current()
_seam = _Seam()


def parts(
    name: str,
    order: Order,
    make_stage: Callable[[Site], Wrapper],
    *,
    around_generate: bool = False,
    on_any_device: bool = False,
) -> tuple[Part, ...]:
    """The parts that pass model calls through a stage, which gets the model as its instance.

    `make_stage` may raise NotNeeded. With `around_generate`, whole `generate` calls pass through it too.
    """

    def join(site: Site) -> None:
        stage = _Stage(order, site.contain(make_stage(site)), around_generate, on_any_device)
        _seam.stages.append(stage)
        _seam.stages.sort(key=lambda stage: -stage.order)
        site.on_undo(lambda: _seam.leave(stage))

    def installer(hook: Callable[[Any], None]) -> Callable[[Site], None]:
        def install(site: Site) -> None:
            site.shared(join)
            hook(site.module)

        return install

    return tuple(
        Part(name, module, installer(hook), optional=hook is not _hook_transformers) for module, hook in _HOOKS.items()
    )


def in_backward() -> bool:
    """Whether this call is gradient checkpointing's replay of an earlier one."""
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def _passes_stages(original: Callable[..., Any], model: Any, args: Args, kwargs: Kwargs, whole_generate: bool) -> Any:
    on_mps = is_on_mps(model)
    if on_mps:
        log.once("active", f"active on {mps.name()}; mpsfix.status() lists the fixes.", logging.INFO)
    for stage in _seam.stages:
        if (on_mps or stage.on_any_device) and (stage.around_generate or not whole_generate):
            original = functools.partial(_enter_stage, stage.run, original, model)
    try:
        return original(*args, **kwargs)
    except Exception as error:
        hide_our_frames(error)
        raise


def _enter_stage(run: Contained, inner: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run(inner, model, args, kwargs)


def is_on_mps(module: Any) -> bool | None:
    """By the first weight; None where there is none. `next(module.parameters())` is several times slower."""
    for weight in module._parameters.values():
        if weight is not None:
            return bool(weight.is_mps)
    for child in module._modules.values():
        if child is not None and (answer := is_on_mps(child)) is not None:
            return answer
    return None


def _call_model(original: Callable[..., Any], model: Any, args: Args, kwargs: Kwargs) -> Any:
    current.in_model, current.padded_shapes = True, None
    try:
        return _passes_stages(original, model, args, kwargs, whole_generate=False)
    finally:
        current.in_model = False


def _intercept_calls(original: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or current.in_model:
            return original(self, *args, **kwargs)
        return _call_model(functools.partial(original, self), self, args, kwargs)

    return __call__


def _intercept_generate(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or current.in_model or current.generating or not hasattr(self, "_modules"):
            return original(self, *args, **kwargs)
        current.generating, current.padded_shapes = True, None
        try:
            return _passes_stages(functools.partial(original, self), self, args, kwargs, whole_generate=True)
        finally:
            current.generating = False

    return generate


def _hook_generate(model_class: type) -> None:
    """Whisper, SpeechT5 and others have a `generate` of their own."""
    for owner in model_class.__mro__:
        if callable(vars(owner).get("generate")):
            _seam.patch(owner, "generate", _intercept_generate)


def _family(model_class: type[Any]) -> Iterator[type]:
    yield model_class
    for child in model_class.__subclasses__():
        yield from _family(child)


def _hook_model_class(model_class: type) -> None:
    if (model_class, "__call__") in _seam.patched:
        return

    own = vars(model_class).get("__init_subclass__")

    def __init_subclass__(child: Any, /, **options: Any) -> None:
        parent: Any = super(model_class, child)
        (own.__get__(None, child) if own else parent.__init_subclass__)(**options)
        if _seam.stages:
            _hook_generate(child)

    _seam.model_classes.add(model_class)
    _seam.patch(model_class, "__call__", _intercept_calls)
    _seam.patched[model_class, "__init_subclass__"] = replace(
        model_class, "__init_subclass__", classmethod(__init_subclass__)
    )
    for member in _family(model_class):
        _hook_generate(member)


def _hook_transformers(module: Any) -> None:
    _hook_model_class(module.PreTrainedModel)


def _hook_peft(module: Any) -> None:
    _hook_model_class(module.PeftModel)


def _hook_compiled(module: Any) -> None:
    """A compiled model is met outside the compiled region, where the stages can run."""

    def intercept(original: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or current.in_model or not isinstance(self._orig_mod, tuple(_seam.model_classes)):
                return original(self, *args, **kwargs)
            return _call_model(functools.partial(original, self), self._orig_mod, args, kwargs)

        return __call__

    _seam.patch(module.OptimizedModule, "__call__", intercept)


def _hook_sentence_transformers(module: Any) -> None:
    """It calls the model's `forward` directly, so for the length of its call `forward` leads here."""

    def intercept(original: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            model = None if is_compiling() or current.in_model else self._modules.get("model")
            if not isinstance(model, tuple(_seam.model_classes)):
                return original(self, *args, **kwargs)
            with _forward_intercepted(model):
                return original(self, *args, **kwargs)

        return __call__

    _seam.patch(module.Transformer, "__call__", intercept)


@contextlib.contextmanager
def _forward_intercepted(model: Any) -> Iterator[None]:
    forward = model.forward

    @functools.wraps(forward)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        restore()
        return forward(*args, **kwargs) if current.in_model else _call_model(forward, model, args, kwargs)

    restore = replace(model, "forward", intercepted)
    try:
        yield
    finally:
        restore()


_HOOKS: dict[str, Callable[[Any], None]] = {
    "transformers.modeling_utils": _hook_transformers,
    "peft.peft_model": _hook_peft,
    "torch._dynamo.eval_frame": _hook_compiled,
    "sentence_transformers.base.modules.transformer": _hook_sentence_transformers,
}
