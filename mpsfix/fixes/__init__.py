"""One module per fix. This is the only package that knows transformers' and accelerate's internals."""

from mpsfix.fixes import (
    cache,
    checkpointing,
    copies,
    device,
    evaluation,
    fallback,
    float64,
    governor,
    growth,
    metrics,
    out_of_memory,
    padding,
    pin_memory,
    precision,
    resume,
    timeline,
    watermark,
)

FIXES = (
    cache.FIX,
    metrics.FIX,
    device.FIX,
    governor.FIX,
    padding.FIX,
    evaluation.FIX,
    checkpointing.FIX,
    resume.FIX,
    float64.FIX,
    fallback.FIX,
    watermark.FIX,
    pin_memory.FIX,
    copies.FIX,
    out_of_memory.FIX,
    precision.FIX,
    growth.FIX,
    timeline.FIX,
)
FIX_NAMES = tuple(fix.name for fix in FIXES)
