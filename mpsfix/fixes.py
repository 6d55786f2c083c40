"""One class per fix."""

from mpsfix.cuda_list import COMPATIBILITY_FIXES
from mpsfix.diagnostics.growth import Growth
from mpsfix.diagnostics.out_of_memory import OutOfMemory
from mpsfix.diagnostics.precision import Precision
from mpsfix.diagnostics.summary import Summary
from mpsfix.diagnostics.timeline.fix import Timeline
from mpsfix.features.attention.fix import Attention
from mpsfix.features.batch.padding import Padding
from mpsfix.features.batch.unpadding import Unpadding
from mpsfix.features.fit.fix import Fit
from mpsfix.features.lean.fix import Lean
from mpsfix.features.loss.fix import Loss
from mpsfix.features.quantized.qlora import Qlora
from mpsfix.patching.fix import Fix
from mpsfix.repairs.cache import Cache
from mpsfix.repairs.checkpointing import Checkpointing
from mpsfix.repairs.copies import Copies
from mpsfix.repairs.device import Device
from mpsfix.repairs.evaluation.fix import Evaluation
from mpsfix.repairs.fallback import Fallback
from mpsfix.repairs.float64 import Float64
from mpsfix.repairs.governor import Governor
from mpsfix.repairs.memory_limit import MemoryLimit
from mpsfix.repairs.metal import Metal
from mpsfix.repairs.metrics import Metrics
from mpsfix.repairs.pin_memory import PinMemory
from mpsfix.repairs.products import Products
from mpsfix.repairs.resume import Resume
from mpsfix.repairs.watermark import Watermark
from mpsfix.step import StepOwner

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
