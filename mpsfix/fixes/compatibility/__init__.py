"""The fixes that let a script written for CUDA, or for the CPU, run on a Mac."""

from mpsfix.patching.fix import Fix

COMPATIBILITY_FIXES: tuple[type[Fix], ...] = ()
