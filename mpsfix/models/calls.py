"""Calls of a transformers model and its `generate`, also through PEFT, torch.compile or sentence-transformers."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from mpsfix import log, tree
from mpsfix.device import mps
from mpsfix.features.fit.remedies import Phase
from mpsfix.models import origin
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.wrapped import positional_parameters

if TYPE_CHECKING:
    from torch import nn


class Order(enum.IntEnum):
    """From the caller to the model."""

    ERROR_NOTES = enum.auto()
    FLOAT64 = enum.auto()
    DEVICE = enum.auto()
    OBSERVERS = enum.auto()
    GOVERNOR = enum.auto()
    STEP = enum.auto()


class _Running(threading.local):
    call: ModelCall | None = None
    generating = False


_running = _Running()


def running_call() -> ModelCall | None:
    """The outermost model call that this thread is in."""
    return _running.call


def is_outside_models() -> bool:
    return _running.call is None and not _running.generating


class ModelCall(Call):
    is_from_transformers: ClassVar[bool] = True
    model: nn.Module
    on_mps: bool
    #: False for a model inside another, such as a backbone.
    is_outermost: bool
    #: True for the model calls that `generate` makes, too.
    generating: bool
    #: What the rewrites did in this call, for the fixes around them.
    padded_shapes: tree.Shapes | None = None
    recomputed_layers = 0

    @property
    def phase(self) -> Phase:
        learning = self.model.training and sys.modules["torch"].is_grad_enabled()
        return "generate" if self.generating else "train" if learning else "eval"

    @property
    def inputs(self) -> dict[str, Any]:
        """By the names of the parameters of `forward`."""
        if self.args and not self._positions:
            self._positions = _positions_of(type(origin.without_adapters(self.model)).forward)
        return self.named_arguments()

    def find_model(self) -> object:
        return self.instance

    def is_model(self, model: object) -> bool:
        return is_library_model(model)

    def start(self) -> object:
        model: Any = self.find_model()
        if not self.is_model(model):
            return self.function(*self.args, **self.kwargs)
        self.model, self.on_mps = model, bool(is_on_mps(model))
        outer, was_generating = _running.call, _running.generating
        self.is_outermost = self.enter()
        self.generating = _running.generating
        if self.on_mps:
            log.once("active", f"active on {mps.name()}. print(mpsfix.status()) lists the fixes.", logging.INFO)
        try:
            return super().start()
        except Exception as error:
            _hide_our_frames(error)
            raise
        finally:
            _running.call, _running.generating = outer, was_generating

    def enter(self) -> bool:
        _running.call = _running.call or self
        return _running.call is self


class GenerateCall(ModelCall):
    """A whole `generate`."""

    def enter(self) -> bool:
        if _running.call or _running.generating:
            return False
        _running.generating = True
        return True


class _CompiledCall(ModelCall):
    """A compiled model is met outside the compiled region, where the fixes can run."""

    def find_model(self) -> object:
        return self.instance._orig_mod


class _SentenceTransformerCall(ModelCall):
    """It takes one dict, and calls its model's `forward` directly."""

    def find_model(self) -> object:
        return self.instance._modules.get("model") or self.instance._modules.get("auto_model")

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(self.args[0] if self.args else self.kwargs.get("features", {}))


class ModelCallFix(Fix):
    """A fix that handles model calls. `order` is one of `Order`."""

    sees_models_off_mps: ClassVar[bool] = False

    def check_model_calls_needed(self) -> None:
        """May raise NotNeeded."""

    def on_model_call(self, call: ModelCall) -> object:
        """Around the outermost call."""
        return call.proceed()

    def on_inner_model_call(self, call: ModelCall) -> object:
        return call.proceed()

    def on_generate(self, call: GenerateCall) -> object:
        return call.proceed()

    @patch("transformers.modeling_utils")
    @patch("peft.peft_model", optional=True)
    def patch_models(self, module: ModuleType) -> None:
        self.check_model_calls_needed()
        base = module.PeftModel if module.__name__.startswith("peft") else module.PreTrainedModel
        self.patcher.wrap(base, "__call__", self._dispatch, call_type=ModelCall)
        self.patcher.wrap(base, "__init_subclass__", self._on_subclass, parameters=(), ask_device=False)
        for model_class in _family(base):
            self._patch_generate(model_class)

    @patch("torch._dynamo.eval_frame", optional=True)
    def patch_compiled_models(self, module: ModuleType) -> None:
        self.check_model_calls_needed()
        self.patcher.wrap(module, "OptimizedModule.__call__", self._dispatch, call_type=_CompiledCall)

    @patch("sentence_transformers.base.modules.transformer", optional=True)
    def patch_sentence_transformers(self, module: ModuleType) -> None:
        self.check_model_calls_needed()
        self.patcher.wrap(module, "Transformer.__call__", self._dispatch, call_type=_SentenceTransformerCall)

    def _on_subclass(self, call: Call) -> None:
        call.proceed()
        self._patch_generate(call.instance)

    def _patch_generate(self, model_class: type) -> None:
        """Whisper, SpeechT5 and users' models have a `generate` of their own."""
        for owner in model_class.__mro__:
            if inspect.isfunction(vars(owner).get("generate")):
                self.patcher.wrap_once(owner, "generate", self._dispatch, GenerateCall)

    def _dispatch(self, call: ModelCall) -> object:
        if not (call.on_mps or self.sees_models_off_mps):
            return call.proceed()
        if isinstance(call, GenerateCall):
            return self.on_generate(call) if call.is_outermost else call.proceed()
        return self.on_model_call(call) if call.is_outermost else self.on_inner_model_call(call)


def is_on_mps(module: nn.Module) -> bool | None:
    """By the first weight; None where there is none. `next(module.parameters())` is several times slower."""
    for weight in module._parameters.values():
        if weight is not None:
            return weight.is_mps
    for child in module._modules.values():
        if child is not None and (answer := is_on_mps(child)) is not None:
            return answer
    return None


def is_library_model(model: object) -> bool:
    """From transformers or PEFT."""
    return origin.is_transformers_model(model) or origin.is_peft_model(model)


def _family(model_class: type[object]) -> Iterator[type]:
    yield model_class
    for child in model_class.__subclasses__():
        yield from _family(child)


@functools.lru_cache(maxsize=64)
def _positions_of(forward: Callable[..., object]) -> dict[str, int]:
    return {name: position for position, name in enumerate(positional_parameters(forward)[1:])}


def _hide_our_frames(error: BaseException) -> None:
    """Keeps the traceback of a user's error as short as it was. An error that began in our code keeps every frame."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    theirs = [entry for entry in entries if not entry.tb_frame.f_globals.get("__name__", "").startswith("mpsfix.")]
    if theirs and theirs[-1] is entries[-1]:
        for entry, following in itertools.pairwise(theirs):
            entry.tb_next = following
        error.__traceback__ = theirs[0]
