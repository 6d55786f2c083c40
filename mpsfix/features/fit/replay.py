"""Runs the entries of a tape again."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mpsfix import tree
from mpsfix.device import execution
from mpsfix.features.fit.tape import Buffer, Entry, Snapshot, View, layout_of


def entries_for(wanted: set[Buffer], entries: list[Entry], at_hand: Container[Buffer] = ()) -> list[Entry]:
    """Returns the entries that the wanted buffers depend on. A layer's last product is usually not among them."""
    needed, chosen = set(wanted), []
    for entry in reversed(entries):
        if not (needed.isdisjoint(entry.writes) and needed.isdisjoint(entry.makes.values())):
            needed.update([one for one in entry.reads if one not in at_hand] if at_hand else entry.reads)
            chosen.append(entry)
    return chosen[::-1]


def held_by(entries: Iterable[Entry]) -> list[Buffer]:
    return list({buffer: None for entry in entries for buffer in entry.reads if buffer.held is not None})


def replay(entries: list[Entry], views: list[View], at_hand: Mapping[Buffer, Tensor]) -> list[Tensor]:
    """Runs the entries, and returns the tensors of `views`. Each other buffer is freed after its last use.

    The program's modes do not see this work, since stock does not do it.
    """
    wanted = {view.buffer for view in views}
    last_use = {buffer: entry for entry in entries for buffer in (*entry.makes.values(), *entry.reads)}
    made = dict(at_hand)
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast(), execution.without_modes():
        for entry in entries:
            _run(entry, made)
            for buffer in (*entry.makes.values(), *entry.reads):
                if last_use[buffer] is entry and buffer not in wanted:
                    made.pop(buffer, None)
        return [_tensor_of(view, made) for view in views]


def view_into(base: Tensor, layout: tuple[Any, ...]) -> Tensor:
    dtype, shape, stride, offset = layout
    if base.dtype != dtype:
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, stride)
    return base if layout_of(base) == layout else base.as_strided(shape, stride, offset)


def _run(entry: Entry, made: dict[Buffer, Tensor]) -> None:
    args = [_with_tensors(value, made) for value in entry.args]
    kwargs = {name: _with_tensors(value, made) for name, value in entry.kwargs.items()}
    results = tree.tensors(entry.function(*args, **kwargs))
    for position, buffer in entry.makes.items():
        if results[position].stride() != buffer.strides:
            raise RuntimeError(
                f"{entry.function} returned a different memory layout when its layer was recomputed. Set "
                "MPSFIX_SKIP=fit."
            )
        made[buffer] = results[position]


def _with_tensors(value: object, made: dict[Buffer, Tensor]) -> object:
    if isinstance(value, View):
        return _tensor_of(value, made)
    if isinstance(value, Snapshot):
        return value.tensor
    return [_with_tensors(item, made) for item in value] if isinstance(value, list) else value


def _tensor_of(view: View, made: dict[Buffer, Tensor]) -> Tensor:
    return view_into(made[view.buffer] if view.buffer.held is None else view.buffer.held, view.layout)
