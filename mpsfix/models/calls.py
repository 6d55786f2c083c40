"""Calls of a transformers model and of its `generate`, also through PEFT, torch.compile or sentence-transformers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from mpsfix import log, tree
from mpsfix.device import mps
from mpsfix.models import origin
from mpsfix.patching.call import Call
from mpsfix.patching.events import Event
from mpsfix.patching.patch_set import SharedPatches, patch
from mpsfix.patching.thread_state import ThreadState
from mpsfix.patching.wrapped import positional_parameters

Phase = Literal["train", "eval", "generate"]
#: A listener may answer with a context manager, which is then entered around the model's call.
ModelEvent = Event["ModelCall", AbstractContextManager[object]]


class _RunningCalls(ThreadState):
    #: The outermost model call that this thread is in.
    call: ModelCall | None = None
    generating = False


running = _RunningCalls()


class ModelCall(Call):
    is_from_transformers: ClassVar[bool] = True

    model: nn.Module
    on_mps: bool
    #: This is also true for the model calls that `generate` makes.
    generating: bool
    #: A listener sets this to be told of the models that are called inside this call, such as a backbone.
    reports_inner_calls = False
    #: The step notes here what it has done, for the timeline.
    padded_shapes: tree.Shapes | None = None
    recomputed_layers = 0

    @property
    def phase(self) -> Phase:
        learning = self.model.training and torch.is_grad_enabled()
        return "generate" if self.generating else "train" if learning else "eval"

    @property
    def inputs(self) -> dict[str, Any]:
        """The arguments, by the names of the parameters of `forward`."""
        if self.args and not self._positions:
            self._positions = _positions_of(type(origin.without_adapters(self.model)).forward)
        return self.named_arguments()

    def find_model(self) -> object:
        return self.instance

    def event(self, model: object) -> ModelEvent | None:
        """Returns the event that this call is, or None if no fix is to see it."""
        if running.call is not None and not running.call.reports_inner_calls:
            return None
        return None if not is_library_model(model) else MODEL_CALL if running.call is None else INNER_MODEL_CALL

    def thread_state(self) -> dict[str, object]:
        """Returns what `running` holds during this call."""
        return {"call": running.call or self}

    def entry_point(self) -> Callable[[], object]:
        model: Any = self.find_model()
        if (event := self.event(model)) is None:
            return functools.partial(self.function, *self.args, **self.kwargs)
        self.model, self._event = model, event
        return self.proceed


class _GenerateCall(ModelCall):
    def event(self, model: object) -> ModelEvent | None:
        return GENERATE if is_outside_models() and is_library_model(model) else None

    def thread_state(self) -> dict[str, object]:
        return {"generating": True}


class _CompiledCall(ModelCall):
    """A call of a compiled model. It is intercepted outside the compiled region, where the fixes can run."""

    def find_model(self) -> object:
        return self.instance._orig_mod


class _SentenceTransformerCall(ModelCall):
    """This module takes one dict, and calls its model's `forward` directly."""

    def find_model(self) -> object:
        return self.instance._modules.get("model") or self.instance._modules.get("auto_model")

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(self.args[0] if self.args else self.kwargs.get("features", {}))


def run_with_listeners(call: ModelCall) -> object:
    """The one wrapper of every model call."""
    call.on_mps = bool(is_on_mps(call.model))
    if call.on_mps:
        notice = f"active on {mps.name()}. `import mpsfix; print(mpsfix.status())` lists the fixes."
        log.once("active", notice, logging.INFO)
    try:
        with running.within(**call.thread_state()), contextlib.ExitStack() as contexts:
            call.generating = running.generating
            for context in call._event.emit(call, call.on_mps):
                contexts.enter_context(context)
            return call.proceed()
    except Exception as error:
        for advice in MODEL_ERROR.emit(error, call.on_mps):
            log.add_note(error, advice)
        _hide_our_frames(error)
        raise


class _ModelPatches(SharedPatches):
    @patch("transformers.modeling_utils")
    @patch("peft.peft_model")
    def wrap_models(self, module: ModuleType) -> None:
        base = module.PeftModel if module.__name__.startswith("peft") else module.PreTrainedModel
        self.patcher.wrap(base, "__call__", run_with_listeners, call_type=ModelCall)
        self.patcher.wrap(base, "__init_subclass__", self._on_subclass, parameters=(), ask_device=False)
        for model_class in _with_subclasses(base):
            self._wrap_generate(model_class)

    @patch("torch._dynamo.eval_frame")
    def wrap_compiled_models(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "OptimizedModule.__call__", run_with_listeners, call_type=_CompiledCall)

    @patch("sentence_transformers.base.modules.transformer")
    def wrap_sentence_transformers(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Transformer.__call__", run_with_listeners, call_type=_SentenceTransformerCall)

    def _on_subclass(self, call: Call) -> None:
        call.proceed()
        self._wrap_generate(call.instance)

    def _wrap_generate(self, model_class: type) -> None:
        """Whisper, SpeechT5 and users' models have a `generate` of their own."""
        for owner in model_class.__mro__:
            if inspect.isfunction(vars(owner).get("generate")):
                self.patcher.wrap_once(owner, "generate", run_with_listeners, call_type=_GenerateCall)


_PATCHES = _ModelPatches()

#: Comes before the outermost model call, also inside `generate`.
MODEL_CALL: ModelEvent = Event(_PATCHES)
#: Comes before a model call inside another, if a listener of the outer one has asked for that.
INNER_MODEL_CALL: ModelEvent = Event(_PATCHES)
#: Comes before a whole `generate`.
GENERATE: ModelEvent = Event(_PATCHES)
#: Comes when a model call raises. A listener answers with advice for the error.
MODEL_ERROR: Event[BaseException, str] = Event(_PATCHES)


def is_outside_models() -> bool:
    return running.call is None and not running.generating


def is_on_mps(module: nn.Module) -> bool | None:
    """Judges by the first weight, and returns None if there is none. `module.parameters()` is several times slower."""
    for weight in module._parameters.values():
        if weight is not None:
            return weight.is_mps
    for child in module._modules.values():
        if child is not None and (answer := is_on_mps(child)) is not None:
            return answer
    return None


def is_library_model(model: object) -> bool:
    return origin.is_transformers_model(model) or origin.is_peft_model(model)


def _with_subclasses(model_class: type[object]) -> Iterator[type]:
    yield model_class
    for child in model_class.__subclasses__():
        yield from _with_subclasses(child)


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
