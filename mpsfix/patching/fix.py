"""The record of a fix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpsfix.settings import Settings

if TYPE_CHECKING:
    from mpsfix.patching.site import Site


class NotNeeded(Exception):
    """Raised by a part's `install`, with the reason, when this release or these settings need no patch."""


@dataclass(frozen=True)
class Part:
    """One patch. Several parts may share a name when they repair one bug."""

    name: str
    #: The part is installed once this module is imported; None installs it at once, MPS or not.
    module: str | None
    install: Callable[[Site], None]
    #: The files under patches/ that repair the same bug upstream.
    diffs: tuple[str, ...] = ()
    #: Most programs never import the module, so the fix is not waiting for it.
    optional: bool = False


@dataclass(frozen=True)
class Fix:
    name: str
    purpose: str
    parts: tuple[Part, ...]
    #: Public reports that it answers, such as "huggingface/transformers#33717".
    reports: tuple[str, ...] = ()
    #: Whether these settings ask for the fix on a machine without MPS.
    asked_for: Callable[[Settings], bool] = lambda settings: False
