"""One call of a head, and the tensors derived from it that have no memory yet."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mpsfix.features.loss.graph import Shortcut
from mpsfix.features.loss.operands import HeadOperands, PointwiseStep, apply_steps, without_autocast
from mpsfix.features.loss.report import CallReport

#: At most this many parts of the logits are computed separately, since each part reads the whole head.
_MOST_SCANS = 8
#: Up to this share of the positions may be read by themselves.
_LARGEST_SHARE_READ = 1 / 16


class ViewLayout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> ViewLayout:
        return ViewLayout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass(eq=False)
class LazyBuffer:
    """The memory that a tensor and its views would share: contiguous rows, each of the whole vocabulary."""

    #: For each of the buffer's rows, this gives the row of the hidden states behind it. It is on the CPU.
    rows: Tensor
    steps: tuple[PointwiseStep, ...]
    #: This is the function that computes the buffer, and later its result. The function keeps its input buffer alive.
    content: Callable[[], Tensor] | Tensor
    #: Whether a log-softmax follows the steps.
    normalized: bool = False
    #: These are the few rows that have last been read by themselves, and their values.
    latest: tuple[Tensor, Tensor] | None = None

    def view(self, layout: ViewLayout) -> Tensor:
        assert isinstance(self.content, Tensor)
        return self.content.as_strided(*layout)

    def values_from(self, product: Tensor) -> Tensor:
        """Turns some rows of the head's product into this buffer's values. It may overwrite them."""
        tile = apply_steps(self.steps, product)[0]
        return tile.log_softmax(-1) if self.normalized else tile


class BestWords:
    """The `argmax` of the rows that have been computed so far, so that a loss and an accuracy share one product."""

    def __init__(self, steps: tuple[PointwiseStep, ...], rows: int, device: torch.device) -> None:
        self.steps = steps
        self.known = torch.zeros(rows, dtype=torch.bool, device="cpu")
        self.words = torch.zeros(rows, dtype=torch.int64, device=device)

    def add(self, rows: Tensor, words: Tensor) -> None:
        """Makes new tensors, since a later reader may be outside inference mode, where a write in place would raise."""
        self.known = self.known.index_fill(0, rows, True)
        self.words = self.words.index_put((rows.to(words.device),), words)


class Source:
    def __init__(self, projection: HeadOperands, shortcut: Shortcut, report: CallReport) -> None:
        #: This is None once the logits are built.
        self.projection: HeadOperands | None = projection
        self.vocabulary = len(projection.weight)
        self.shortcut, self.report, self.device = shortcut, report, projection.hidden.device
        self.inference = torch.is_inference_mode_enabled()
        self.lock = threading.RLock()
        self._buffers: list[weakref.ref[LazyBuffer]] = []
        self._current_weight: Callable[[], Tensor | None] = lambda: None
        #: This counts the bytes of the copied operands, or of the product, which the model itself would not hold.
        self._own_bytes = 0
        self._rows_computed = self._scans = 0
        self._best: BestWords | None = None
        #: These rows, on the CPU, have been read by themselves, and this is their part of the product.
        self._read: tuple[Tensor, Tensor] | None = None

    @property
    def holds_product_and_head(self) -> bool:
        return self.projection is not None and self.projection.product is not None and any(self.shortcut.wanted)

    @property
    def copied_bytes(self) -> int:
        """The size of the operands that `protect` has copied."""
        return self._own_bytes if self.projection is not None and self.projection.product is None else 0

    def outweighs(self, size: int) -> bool:
        """Whether logits of this many bytes would take clearly less memory than this source holds.

        The margin keeps logits that are only shifted by one position from counting as smaller.
        """
        return size < 0.875 * self._own_bytes

    def is_product(self, buffer: LazyBuffer) -> bool:
        """Whether it is the head's own result, and not one made from that."""
        return buffer.content == self.take_product

    def has_room_for(self, tile: int, other_bytes: int, buffer: LazyBuffer, dtype: torch.dtype) -> bool:
        """Whether computing a buffer in tiles of this many entries takes less than stock, which builds it whole."""
        assert self.projection is not None
        per_entry, whole = self.projection.hidden.element_size(), len(self.projection.hidden) * self.vocabulary
        stock, ours = whole * per_entry, self._own_bytes + tile * per_entry + other_bytes
        if not self.is_product(buffer):
            stock += len(buffer.rows) * self.vocabulary * dtype.itemsize
            ours += tile * dtype.itemsize * (1 + buffer.normalized)
        return ours < stock

    def may_compute(self, rows: int) -> bool:
        """Counts a part of the logits that a reader wants, and returns whether to compute it separately.

        Once the parts have cost as much as all the logits, it is cheaper to build those.
        """
        assert self.projection is not None
        self._rows_computed, self._scans = self._rows_computed + rows, self._scans + 1
        is_cheap = self._rows_computed <= len(self.projection.hidden) and self._scans <= _MOST_SCANS
        return is_cheap or self.projection.product is not None

    def compute(self, buffer: LazyBuffer, rows: Tensor) -> Tensor:
        """Computes a buffer's values for some rows of the hidden states."""
        assert self.projection is not None
        with without_autocast():
            return buffer.values_from(self.projection.logits(rows))

    def compute_few(self, buffer: LazyBuffer, rows: Tensor) -> Tensor | None:
        """Returns a buffer's values for rows that the program reads directly, or None if they are too many.

        Products of different shapes round differently, and a program may compare two reads of one logit. So each row
        is multiplied only once.
        """
        assert self.projection is not None
        known, product = self._read or (rows[:0], None)
        new = torch.unique(rows[~torch.isin(rows, known)])
        if max(len(rows), len(known) + len(new)) > _LARGEST_SHARE_READ * len(self.projection.hidden):
            return None
        with without_autocast():
            if product is None or len(new):
                if not self.may_compute(len(new)):
                    return None
                added = self.projection.logits(new.to(self.device))
                known, product = torch.cat([known, new]), added if product is None else torch.cat([product, added])
                self._read = known, product
            ordered, order = known.sort()
            return buffer.values_from(product[order[torch.searchsorted(ordered, rows.contiguous())].to(self.device)])

    def _whole_product(self) -> Tensor:
        """The rows that have been read keep the values that the program saw."""
        assert self.projection is not None
        product = self.projection.logits()
        if self._read is not None:
            product[self._read[0].to(self.device)] = self._read[1]
            self._read = None
        return product

    def best_words(self, buffer: LazyBuffer) -> BestWords | None:
        """Returns the shared `argmax`, or None if this buffer may rank words differently from the first that asked."""
        assert self.projection is not None
        steps = tuple(step for step in buffer.steps if step.kind != "cast" or step.dtype != torch.float32)
        self._best = self._best or BestWords(steps, len(self.projection.hidden), self.device)
        return self._best if list(map(id, steps)) == list(map(id, self._best.steps)) and not buffer.normalized else None

    def add(self, buffer: LazyBuffer) -> LazyBuffer:
        self._buffers.append(weakref.ref(buffer))
        return buffer

    def multiply(self, reason: str) -> None:
        """Computes the head's product now. The loss still works in chunks, and later operations still wait."""
        assert self.projection is not None
        self.report.building(reason, any(self.shortcut.wanted))
        with without_autocast():
            product = self._whole_product()
        self.projection, self._own_bytes = replace(self.projection, product=product), product.nbytes
        # Only the operands' shapes are needed now, and the program may delete the model.
        if not any(self.shortcut.wanted):
            blank = self.projection.hidden.new_empty((1, 0))
            hidden, weight = blank.expand(len(self.projection.hidden), 0), blank.expand(self.vocabulary, 0)
            self.projection = HeadOperands(hidden, weight, None, self.projection.product)

    def protect(self, current_weight: Callable[[], Tensor | None]) -> None:
        """Copies the operands, before code runs that may change them.

        Only a copy is safe: torch gives no notice before a write, and none at all of one through `.data`.
        """
        with self.lock:
            if self.projection is not None and self.projection.product is None:
                with torch.inference_mode(self.inference), torch.no_grad():
                    self.projection = self.projection.cast(copy=True)
                self._current_weight = current_weight
                self._own_bytes = self.projection.weight.nbytes + self.projection.hidden.nbytes
                self.report.copied(self.projection.weight.nbytes)

    def build(self, reason: str) -> None:
        """Computes every buffer that is still in use, in the program's order. Stock would hold just these.

        Building all at once means that none is later computed from one that the program has overwritten.
        """
        with self.lock:
            if not self._buffers:
                return
            self.report.usage.reads = True
            self.report.building(reason, any(self.shortcut.wanted))
            with torch.inference_mode(self.inference), torch.no_grad(), without_autocast():
                while self._buffers:
                    buffer = self._buffers[0]()
                    if buffer is not None and not isinstance(buffer.content, Tensor):
                        buffer.latest = None
                        buffer.content = buffer.content().contiguous()
                    # The buffer is removed only now, so that a build that ran out of memory can be retried.
                    del self._buffers[0]

    def take_product(self) -> Tensor:
        """Computes the first buffer, which is the head's product, and releases the operands."""
        self._drop_needless_copy()
        product, self.projection = self._whole_product(), None
        return product

    def _drop_needless_copy(self) -> None:
        """Frees the copy of an unchanged head, since the logits and the copy together would exceed stock's memory."""
        current = self._current_weight()
        if current is None or self.projection is None:
            return
        copy = self.projection.weight
        alike = (current.device, current.dtype, current.shape) == (copy.device, copy.dtype, copy.shape)
        if alike and torch.equal(current, copy):
            self.projection = replace(self.projection, weight=current.detach())
