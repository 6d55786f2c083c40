"""The package stays light to run and to read."""

import ast
import collections
import traceback

import pytest
import torch

import mpsfix
import mpssim
import support
from lean.models import decoder, with_lora
from mpsfix.features.lean import lora
from mpsfix.fixes import FIXES, PATCHED_MODULES
from mpsfix.patching.patch_set import PatchSet
from mpsfix.patching.registry import class_of

PACKAGE = support.ROOT / "mpsfix"


@pytest.fixture
def ragged_lora(lower_thresholds):
    lower_thresholds("lean", "loss", "unpadding")
    rows = support.text_rows([96, 30] * 4)
    options = dict(per_device_train_batch_size=2, train_sampling_strategy="sequential", max_steps=3)
    return lambda **more: support.trainer(
        with_lora(decoder(dtype=torch.bfloat16), lora_dropout=0.1), rows, **options | more
    )


def test_no_two_classes_share_a_name():
    nodes = (node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    counts = collections.Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_patched_module_is_watched_from_the_start():
    def with_subclasses(kind):
        return [kind, *(further for child in kind.__subclasses__() for further in with_subclasses(child))]

    kinds = {*map(class_of, FIXES), *(one for one in with_subclasses(PatchSet) if one.__module__.startswith("mpsfix"))}
    modules = {patch.module for kind in kinds for patch in kind.patches()}
    assert {name for name in modules if name.partition(".")[0] not in ("torch", "mpsfix")} == set(PATCHED_MODULES)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_few_frames_lie_between_the_training_step_and_a_loras_product(accumulation, ragged_lora, monkeypatch):
    depths, product = [], lora._linear

    def counting_product(*operands):
        frames = traceback.extract_stack()
        names = [frame.name for frame in frames]
        if "training_step" in names:
            depths.append(sum(str(PACKAGE) in frame.filename for frame in frames[names.index("training_step") :]))
        return product(*operands)

    monkeypatch.setattr(lora, "_linear", counting_product)
    mpsfix.enable()
    ragged_lora(gradient_accumulation_steps=accumulation).train()
    assert "padding is skipped" in support.notes("unpadding")
    assert 0 < max(depths) < 30


@pytest.mark.simulated
def test_a_batch_waits_for_the_gpu_at_most_twice_more_than_in_stock(ragged_lora):
    def waits_of_the_last_step():
        trainer, counts = ragged_lora(), []
        trainer.add_callback(callback := support.transformers.TrainerCallback())
        callback.on_step_end = lambda *_, **__: counts.append(mpssim.stats().waits)
        trainer.train()
        return counts[-1] - counts[-2]

    stock, fixed = support.stock_and_fixed(waits_of_the_last_step)
    assert "padding is skipped" in support.notes("unpadding")
    assert fixed <= stock + 2


def test_a_plain_run_keeps_torchs_own_data_attribute_and_collectives(ragged_lora):
    def attributes():
        return (
            vars(torch.Tensor).get("data"),
            torch.distributed.all_reduce,
            torch.nn.parallel.DistributedDataParallel.forward,
        )

    before = attributes()
    mpsfix.enable()
    ragged_lora().train()
    assert mpsfix.status()["lean"].figures["calls"] > 0
    assert all(now is then for now, then in zip(attributes(), before, strict=True))
