"""Rounds varying lengths up to a short ladder, so that MPS compiles a few graphs and reuses its buffers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from mpsfix import tree
from mpsfix.fixes.seams import arguments, model_call
from mpsfix.fixes.seams.checkpoint_files import CheckpointFile
from mpsfix.patching.containment import Args, Kwargs, Original, Wrapper
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site

if TYPE_CHECKING:
    from mpsfix.shapes.padder import Padder


class _Padders:
    def __init__(self, site: Site) -> None:
        if site.settings.pad == "off":
            raise NotNeeded("MPSFIX_PAD=off")
        self._site = site
        self._has_padded = False
        self._padders: weakref.WeakKeyDictionary[Any, Padder] = weakref.WeakKeyDictionary()
        self.file = CheckpointFile("mpsfix_padding.json", self._collect, self._restore)

    def stage(self, original: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
        if model_call.current.generating:
            return original(*args, **kwargs)
        padder = self._of(model)
        names = padder.survey.parameters[: len(args)]
        if len(names) < len(args) or kwargs.keys() & names:
            return original(*args, **kwargs)

        replaying = model_call.in_backward()
        # A replay is never tried twice, and the error that torch ends it with must not pass for ours.
        call = original if replaying else original.untracked

        def run(inputs: Any) -> Any:
            rest = dict(inputs)
            return call(*[rest.pop(name) for name in names], **rest)

        padded = padder.call(model, run, dict(zip(names, args, strict=True)) | kwargs, replaying)
        if padded is None:
            return original(*args, **kwargs)
        model_call.current.padded_shapes = tree.shapes((), padded.inputs)
        self._has_padded = True
        return padded.output

    def count_labels(self, original: Original, trainer: Any, args: Args, kwargs: Kwargs) -> Any:
        """Trainer sums each batch's labels on the device, which would compile one graph for every length."""
        if not self._has_padded:
            return original(*args, **kwargs)
        from mpsfix.shapes.axes import with_labels_padded

        batches = [with_labels_padded(batch) for batch in arguments.get(args, kwargs, 0, "batch_samples")]
        args, kwargs = arguments.replace(args, kwargs, 0, "batch_samples", batches)
        return original(*args, **kwargs)

    def _of(self, model: Any) -> Padder:
        if (padder := self._padders.get(model)) is None:
            from mpsfix.shapes.padder import Padder

            padder = self._padders[model] = Padder(model, self._site.settings.pad == "always", self._site.note)
        return padder

    def _collect(self, models: Sequence[Any]) -> dict[str, dict[str, int]] | None:
        known = {name: self._padders[module] for name, module in _named_modules(models) if module in self._padders}
        return {name: padder.first_lengths for name, padder in known.items()} or None

    def _restore(self, models: Sequence[Any], state: dict[str, dict[str, int]]) -> None:
        for name, module in _named_modules(models):
            if name in state:
                self._of(module).first_lengths = {axis: int(length) for axis, length in state[name].items()}


def _named_modules(models: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """By names that are the same with and without torch.compile."""
    for index, model in enumerate(models):
        for name, module in model.named_modules(prefix=str(index)):
            if "_orig_mod" not in module._modules:
                yield name.replace("._orig_mod", ""), module


def _stage(site: Site) -> Wrapper:
    stage: Wrapper = site.shared(_Padders).stage
    return stage


def _in_trainer(site: Site) -> None:
    padders: _Padders = site.shared(_Padders)
    padders.file.attach_to_trainer(site)
    if hasattr(site.module.Trainer, "_get_num_items_in_batch"):
        site.wrap("Trainer._get_num_items_in_batch", padders.count_labels)


def _in_accelerate(site: Site) -> None:
    site.shared(_Padders).file.attach_to_accelerator(site)


FIX = Fix(
    "padding",
    "rounds varying lengths up to a few, where that is proven to change nothing",
    (
        *model_call.parts("model_calls", model_call.Order.PADDING, _stage),
        Part("trainer", "transformers.trainer", _in_trainer, optional=True),
        Part("accelerate", "accelerate.accelerator", _in_accelerate, optional=True),
    ),
    reports=("huggingface/transformers#33717",),
)
