"""A head and its loss alone, forward and backward, on Linux with the simulated device."""

import argparse
import contextlib
from typing import NamedTuple

import torch
import torch.nn.functional as F
from trl.kernels import ChunkedLogProbFunction

import mpsfix
import mpssim
from mpsfix.features.loss.head import linear
from mpsfix.features.loss.report import CallReport, LossReport, SpareMemory
from mpsfix.models.trainer import LogitsUse
from mpsfix.patching.status import Figures
from mpsfix.sizes import GIB, MIB

IGNORED = -100
QWEN = 151_936
COLUMNS = ("Vocabulary", "Head", "Tokens", "Method", "Peak, MiB", "GFLOP", "GiB moved", "Launches", "Loss")


class Case(NamedTuple):
    vocabulary: int
    width: int
    tokens: int
    trained: bool
    ignored_share: float = 1 / 3


def stock(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def trl(hidden, weight, labels):
    """As `add_fused_lm_head` calls it off CUDA, without the statistics that trainers log."""
    log_probs = ChunkedLogProbFunction.apply(hidden, weight, None, labels.clamp(min=0), 1.0, 32768, None, 1.0, ())[0]
    return -log_probs.masked_fill(labels == IGNORED, 0).sum() / (labels != IGNORED).sum()


def torch_chunked(hidden, weight, labels):
    """Its default chunk follows the hidden size, and would be a few rows here."""
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=128, chunking_method=None)
    return F.linear_cross_entropy(hidden, weight, labels, options=options)


def in_trainer(hidden, weight, labels, logits_use=LogitsUse.DROPPED, spare=None):
    report = CallReport(LossReport(Figures(), lambda *_: None, contextlib.nullcontext), "head", 0, spare=spare)
    logits, source = linear(hidden, weight, None, logits_use, report)
    loss = F.cross_entropy(logits.float(), labels)
    if logits_use is LogitsUse.UNKNOWN:
        source.protect(lambda: weight)
        loss.outputs = logits  # the loop keeps its outputs through backward
    return loss


def in_own_loop(hidden, weight, labels):
    return in_trainer(hidden, weight, labels, LogitsUse.UNKNOWN)


def with_spare_memory(hidden, weight, labels):
    return in_trainer(hidden, weight, labels, spare=SpareMemory(allowed=512 * MIB, room=8 * GIB))


WAYS = {
    "stock": stock,
    "TRL's head": trl,
    "`F.linear_cross_entropy`": torch_chunked,
    "mpsfix": in_trainer,
    "mpsfix, outputs kept": in_own_loop,
    "mpsfix, memory spare": with_spare_memory,
}


def operands(case, device):
    torch.manual_seed(0)
    hidden = torch.randn(case.tokens, case.width).to(device, torch.bfloat16).requires_grad_()
    weight = (torch.randn(case.vocabulary, case.width) / case.width**0.5).to(device, torch.bfloat16)
    labels = torch.randint(case.vocabulary, (case.tokens,))
    labels[: round(case.tokens * case.ignored_share)] = IGNORED
    return hidden, weight.requires_grad_(case.trained), labels.to(device)


def count(case, way):
    hidden, weight, labels = operands(case, "mps")
    mpssim.reset()
    held = mpssim.stats().live + case.trained * weight.nbytes
    loss = WAYS[way](hidden, weight, labels)
    loss.backward()
    stats, head = mpssim.stats(), "trained" if case.trained else "frozen"
    row(
        *(f"{case.vocabulary:,}", head, f"{case.tokens:,}", way, f"{(stats.peak_live - held) / MIB:,.0f}"),
        *(f"{stats.flops / 1e9:,.0f}", f"{stats.bytes_moved / GIB:,.1f}", f"{stats.launches:,}", f"{loss.item():.4f}"),
    )


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def table(title):
    print(f"\n{title}:\n")
    row(*COLUMNS)
    row(*["---"] * len(COLUMNS))


def peers():
    table("Hidden size 128")
    for vocabulary in (32_000, QWEN, 262_144):
        for trained in (False, True):
            for way in list(WAYS)[:4]:
                count(Case(vocabulary, 128, 1024, trained), way)
    count(Case(32_000, 128, 10_240, trained=True), "mpsfix")
    count(Case(262_144, 128, 10_240, trained=False), "mpsfix")


def wide():
    table("Hidden size 1,024")
    for way in ("stock", "mpsfix", "mpsfix, outputs kept", "mpsfix, memory spare"):
        count(Case(QWEN, 1024, 1152, trained=False), way)
    for way in ("stock", "mpsfix", "mpsfix, memory spare"):
        count(Case(QWEN, 1024, 1152, trained=True), way)
    for way in ("stock", "mpsfix", "mpsfix, memory spare"):
        count(Case(QWEN, 1024, 192, trained=False), way)
    table("Hidden size 128, no label ignored")
    for trained in (False, True):
        for way in ("stock", "mpsfix", "mpsfix, memory spare"):
            count(Case(32_000, 128, 1024, trained, 0), way)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, wide)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, help="one part of the two")
    only = parser.parse_args().only
    mpsfix.disable()  # the rewrite is called directly, and TRL's head must be its own
    print("Simulated device.")
    for name in [only] if only else parts:
        parts[name]()
