"""Trainer does not ask for pinned memory, which torch refuses with a warning wherever there is MPS."""

from __future__ import annotations

from typing import Any

from mpsfix.fixes.seams import probes
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site

_WORDS_IN_A_CONDITION = 4


def _without_pinning(original: Original, arguments: Any, args: Args, kwargs: Kwargs) -> Any:
    result = original(*args, **kwargs)
    vars(arguments)["dataloader_pin_memory"] = False  # one release freezes its arguments
    return result


def _install(site: Site) -> None:
    words = probes.words(site.module.TrainingArguments.__post_init__)
    for index, word in enumerate(words):
        if word == "dataloader_pin_memory" and "is_torch_mps_available" in words[index - _WORDS_IN_A_CONDITION : index]:
            raise NotNeeded("transformers turns pinning off on MPS")
    site.wrap("TrainingArguments.__post_init__", _without_pinning)


FIX = Fix(
    "pin_memory",
    "no warning about pinned memory that nobody asked for",
    (Part("arguments", "transformers.training_args", _install, ("transformers-pin-memory",)),),
)
