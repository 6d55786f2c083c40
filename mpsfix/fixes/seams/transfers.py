"""The library functions that carry a batch to a device."""

from __future__ import annotations

from mpsfix.backend import mps
from mpsfix.patching.containment import Args, Kwargs

#: Module and method of each batch class whose `to` moves its tensors.
BATCH_METHODS = {
    "transformers.tokenization_utils_base": "BatchEncoding.to",
    "transformers.feature_extraction_utils": "BatchFeature.to",
}


def goes_to_mps(args: Args, kwargs: Kwargs) -> bool:
    """For the arguments of a `to`."""
    return mps.is_device(kwargs.get("device", args[0] if args else None))
