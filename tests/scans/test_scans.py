"""The loops of recurrent layers give stock's results, and their backward pass is linear in the length."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import hybrids
import mpsfix
import mpssim
import support
from mpsfix.features.scans import fix
from mpsfix.features.scans.slicing import with_cheap_slices
from mpsfix.models.recurrent_families import MODULES_WITH_SCANS

pytestmark = pytest.mark.filterwarnings("ignore")
RULES = {"qwen3_5": ("torch_chunk_gated_delta_rule", ()), "kimi_linear": ("chunk_kimi_delta_attention", (8,))}


def delta_rule(family, length=200, **options):
    name, decay = RULES[family]
    torch.manual_seed(0)
    inputs = [torch.randn(2, length, 2, 8) for _ in range(3)]
    inputs += [-torch.rand(2, length, 2, *decay), torch.rand(2, length, 2)]
    inputs = [one.to("mps").requires_grad_() for one in inputs]
    home = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return inputs, lambda *given: getattr(home, name)(*given, use_qk_l2norm_in_kernel=True, **options)


@pytest.fixture
def as_inside_a_model(monkeypatch):
    monkeypatch.setattr(fix, "thread", SimpleNamespace(step=SimpleNamespace(runs_only_library_code=True)))


def figure(name):
    return mpsfix.status()["scans"].figures.get(name, 0)


@pytest.mark.parametrize("way", ["plain", "autocast", "checkpoint", "reentrant", "final state", "second derivative"])
@pytest.mark.parametrize("family", RULES)
def test_the_output_has_stocks_bits_and_the_gradients_agree(family, way, lower_thresholds, as_inside_a_model):
    def run():
        inputs, rule = delta_rule(family, output_final_state=way == "final state")
        with torch.autocast("mps", torch.bfloat16, enabled=way == "autocast"):
            if way in ("checkpoint", "reentrant"):
                output, state = checkpoint(rule, *inputs, use_reentrant=way == "reentrant")
            else:
                output, state = rule(*inputs)
        loss = output.sin().sum() + (0 if state is None else state.sum())
        if way == "second derivative":
            loss = torch.autograd.grad(loss, inputs[0], create_graph=True)[0].square().sum()
        loss.backward()
        return output.detach(), [one.grad for one in inputs]

    lower_thresholds("scans")
    (stock_output, stock_gradients), (output, gradients) = support.stock_and_fixed(run)
    assert torch.equal(output, stock_output)
    torch.testing.assert_close(gradients, stock_gradients, rtol=1e-4, atol=1e-5)
    assert figure("calls") and bool(figure("calls_recomputed")) == (way not in ("checkpoint", "reentrant"))


@pytest.mark.parametrize("name", ["qwen3.5", "mamba"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_models_step(name, use_cache, lower_thresholds):
    def run():
        model, ids = hybrids.build(name).to("mps").train(), support.tokens(2, 130).to("mps")
        (loss := model(ids, labels=ids, use_cache=use_cache).loss).backward()
        return [loss, *(weight.grad for weight in model.parameters())]

    lower_thresholds("scans")
    torch.testing.assert_close(*support.stock_and_fixed(run), rtol=1e-4, atol=1e-5)
    assert figure("calls_recomputed")


def test_a_program_that_calls_the_rule_itself_may_write_to_its_inputs(lower_thresholds):
    def run():
        inputs, rule = delta_rule("qwen3_5")
        output = rule(*inputs)[0]
        inputs[2].data.zero_()
        return torch.autograd.grad(output.sum(), inputs)

    lower_thresholds("scans")
    torch.testing.assert_close(*support.stock_and_fixed(run), rtol=1e-4, atol=1e-5)


@pytest.mark.simulated
def test_the_traffic_for_each_token_no_longer_grows_and_less_is_kept(
    lower_thresholds, without_self_checks, as_inside_a_model
):
    def cost(length):
        inputs, rule = delta_rule("qwen3_5", length)
        before = mpssim.stats()
        output = rule(*inputs)[0]
        kept = mpssim.stats().live - before.live
        output.sum().backward()
        return (mpssim.stats().bytes_moved - before.bytes_moved) / length, kept

    lower_thresholds("scans")
    (stock_short, stock_long), (short, long) = support.stock_and_fixed(lambda: (cost(256), cost(2048)))
    assert stock_long[0] > 2 * stock_short[0] and long[0] < 1.1 * short[0]
    assert long[1] < stock_long[1] / 10


def writes_out_of_order(values):
    output = torch.zeros_like(values)
    for step in (0, 2, 1):
        output[:, step] = values[:, step] * step
    return output


def reads_what_it_has_written(values):
    output = torch.zeros_like(values)
    for step in range(3):
        output[:, step] = values[:, step] + output[:, step - 1]
    return output


def changes_its_input_between_reads(values):
    values = values * 1
    first = values[:, 0].clone()
    values += 1
    return first + values[:, 1]


def leaves_a_slice_unwritten(values):
    output = torch.ones_like(values)
    output[:, 0] = values[:, 0, None][:, 0]
    return output


@pytest.mark.parametrize(
    "loop", [writes_out_of_order, reads_what_it_has_written, changes_its_input_between_reads, leaves_a_slice_unwritten]
)
def test_a_loop_of_another_shape_keeps_its_results(loop):
    values = torch.arange(24.0).view(2, 3, 4).requires_grad_()
    outputs = loop(values), with_cheap_slices(loop, values)
    torch.testing.assert_close(*([output, torch.autograd.grad(output.square().sum(), values)] for output in outputs))


def test_every_family_with_such_a_loop_is_listed():
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    starts = [f"\ndef {name}(" for name in fix.POSITIONS_PER_STEP]
    found = {file.parent.name for file in files if any(map(file.read_text("utf-8").__contains__, starts))}
    assert found == {module.split(".")[2] for module in MODULES_WITH_SCANS}
