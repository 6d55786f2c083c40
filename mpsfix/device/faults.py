"""The silently wrong results that people have reported from Metal's kernels. See docs/development/metal-faults.md."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass

from mpsfix.device import mps, system

_OLDEST = (0, 0)
_FROM_M5 = r"Apple (M[5-9]|M\d\d|A19|A[2-9]\d)"


@dataclass(frozen=True)
class Fault:
    name: str
    effect: str
    #: This is the number of the fault's public report, in the repository pytorch/pytorch.
    report: int
    #: This is the first torch release with the fault or, if that is unknown, the oldest that could have it.
    first: tuple[int, int]
    #: This is the first torch release without the fault, or None if none is known.
    ended_in: tuple[int, int] | None
    #: This names the fix that repairs the fault, if one does.
    fix: str | None = None
    #: The name of an affected chip matches this pattern. The empty pattern matches every chip.
    chips: str = ""

    def is_in_this_release(self) -> bool:
        version = mps.release().version
        return self.first <= version and (self.ended_in is None or version < self.ended_in)

    def is_on_this_chip(self) -> bool:
        chip = getattr(sys.modules.get("torch._C"), "_mps_simulated_chip", None) or system.chip()
        return re.match(self.chips, chip or "") is not None


# fmt: off
FAULTS = (
    Fault("causal_attention", "Causal attention in half precision sees up to three tokens ahead",
          195910, (2, 5), (2, 13), "metal"),
    Fault("long_decoding", "Decoding in half precision is wrong from 1,024 keys",
          174861, (2, 8), (2, 11), "metal"),
    Fault("fused_adam", "Fused Adam and AdamW ignore a gradient scaler's scale and overflows",
          186360, (2, 4), (2, 13), "metal"),
    Fault("half_linear", "A linear layer in half precision is wrong for some inputs of three dimensions",
          181936, _OLDEST, (2, 13), "metal", _FROM_M5),
    Fault("multinomial", "Sampling now and then picks a token of probability 0",
          192577, (2, 12), (2, 14), "metal"),
    Fault("ignored_addend", "baddbmm with beta=0 passes on NaN from the tensor that it should ignore",
          187521, _OLDEST, (2, 14), "metal"),
    Fault("layer_norm", "Layer norm's weight and bias get wrong gradients where its input wants none",
          183825, _OLDEST, (2, 13), "metal"),
    Fault("batch_norm", "Batch norm's gradients are wrong for a channels-last input",
          175189, _OLDEST, (2, 14), "metal"),
    Fault("long_products", "A matrix product can be wrong if its inner dimension is 32,767 or more",
          193487, _OLDEST, None, "products", r"Apple M[12]\b"),
    Fault("permuted_queries", "Attention can be wrong for a few queries that are not contiguous",
          181133, (2, 8), (2, 12)),
    Fault("large_embedding", "An embedding of over 2^31 numbers returns rows of zeros",
          188756, _OLDEST, (2, 14)),
    Fault("strided_convolution", "conv2d is wrong with a weight that is not contiguous",
          192212, (2, 13), (2, 14)),
    Fault("video_padding", "Padding five dimensions is wrong with frames of 65,536 numbers or more",
          194922, (2, 13), None),
    Fault("large_linear_batch", "A linear layer with a bias is wrong for a batch of over 65,536 sequences",
          189495, (2, 12), (2, 14), chips=_FROM_M5),
    Fault("large_bmm", "bmm is wrong with over 2^32 results",
          197636, (2, 14), None),
    Fault("virtual_linear", "A linear layer with a bias is wrong in a virtual machine under macOS 26",
          192934, (2, 13), None, chips=r".*Virtual"),
)
# fmt: on


def present() -> list[Fault]:
    """Returns the faults of this torch release on this chip."""
    return [fault for fault in FAULTS if fault.is_in_this_release() and fault.is_on_this_chip()]
