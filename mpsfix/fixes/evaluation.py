"""Trainer's evaluation and prediction, in bounded memory."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sized
from typing import TYPE_CHECKING, Any

from mpsfix import log, sizes, tree
from mpsfix.backend import mps, system
from mpsfix.errors import MpsfixError
from mpsfix.fixes.seams import arguments, probes
from mpsfix.patching.containment import Args, Kwargs, Original
from mpsfix.patching.fix import Fix, NotNeeded, Part
from mpsfix.patching.site import Site, replace

if TYPE_CHECKING:
    from mpsfix.predictions.pile import Pile

_SHARE_KEPT_IN_MEMORY = 0.02
_GROWTH_WORTH_A_RELEASE = 256 * sizes.MIB


class _Loop(threading.local):
    """The evaluation loop that this thread is in."""

    piles: list[Pile] | None = None
    batches: int | None = None


_loop = _Loop()


def _new_pile(site: Site, joined: bool, padding: int) -> Pile:
    from mpsfix.predictions.pile import Pile, Storage

    folder, budget = site.settings.spill_dir, site.settings.memory_limit or system.ram_bytes()
    if folder and system.is_in_ram(folder):
        log.once(
            "spill in RAM", f"MPSFIX_SPILL_DIR={folder} is in RAM, so it saves no memory. Name a folder on a disk."
        )
    pile = Pile(
        Storage(int(min(budget, system.ram_bytes()) * _SHARE_KEPT_IN_MEMORY), folder, _loop.batches), joined, padding
    )
    if _loop.piles is not None:
        _loop.piles.append(pile)
    return pile


def _added(site: Site, pile: Pile, batch: Any) -> bool:
    """False where stock code has to take over what the pile holds. Nothing gathered is ever dropped."""
    from mpsfix.predictions.pile import Irregular

    try:
        pile.add(batch)
    except Irregular as reason:
        site.note("irregular", f"some predictions were left to transformers, because {reason}")
    except MpsfixError:
        raise
    except Exception as error:
        site.fail(error)
    else:
        return True
    return False


def _gather_in_containers(site: Site) -> None:
    """From transformers 4.40. The pile stands in for the container's methods, so it stays even if the fix stops."""

    def take_over(container: Any) -> None:
        pile = _new_pile(site, container.do_nested_concat, container.padding_index)

        def hand_back() -> None:
            while undo:  # emptied, because a cycle through it would keep the files until the next collection
                undo.pop()()
            container.arrays = pile.arrays() if len(pile) else None

        def add(tensors: Any) -> None:
            if not _added(site, pile, tensors):
                hand_back()
                stock_add(container, tensors)

        def get_arrays() -> Any:
            hand_back()
            return container.arrays

        undo = [replace(container, "add", add), replace(container, "get_arrays", get_arrays)]

    def first_add(original: Original, container: Any, args: Args, kwargs: Kwargs) -> Any:
        tensors = arguments.get(args, kwargs, 0, "tensors")
        if _loop.piles is None or container.tensors is not None or container.arrays is not None:
            return original(*args, **kwargs)
        take_over(container)
        return container.add(tensors)

    stock_add = site.module.EvalLoopContainer.add
    site.wrap("EvalLoopContainer.add", first_add)


def _gather_in_locals(site: Site) -> None:
    """Before 4.40 the loop keeps what `nested_concat` returns, and ends with `nested_numpify`. It now keeps a pile."""
    from mpsfix.predictions.pile import Pile

    stock_concat, stock_numpify = site.module.nested_concat, site.module.nested_numpify

    def nested_concat(gathered: Any, batch: Any, padding_index: int = -100) -> Any:
        if (
            not isinstance(gathered, Pile)
            and _loop.piles is not None
            and site.is_on()
            and any(True for _ in tree.tensors(gathered))
        ):
            pile = _new_pile(site, True, padding_index)
            gathered = pile if _added(site, pile, gathered) else gathered
        if not isinstance(gathered, Pile):
            return stock_concat(gathered, batch, padding_index=padding_index)
        if _added(site, gathered, batch):
            return gathered
        return stock_concat(
            _as_tensors(gathered.arrays(), next(tree.tensors(batch)).device), batch, padding_index=padding_index
        )

    def nested_numpify(gathered: Any) -> Any:
        return gathered.arrays() if isinstance(gathered, Pile) else stock_numpify(gathered)

    site.replace(site.module, "nested_concat", nested_concat)
    site.replace(site.module, "nested_numpify", nested_numpify)


def _as_tensors(arrays: Any, device: Any) -> Any:
    import torch

    if isinstance(arrays, list | tuple):
        return type(arrays)(_as_tensors(item, device) for item in arrays)
    if hasattr(arrays, "items"):
        return type(arrays)({key: _as_tensors(item, device) for key, item in arrays.items()})
    return torch.from_numpy(arrays).to(device)


def _gather(site: Site) -> None:
    has_containers = hasattr(site.module, "EvalLoopContainer")
    (_gather_in_containers if has_containers else _gather_in_locals)(site)

    def evaluation_loop(original: Original, trainer: Any, args: Args, kwargs: Kwargs) -> Any:
        on_mps = trainer.args.device.type == "mps"
        if trainer.args.world_size > 1 or not (on_mps or site.settings.spill_dir):
            return original(*args, **kwargs)
        driver_before = mps.driver_bytes() if on_mps and trainer.is_in_train else None
        with contextlib.ExitStack() as undo:
            piles: list[Pile] = []
            undo.callback(replace(_loop, "piles", piles))
            undo.callback(replace(_loop, "batches", _count(arguments.get(args, kwargs, 0, "dataloader"))))
            # A notebook keeps the last traceback, and with it every pile.
            undo.callback(_close, piles)
            if not has_containers:  # a pile does this setting's work, and `nested_numpify` must come only at the end
                undo.callback(vars(trainer.args).update, eval_accumulation_steps=trainer.args.eval_accumulation_steps)
                vars(trainer.args)["eval_accumulation_steps"] = None
            result = original(*args, **kwargs)
        if driver_before is not None and mps.driver_bytes() > driver_before:
            mps.release_buffers()
        return result

    site.wrap("Trainer.evaluation_loop", evaluation_loop)


def _close(piles: list[Pile]) -> None:
    for pile in piles:
        pile.close()


def _count(dataloader: Sized) -> int | None:
    try:
        return len(dataloader)
    except TypeError:
        return None


def _concatenate_once(site: Site) -> None:
    container = getattr(site.module, "EvalLoopContainer", None)
    if container and "nested_concat" not in probes.words(container.add):
        raise NotNeeded("transformers concatenates once")
    site.shared(_gather)


def _release_when_asked(site: Site) -> None:
    """With either setting, stock empties the cache as it goes, but only CUDA's."""
    if "clear_device_cache" in probes.words(site.module.Trainer.evaluation_loop):
        raise NotNeeded("transformers empties the MPS cache during evaluation")
    driver_after_release: list[int] = []

    def on_prediction_step(original: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        settings = args[0]
        asked = settings.eval_accumulation_steps or getattr(settings, "batch_eval_metrics", False)
        if asked and settings.device.type == "mps":
            if not driver_after_release:
                driver_after_release.append(mps.driver_bytes())
            elif mps.driver_bytes() > driver_after_release[0] + _GROWTH_WORTH_A_RELEASE:
                mps.release_buffers()
                driver_after_release.clear()
        return original(*args, **kwargs)

    site.wrap("CallbackHandler.on_prediction_step", on_prediction_step)


FIX = Fix(
    "evaluation",
    "predictions leave the device at once, and go to disk when they are large",
    (
        Part("concatenation", "transformers.trainer", _concatenate_once, ("transformers-evaluation-concatenation",)),
        Part("spill", "transformers.trainer", lambda site: site.shared(_gather)),
        Part("release", "transformers.trainer", _release_when_asked, ("transformers-evaluation-cache-release",)),
    ),
    asked_for=lambda settings: settings.spill_dir is not None,
)
