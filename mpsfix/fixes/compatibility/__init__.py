"""The fixes that let a script written for CUDA, or for the CPU, run on a Mac."""

from mpsfix.fixes.compatibility.autocast import Autocast
from mpsfix.fixes.compatibility.cuda_calls import CudaCalls
from mpsfix.fixes.compatibility.cuda_device import CudaDevice
from mpsfix.fixes.compatibility.idle_gpu import IdleGpu
from mpsfix.fixes.compatibility.numpy_copies import NumpyCopies
from mpsfix.fixes.compatibility.shuffling import Shuffling
from mpsfix.patching.fix import Fix

COMPATIBILITY_FIXES: tuple[type[Fix], ...] = (
    CudaDevice,
    CudaCalls,
    Autocast,
    IdleGpu,
    Shuffling,
    NumpyCopies,
)
