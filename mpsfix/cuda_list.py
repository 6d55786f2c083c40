"""The fixes that let a script written for CUDA, or for the CPU, run on a Mac."""

from mpsfix.cuda.attention_packages import AttentionPackages, DiffusersXformers
from mpsfix.cuda.autocast import Autocast
from mpsfix.cuda.available import CudaAvailable
from mpsfix.cuda.calls import CudaCalls
from mpsfix.cuda.device import CudaDevice
from mpsfix.cuda.flash_attention import FlashAttention
from mpsfix.cuda.legacy_types import LegacyTypes
from mpsfix.cuda.lightning import Lightning
from mpsfix.cuda.process_group import ProcessGroup
from mpsfix.cuda.training_options import Liger, Offloading, Tf32
from mpsfix.diagnostics.idle_gpu import IdleGpu
from mpsfix.diagnostics.known_errors import KnownErrors
from mpsfix.features.quantized.optimizers import Optimizers
from mpsfix.patching.fix import Fix
from mpsfix.repairs.numpy_copies import NumpyCopies
from mpsfix.repairs.shuffling import Shuffling
from mpsfix.repairs.workers import Workers

COMPATIBILITY_FIXES: tuple[type[Fix], ...] = (
    CudaDevice,
    CudaCalls,
    CudaAvailable,
    LegacyTypes,
    ProcessGroup,
    Lightning,
    Autocast,
    IdleGpu,
    FlashAttention,
    DiffusersXformers,
    AttentionPackages,
    Tf32,
    Liger,
    Offloading,
    Optimizers,
    Workers,
    Shuffling,
    NumpyCopies,
    KnownErrors,
)
