"""Adds advice to an error, at the first place where it passes mpsfix. Its type and text stay as they are."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from mpsfix import log
from mpsfix.fixes.seams import model_call
from mpsfix.patching.containment import Args, Kwargs, Original, Wrapper
from mpsfix.patching.fix import Part
from mpsfix.patching.site import Site

Explain = Callable[[BaseException], str | None]


def add(error: BaseException, advice: str | None) -> None:
    if advice is None or any(str(note).startswith("mpsfix:") for note in getattr(error, "__notes__", ())):
        return
    if hasattr(error, "add_note"):
        error.add_note(f"mpsfix: {advice}")
    else:  # Python 3.10 prints no notes
        log.once(advice.partition("\n")[0], advice)


def annotating(explain: Explain) -> Wrapper:
    def wrapper(original: Original, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            add(error, explain(error))
            raise

    return wrapper


def parts(name: str, make_explain: Callable[[Site], Explain]) -> tuple[Part, ...]:
    """Covers model calls, backward passes, Trainer, and whatever reaches the top of a script or notebook cell."""

    def stage(site: Site) -> Wrapper:
        return annotating(site.shared(make_explain))

    def around(*paths: str) -> Callable[[Site], None]:
        def install(site: Site) -> None:
            for path in paths:
                if hasattr(site.module, path.partition(".")[0]):
                    site.wrap(path, stage(site))

        return install

    def before_display(site: Site, find_error: Callable[[Args], BaseException | None]) -> Wrapper:
        def wrapper(original: Original, instance: Any, args: Args, kwargs: Kwargs) -> Any:
            if (error := find_error(args)) is not None:
                add(error, site.shared(make_explain)(error))
            return original(*args, **kwargs)

        return wrapper

    def at_exit(site: Site) -> None:
        site.wrap("excepthook", before_display(site, lambda args: args[1]), root=sys)
        if shell := sys.modules.get("IPython.core.interactiveshell"):
            site.wrap("InteractiveShell.showtraceback", before_display(site, lambda _: sys.exc_info()[1]), root=shell)

    return (
        *model_call.parts(name, model_call.Order.ERROR_NOTES, stage, around_generate=True),
        Part(name, "torch.mps", at_exit),
        Part(name, "torch.autograd", around("_engine_run_backward")),
        Part(name, "transformers.trainer", around("Trainer.train", "Trainer.evaluation_loop"), optional=True),
    )
