"""Keeps a fix's state in a small file of its own inside each checkpoint, where stock code never looks."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpsfix import log
from mpsfix.fixes.seams import arguments
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.site import Site

FORMAT_VERSION = 1


@dataclass(frozen=True)
class CheckpointFile:
    name: str
    #: Both get the run's models. A state of None is not written.
    collect: Callable[[Sequence[Any]], object]
    restore: Callable[[Sequence[Any], Any], None]

    def attach_to_trainer(self, site: Site) -> None:
        def save_rng_state(original: Original, trainer: Any, args: Args, kwargs: Kwargs) -> None:
            original(*args, **kwargs)
            self._write(arguments.get(args, kwargs, 0, "output_dir"), [trainer.model])

        def save_checkpoint(original: Original, trainer: Any, args: Args, kwargs: Kwargs) -> None:
            original(*args, **kwargs)
            run = trainer._get_output_dir(arguments.get(args, kwargs, 1, "trial"))
            self._write(Path(run, f"checkpoint-{trainer.state.global_step}"), [trainer.model])

        if hasattr(site.module.Trainer, "_save_rng_state"):
            site.wrap("Trainer._save_rng_state", save_rng_state)
        else:
            site.wrap("Trainer._save_checkpoint", save_checkpoint)
        self.load_with_trainer(site)

    def load_with_trainer(self, site: Site) -> None:
        def load_rng_state(original: Original, trainer: Any, args: Args, kwargs: Kwargs) -> None:
            original(*args, **kwargs)
            if (checkpoint := arguments.get(args, kwargs, 0, "checkpoint")) is not None:
                self._read(checkpoint, [trainer.model])

        site.wrap("Trainer._load_rng_state", load_rng_state)

    def attach_to_accelerator(self, site: Site) -> None:
        def save_state(original: Original, accelerator: Any, args: Args, kwargs: Kwargs) -> Any:
            folder = original(*args, **kwargs)
            self._write(folder, accelerator._models)
            return folder

        site.wrap("Accelerator.save_state", save_state)
        self.load_with_accelerator(site)

    def load_with_accelerator(self, site: Site) -> None:
        def load_state(original: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
            result = original(*args, **kwargs)
            self._read(arguments.get(args, kwargs, 0, "input_dir"), arguments.get(args, kwargs, 1, "models"))
            return result

        # Only this function knows which folder `Accelerator.load_state` has chosen.
        site.wrap("load_accelerator_state", load_state)

    def _write(self, folder: str | Path, models: Sequence[Any]) -> None:
        path = Path(folder, self.name)
        if (state := self.collect(models)) is None:
            path.unlink(missing_ok=True)
        elif path.parent.is_dir():
            path.write_text(json.dumps({"version": FORMAT_VERSION, "state": state}))

    def _read(self, folder: str | Path, models: Sequence[Any]) -> None:
        path = Path(folder, self.name)
        if not path.exists():
            return
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != FORMAT_VERSION:
                raise ValueError(f"it has format version {stored['version']}, and this mpsfix reads {FORMAT_VERSION}")
            self.restore(models, stored["state"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            log.once(str(path), f"{path} cannot be used ({error}). The run resumes, with other dropout masks.")
