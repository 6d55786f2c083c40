"""One class per fix."""

from mpsfix.fixes.attention import Attention
from mpsfix.fixes.cache import Cache
from mpsfix.fixes.checkpointing import Checkpointing
from mpsfix.fixes.compatibility import COMPATIBILITY_FIXES
from mpsfix.fixes.copies import Copies
from mpsfix.fixes.device import Device
from mpsfix.fixes.evaluation import Evaluation
from mpsfix.fixes.fallback import Fallback
from mpsfix.fixes.fit import Fit
from mpsfix.fixes.float64 import Float64
from mpsfix.fixes.governor import Governor
from mpsfix.fixes.growth import Growth
from mpsfix.fixes.lean import Lean
from mpsfix.fixes.loss import Loss
from mpsfix.fixes.memory_limit import MemoryLimit
from mpsfix.fixes.metal import Metal
from mpsfix.fixes.metrics import Metrics
from mpsfix.fixes.out_of_memory import OutOfMemory
from mpsfix.fixes.padding import Padding
from mpsfix.fixes.pin_memory import PinMemory
from mpsfix.fixes.precision import Precision
from mpsfix.fixes.products import Products
from mpsfix.fixes.qlora import Qlora
from mpsfix.fixes.resume import Resume
from mpsfix.fixes.step import StepOwner
from mpsfix.fixes.summary import Summary
from mpsfix.fixes.timeline import Timeline
from mpsfix.fixes.unpadding import Unpadding
from mpsfix.fixes.watermark import Watermark
from mpsfix.patching.fix import Fix

FIXES: tuple[type[Fix], ...] = (
    Cache,
    Metrics,
    Device,
    MemoryLimit,
    Governor,
    StepOwner,
    Padding,
    Unpadding,
    Lean,
    Loss,
    Attention,
    Fit,
    Qlora,
    Metal,
    Products,
    Evaluation,
    Checkpointing,
    Resume,
    Float64,
    Fallback,
    Watermark,
    PinMemory,
    Copies,
    OutOfMemory,
    Precision,
    *COMPATIBILITY_FIXES,
    Growth,
    Summary,
    Timeline,
)
FIX_NAMES = tuple(fix.name for fix in FIXES if fix.is_listed)
