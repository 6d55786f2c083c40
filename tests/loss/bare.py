"""A head by itself, with and without the rewrite."""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from mpsfix.features.loss.head import linear
from mpsfix.features.loss.report import CallReport, LossReport
from mpsfix.models.trainer import LogitsUse
from mpsfix.patching.status import Figures

VOCABULARY, ROWS, LENGTH, WIDTH = 97, 4, 41, 8
#: The memory that `head` lets the loss spend on speed.
spare = None


@dataclass
class Run:
    logits: torch.Tensor
    labels: torch.Tensor
    operands: list
    figures: dict

    def gradients(self):
        return [operand.grad for operand in self.operands if operand.requires_grad]


def head(deferred, dtype=torch.float32, trained=True, device="mps", seed=0, shape=None, fate=LogitsUse.UNKNOWN):
    rows, length, width, vocabulary = shape or (ROWS, LENGTH, WIDTH, VOCABULARY)
    draw = torch.Generator().manual_seed(seed)
    sizes = (rows, length, width), (vocabulary, width), (vocabulary,)
    hidden, weight, bias = ((torch.randn(size, generator=draw) / 2).bfloat16().to(device, dtype) for size in sizes)
    operands = [hidden.requires_grad_(), weight.requires_grad_(trained), bias.requires_grad_(trained)]
    labels = torch.randint(vocabulary, (rows, length), generator=draw)
    labels[:, : length // 3] = -100
    figures = Figures()
    if deferred:
        account = LossReport(figures, lambda *_: None, contextlib.nullcontext)
        logits, source = linear(*operands, fate, CallReport(account, "head", rows * length * vocabulary, spare=spare))
        if fate is LogitsUse.UNKNOWN:
            source.protect(lambda: weight)
    else:
        logits = F.linear(*operands)
    return Run(logits, labels.to(device), operands, figures)


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def error(got, expected):
    got, expected = (torch.as_tensor(value).detach().cpu().double() for value in (got, expected))
    assert got.shape == expected.shape and torch.equal(got.isnan(), expected.isnan())
    return float((got - expected).nan_to_num().norm() / expected.nan_to_num().norm().clamp(min=1e-6))


def assert_same(got, expected, tolerance=2e-5):
    for index, (one, other) in enumerate(zip(got, expected, strict=True)):
        assert (one is None) == (other is None), f"only one side has result {index}"
        if one is not None:
            assert getattr(one, "dtype", None) == getattr(other, "dtype", None), f"result {index} has another dtype"
            assert (found := error(one, other)) <= tolerance, f"result {index} differs by {found:.2g} of its size"
