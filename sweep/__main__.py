"""Checks which backbones of the installed transformers can be padded, and writes the list for that release."""

from __future__ import annotations

import argparse
import sys
import warnings

import transformers

import mpsfix
from mpsfix.integrations.transformers import checked_backbones
from mpsfix.integrations.transformers.checked_backbones import Checked
from mpsfix.patching import probes
from sweep import family, tiny_models


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama (default: all)")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the list claims too much")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take each Nth family")
    options = parser.parse_args()
    families = tiny_models.families()
    if unknown := set(options.families) - families.keys():
        parser.error(f"there is no family {min(unknown)!r}; use model types such as llama or bert")
    if options.every < 1:
        parser.error("--every takes a number from 1")

    mpsfix.disable()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    version = probes.version_of("transformers")
    listed = dict(checked_backbones.for_release(version))
    verdicts: dict[str, Checked | None] = {}
    for name in (options.families or list(families))[:: options.every]:
        found = family.check(families[name])
        print(name, *(f"{backbone}: {_word(checked)}" for backbone, checked in found.items()), sep="  ", flush=True)
        # A backbone that families share must pass in each.
        verdicts |= {backbone: checked and verdicts.get(backbone, checked) for backbone, checked in found.items()}

    if options.check:
        wrong = [name for name in verdicts.keys() & listed.keys() if _claims_too_much(listed[name], verdicts[name])]
        print(f"The list claims too much for: {', '.join(sorted(wrong))}" if wrong else "The list holds.")
        return int(bool(wrong))
    path = checked_backbones.path_for(version)
    is_partial = bool(options.families) or options.every > 1
    merged = (listed if is_partial and path.exists() else {}) | verdicts
    checked_backbones.write(path, {name: checked for name, checked in merged.items() if checked})
    return 0


def _word(checked: Checked | None) -> str:
    return "changed" if checked is None else "causal" if checked.causal else "masked"


def _claims_too_much(listed: Checked, found: Checked | None) -> bool:
    return (
        found is None
        or found.causal != listed.causal
        or not listed.features <= found.features
        or not set(found.unsafe_options) <= set(listed.unsafe_options)
    )


if __name__ == "__main__":
    sys.exit(main())
