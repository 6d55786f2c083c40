"""What each torch release does on MPS, as read from its macOS wheel. A later release is treated as the newest here."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

#: Each pair is a first torch release and its count of graphs. A test keeps these equal to the simulated device's.
_GRAPHS_PER_LENGTH = (((2, 16), 12), ((2, 15), 15), ((2, 14), 22), ((2, 13), 24), ((2, 5), 29), ((0, 0), 79))


@dataclass(frozen=True)
class Release:
    version: tuple[int, int]
    #: Setting the generator's state restores its position. In older releases it rewinds the generator to its seed.
    restores_generator: bool
    #: torch.accelerator reports a peak and can free only the buffers, while torch.mps.empty_cache() also drops graphs.
    has_device_allocator: bool
    #: A non-blocking copy to MPS keeps its source alive.
    keeps_copy_source: bool
    #: Freed buffers merge, and torch.accelerator.memory_reserved() counts the heaps but not the graphs.
    merges_buffers: bool
    #: `sum` compiles a graph for each shape.
    compiles_sums: bool
    #: A backbone of nn.Linear and fused attention compiles graphs where no gradient is wanted.
    compiles_in_inference: bool
    #: A Llama's training step compiles this many graphs for one new length.
    graphs_per_length: int
    #: Attention without dropout keeps each layer's length² matrix until backward.
    keeps_attention_matrix: bool
    #: Attention ignores or refuses dropout where no gradient is wanted.
    breaks_attention_dropout: bool
    #: On every macOS, `mm` with a size or a stride over 32,768 sums in the operands' own type.
    mm_has_a_size_limit: bool
    #: On M1 and M2, `mm` takes a slow kernel that is right for sums of over 32,768 terms.
    has_kernel_for_long_sums: bool
    has_autocast: bool
    has_fused_adamw: bool
    #: Dropout is one kernel, which keeps a mask of bytes. In older releases the mask has the tensor's dtype.
    has_fused_dropout: bool
    #: `rms_norm` is one kernel where no gradient is wanted.
    has_fused_rms_norm: bool
    #: torch can say which hooks on saved tensors are in force.
    shows_saved_tensor_hooks: bool
    #: vmap can lose the class of a tensor subclass, and then crashes on one that has no memory.
    vmap_loses_subclasses: bool

    def fuses_attention(self, query_size: int, value_size: int) -> bool:
        """Returns whether inference with these head sizes has a fused kernel, which builds no score matrix."""
        is_usual = query_size == value_size and query_size in (32, 64, 72, 80, 96, 128, 256)
        return self.version >= ((2, 13) if is_usual else (2, 16))


@functools.cache
def named(text: str) -> Release:
    major, minor = map(int, re.findall(r"\d+", text)[:2])
    version = major, minor
    return Release(
        version,
        restores_generator=version >= (2, 5),
        has_device_allocator=version >= (2, 13),
        keeps_copy_source=version >= (2, 13),
        merges_buffers=version >= (2, 14),
        compiles_sums=version < (2, 13),
        compiles_in_inference=version < (2, 14),
        graphs_per_length=next(count for first, count in _GRAPHS_PER_LENGTH if version >= first),
        keeps_attention_matrix=version < (2, 16),
        breaks_attention_dropout=(2, 12) <= version < (2, 16),
        mm_has_a_size_limit=(2, 3) <= version < (2, 5),
        has_kernel_for_long_sums=version >= (2, 14),
        has_autocast=version >= (2, 5),
        has_fused_adamw=version >= (2, 5),
        has_fused_dropout=version >= (2, 15),
        has_fused_rms_norm=version >= (2, 8),
        shows_saved_tensor_hooks=version >= (2, 8),
        vmap_loses_subclasses=version < (2, 3),
    )
