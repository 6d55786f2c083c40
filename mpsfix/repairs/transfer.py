"""Helpers for the fixes that patch the `to` method of transformers' batch classes."""

from __future__ import annotations

from types import ModuleType

from mpsfix.device import mps
from mpsfix.patching.call import Call

TOKENIZER_BATCHES = "transformers.tokenization_utils_base"
PROCESSOR_BATCHES = "transformers.feature_extraction_utils"


def batch_class(module: ModuleType) -> type:
    """Returns the module's batch class, whose `to` moves its tensors."""
    found: type = module.BatchEncoding if module.__name__ == TOKENIZER_BATCHES else module.BatchFeature
    return found


def goes_to_mps(call: Call) -> bool:
    """Returns whether this call of a batch's `to` names MPS."""
    return mps.is_device(call.kwargs.get("device", call.args[0] if call.args else None))
