"""Trainer's evaluation and prediction, in bounded memory."""

from __future__ import annotations

import contextlib
import operator
import threading
from types import ModuleType
from typing import Any

import torch

from mpsfix import log, sizes, tree
from mpsfix.device import mps, system
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch
from mpsfix.patching.wrapped import replace
from mpsfix.repairs.evaluation.buffer import Irregular, PredictionBuffer, Storage

_SHARE_KEPT_IN_MEMORY = 0.02
_GROWTH_WORTH_A_RELEASE = 256 * sizes.MIB


class _Loop(threading.local):
    """Holds the state of the evaluation loop that this thread is in."""

    buffers: list[PredictionBuffer] | None = None
    batches: int | None = None


class Evaluation(Fix):
    patches_depend_on = ("spill_dir",)

    def set_up(self) -> None:
        self._loop = _Loop()
        self._has_containers = True
        self._driver_after_release: int | None = None

    def runs_without_mps(self) -> bool:
        return self.settings.spill_dir is not None

    @patch("transformers.trainer", diffs=("transformers-evaluation-concatenation",))
    def gather_in_buffers(self, module: ModuleType) -> None:
        self._has_containers = hasattr(module, "EvalLoopContainer")  # The class exists from transformers 4.40.
        if self._has_containers:
            self.patcher.wrap(module, "EvalLoopContainer.add", self._first_add)
        else:
            self._gather_in_locals(module)

    @patch("transformers.trainer")
    def follow_the_loop(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Trainer.evaluation_loop", self._evaluation_loop)

    @patch("transformers.trainer", diffs=("transformers-evaluation-cache-release",))
    def release_when_asked(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "CallbackHandler.on_prediction_step", self._on_prediction_step)

    def _evaluation_loop(self, call: Call) -> object:
        trainer = call.instance
        on_mps = trainer.args.device.type == "mps"
        if trainer.args.world_size > 1 or not (on_mps or self.settings.spill_dir):
            return call.proceed()
        driver_before = mps.driver_bytes() if on_mps and trainer.is_in_train else None
        buffers: list[PredictionBuffer] = []
        with self.patcher.postponing_undo(), contextlib.ExitStack() as undo:
            undo.callback(replace(self._loop, "buffers", buffers))
            undo.callback(replace(self._loop, "batches", operator.length_hint(call.get("dataloader")) or None))
            # A notebook keeps the last traceback, and with it every buffer.
            undo.callback(_close, buffers)
            # A buffer already moves batches to the CPU. `eval_accumulation_steps` would close it in the middle of the
            # loop, so that setting is turned off.
            if not self._has_containers:
                undo.callback(vars(trainer.args).update, eval_accumulation_steps=trainer.args.eval_accumulation_steps)
                vars(trainer.args)["eval_accumulation_steps"] = None
            result = call.proceed()
        if driver_before is not None and mps.driver_bytes() > driver_before:
            mps.release_buffers()
        return result

    def _on_prediction_step(self, call: Call) -> object:
        """Empties the MPS cache under `eval_accumulation_steps` or `batch_eval_metrics`, as stock does for CUDA."""
        arguments = call.get("args")
        asked = arguments.eval_accumulation_steps or getattr(arguments, "batch_eval_metrics", False)
        if asked and arguments.device.type == "mps":
            if self._driver_after_release is None:
                self._driver_after_release = mps.driver_bytes()
            elif mps.driver_bytes() > self._driver_after_release + _GROWTH_WORTH_A_RELEASE:
                mps.release_buffers()
                self._driver_after_release = None
        return call.proceed()

    def _first_add(self, call: Call) -> object:
        """Replaces the container's methods with a buffer's, so that gathering goes on even if the fix is turned off."""
        container, stock_add = call.instance, call.function
        if self._loop.buffers is None or container.tensors is not None or container.arrays is not None:
            return call.proceed()
        buffer = self._new_buffer(container.do_nested_concat, container.padding_index)

        def get_arrays() -> object:
            # The list is emptied, since a reference cycle through it would keep the files open until the next garbage
            # collection.
            while undo:
                undo.pop()()
            container.arrays = buffer.arrays() if len(buffer) else None
            return container.arrays

        def add(tensors: object) -> None:
            if not self._added(buffer, tensors):
                get_arrays()
                stock_add(tensors)

        undo = [replace(container, "add", add), replace(container, "get_arrays", get_arrays)]
        return container.add(call.get("tensors"))

    def _gather_in_locals(self, module: ModuleType) -> None:
        """Makes `nested_concat` return a buffer, and `nested_numpify` turn it into arrays at the end of the loop."""
        stock_concat, stock_numpify = module.nested_concat, module.nested_numpify

        def nested_concat(gathered: Any, batch: object, padding_index: int = -100) -> object:
            if self._loop.buffers is not None and self.is_on() and tree.tensors(gathered):
                buffer = self._new_buffer(True, padding_index)
                gathered = buffer if self._added(buffer, gathered) else gathered
            if isinstance(gathered, PredictionBuffer):
                if self._added(gathered, batch):
                    return gathered
                device = tree.tensors(batch)[0].device
                gathered = tree.map_leaves(gathered.arrays(), lambda _, array: torch.from_numpy(array).to(device))
            return stock_concat(gathered, batch, padding_index=padding_index)

        def nested_numpify(gathered: object) -> object:
            return gathered.arrays() if isinstance(gathered, PredictionBuffer) else stock_numpify(gathered)

        self.patcher.replace(module, "nested_concat", nested_concat)
        self.patcher.replace(module, "nested_numpify", nested_numpify)

    def _new_buffer(self, joined: bool, padding: int) -> PredictionBuffer:
        folder, ram = self.settings.spill_dir, system.ram_bytes()
        if folder and system.is_in_ram(folder):
            log.once(
                "spill in RAM", f"MPSFIX_SPILL_DIR={folder} is in RAM, so it saves no memory. Name a folder on a disk."
            )
        threshold = int(min(self.settings.memory_limit or ram, ram) * _SHARE_KEPT_IN_MEMORY)
        buffer = PredictionBuffer(Storage(threshold, folder, self._loop.batches), joined, padding)
        if self._loop.buffers is not None:
            self._loop.buffers.append(buffer)
        return buffer

    def _added(self, buffer: PredictionBuffer, batch: object) -> bool:
        """Adds the batch. Returns False if it cannot, and the caller then hands the buffer's contents to stock code."""
        with self.contained():
            try:
                buffer.add(batch)
                return True
            except Irregular as reason:
                self.note("irregular", f"some predictions were gathered in memory as usual, because {reason}")
        return False


def _close(buffers: list[PredictionBuffer]) -> None:
    for buffer in buffers:
        buffer.close()
