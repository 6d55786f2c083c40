"""Keeps a fix's state in a small file of its own inside each checkpoint, where stock code never looks."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from torch import nn

from mpsfix import log
from mpsfix.device import mps
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix


class CheckpointFileFix(Fix):
    file_name: ClassVar[str]
    #: The version that is written. Every earlier one is read.
    file_version: ClassVar[int]

    def state_to_save(self, models: Sequence[nn.Module]) -> object:
        """Returns the state to write as JSON, or None to write no file."""
        raise NotImplementedError

    def restore_state(self, models: Sequence[nn.Module], state: Any, version: int) -> None:
        raise NotImplementedError

    def keep_file_with_trainer(self, module: ModuleType) -> None:
        if hasattr(module.Trainer, "_save_rng_state"):
            self.patcher.wrap(module, "Trainer._save_rng_state", self._save_rng_state)
        else:
            self.patcher.wrap(module, "Trainer._save_checkpoint", self._save_checkpoint)
        self.patcher.wrap(module, "Trainer._load_rng_state", self._load_rng_state)

    def keep_file_with_accelerator(self, module: ModuleType, write: bool = True) -> None:
        if write:
            self.patcher.wrap(module, "Accelerator.save_state", self._save_state)
        # Only this function knows which folder `Accelerator.load_state` has chosen.
        self.patcher.wrap(module, "load_accelerator_state", self._load_state)

    def _save_rng_state(self, call: Call) -> None:
        call.proceed()
        self._write(call.get("output_dir"), [call.instance.model])

    def _save_checkpoint(self, call: Call) -> None:
        call.proceed()
        trainer = call.instance
        run = trainer._get_output_dir(call.get("trial"))
        self._write(Path(run, f"checkpoint-{trainer.state.global_step}"), [trainer.model])

    def _load_rng_state(self, call: Call) -> None:
        call.proceed()
        if (checkpoint := call.get("checkpoint")) is not None:
            self._read(checkpoint, [call.instance.model])

    def _save_state(self, call: Call) -> object:
        folder = call.proceed()
        self._write(folder, call.instance._models)
        return folder

    def _load_state(self, call: Call) -> object:
        result = call.proceed()
        self._read(call.get("input_dir"), call.get("models"))
        return result

    def _write(self, folder: str | Path, models: Sequence[nn.Module]) -> None:
        path = Path(folder, self.file_name)
        if (state := self.state_to_save(models)) is None:
            path.unlink(missing_ok=True)
        elif path.parent.is_dir():
            path.write_text(json.dumps({"version": self.file_version, "state": state}))

    def _read(self, folder: str | Path, models: Sequence[nn.Module]) -> None:
        path = Path(folder, self.file_name)
        if not path.exists():
            return
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["version"]) not in range(1, self.file_version + 1):
                raise ValueError(f"it has format version {version}, and this mpsfix reads up to {self.file_version}")
            self.restore_state(models, stored["state"], version)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            if mps.is_device_error(error):
                raise
            log.once(str(path), f"{path} cannot be used ({error}). The run resumes, with other dropout masks.")
