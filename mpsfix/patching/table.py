"""A row of the table of fixes."""

from __future__ import annotations

from typing import NamedTuple

#: Given in place of a module's name, this means: wait for no import, and do not ask whether there is an MPS device.
AT_ONCE = "mpsfix"


class FixSpec(NamedTuple):
    name: str
    #: The fix's class, as "module:Class" within the package.
    location: str
    purpose: str
    #: The fix's module is loaded after the module named here, and so may import that at its top.
    loads_after: str = "torch"
    oldest_torch: tuple[int, int] | None = None
    #: A fix that only serves others appears neither in `status()` nor in MPSFIX_SKIP.
    is_listed: bool = True
