"""The attention fix, on the device."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.checkpoint import checkpoint

import mpsfix
import mpssim
import support
from support import stock_and_fixed

LONG = 1030  # 32 MiB of scores for eight heads
BREAK_DROPOUT = ("2.12", "2.13", "2.14", "2.15")


def tensors(length=LONG, key_heads=8, size=8, learning=True):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, heads, length, size) for heads in (8, key_heads, key_heads)]
    return [torch.randn(shape, generator=generator).to("mps").requires_grad_(learning) for shape in shapes]


def with_gradients(function, args):
    output = function(*args)
    return [tensor.detach().cpu() for tensor in (output, *torch.autograd.grad(output.float().sin().sum(), args))]


def calls_in_blocks():
    return mpsfix.status()["attention"].figures.get("calls_in_blocks", 0)


def assert_same(stock, fixed, tolerance=1e-4):
    torch.testing.assert_close(fixed, stock, rtol=tolerance, atol=tolerance)


@pytest.mark.simulated
@pytest.mark.parametrize("release", ["2.4", "2.14", "2.16"])
def test_long_attention_takes_less_memory_and_work_for_the_same_result(release):
    def run():
        mpssim.reset(release)
        mask = torch.ones(1500, 1500, dtype=torch.bool, device="mps").tril()
        found = with_gradients(lambda *args: imported_early(*args, mask, enable_gqa=True), tensors(1500, 2, 32))
        return found, mpssim.stats()

    (stock, before), (fixed, after) = stock_and_fixed(run)
    assert_same(stock, fixed)
    assert after.peak_live < before.peak_live / 3 and after.flops < before.flops
    assert mpsfix.status()["attention"].figures["largest_scores_bytes"] == 8 * 1500**2 * 4


@pytest.mark.simulated
def test_a_causal_backward_pass_skips_hidden_scores_on_the_newest_torch(without_self_checks):
    def run():
        mpssim.reset("2.16")
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        return with_gradients(attend, tensors(760, 2, 64)), mpssim.stats()

    (stock, before), (fixed, after) = stock_and_fixed(run)
    assert_same(stock, fixed)
    assert after.bytes_moved < 0.7 * before.bytes_moved and after.flops < 0.8 * before.flops


@pytest.mark.simulated
def test_memory_grows_with_the_length_and_not_its_square():
    mpsfix.enable()
    peaks = []
    for length in (LONG, 3 * LONG):
        mpssim.reset()
        with_gradients(functools.partial(F.scaled_dot_product_attention, is_causal=True), tensors(length))
        peaks.append(mpssim.stats().peak_live)
    assert peaks[1] < 3.3 * peaks[0]


@pytest.mark.simulated
@pytest.mark.parametrize(("release", "expected"), [("2.12", 1), ("2.14", 0), ("2.16", 0)])
def test_short_lengths_and_fused_inference_are_left_alone(release, expected):
    mpssim.reset(release)

    def run():
        with_gradients(F.scaled_dot_product_attention, tensors(256))
        with torch.inference_mode():
            return F.scaled_dot_product_attention(*tensors(size=32, learning=False)).cpu()

    assert_same(*stock_and_fixed(run))
    assert calls_in_blocks() == expected


@pytest.mark.simulated
@pytest.mark.parametrize("release", BREAK_DROPOUT)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_dropout_works_where_no_gradient_is_wanted(release, mode):
    mpssim.reset(release)

    def share_dropped(length):
        query, key, _ = tensors(length, learning=False)
        identity, mask = torch.eye(length, device="mps").repeat(1, 8, 1, 1), torch.ones(1, length, device="mps") > 0
        with mode():
            return float((imported_early(query, key, identity, mask, dropout_p=0.25) == 0).float().mean())

    if release == "2.12":
        assert share_dropped(40) == 0
    else:
        with pytest.raises(NotImplementedError, match="does not support dropout"):
            share_dropped(40)
    mpsfix.enable()
    assert share_dropped(40) == pytest.approx(0.25, abs=0.02)


@pytest.mark.simulated
@pytest.mark.parametrize("release", ["2.4", "2.12", "2.14", "2.16"])
@pytest.mark.parametrize("length", [40, 520], ids=["short", "in blocks"])
def test_a_checkpoints_two_passes_drop_the_same_weights(release, length):
    mpssim.reset(release)
    mpsfix.enable()
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=0.3, is_causal=True)
    found = []
    for way in (attend, *(functools.partial(checkpoint, attend, use_reentrant=flag) for flag in (True, False))):
        torch.manual_seed(0)
        args = tensors(length)
        first, second = way(*args), way(*args)
        assert not first.equal(second)
        (first * second).sum().backward()
        found.append([tensor.detach().cpu() for tensor in (first, *(arg.grad for arg in args))])
    assert_same(found[0], found[1])
    assert_same(found[0], found[2])
    assert bool(calls_in_blocks()) == (length > 40)


@pytest.mark.simulated
@pytest.mark.every_stack
@pytest.mark.skipif(support.TRANSFORMERS < (4, 41), reason="this BERT has only eager attention")
def test_bert_with_a_frozen_backbone_trains():
    mpssim.reset("2.14")

    def train():
        model = support.classifier()
        model.bert.requires_grad_(False)
        return support.trainer(model).train().training_loss

    with pytest.raises(NotImplementedError, match="does not support dropout"):
        train()
    support.start_afresh()
    mpsfix.enable()
    assert 0 < train() < 2


def attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def under_autocast(*args):
    with torch.autocast("mps", torch.bfloat16):
        return attend(*args)


def penalised(*args):
    return torch.autograd.grad(attend(*args).square().sum(), args[0], create_graph=True)[0]


CALLERS = {
    "script": lambda: torch.jit.script(attend),
    "trace at another length": lambda: torch.jit.trace(attend, tensors(600), check_trace=False),
    "fx": lambda: torch.fx.symbolic_trace(attend),
    "compile": lambda: torch.compile(attend, fullgraph=True, backend="eager"),
    "compile ahead of time": lambda: torch.compile(attend, fullgraph=True, backend="aot_eager"),
    "vmap": lambda: torch.func.vmap(attend),
    "func.grad": lambda: torch.func.grad(lambda *args: attend(*args).square().sum()),
    "gradient penalty": lambda: penalised,
    "autocast": lambda: under_autocast,
    "mask of a special class": lambda: lambda q, k, v: imported_early(q[:, :, 9:], k, v, causal_lower_right(511, 520)),
    "written to in place": lambda: lambda *args: attend(*args).mul_(2).view(8, -1),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("caller", support.cases(CALLERS, with_torchscript=["script", "trace at another length"]))
def test_other_ways_of_calling_give_stocks_result(caller):
    support.use_release("2.14")
    if caller == "written to in place" and not support.SIMULATED:
        pytest.skip("the fused attention of torch 2.16 refuses this without mpsfix too")

    def run():
        torch.compiler.reset()
        return with_gradients(CALLERS[caller](), tensors(520))

    assert_same(*stock_and_fixed(run), tolerance=0.03 if caller == "autocast" else 1e-3)


@pytest.mark.parametrize(("release", "kind"), [("2.14", "bias"), ("2.14", "learned bias"), ("2.16", "boolean")])
@pytest.mark.simulated
def test_a_mask_for_each_head_is_refilled_before_backward(release, kind):
    """torch keeps the scores or a copy of the mask here, so it allows that."""

    def attend_twice(query, key, value):
        torch.manual_seed(0)
        mask = torch.empty(1, 8, LONG, LONG, device="mps", dtype=torch.bool if kind == "boolean" else None)
        for _ in range(2):
            mask.copy_(torch.rand(mask.shape) < 0.9)
            query = imported_early(query, key, value, mask.add_(key[..., :1]) if kind == "learned bias" else mask)
        return query

    mpssim.reset(release)
    assert_same(*stock_and_fixed(lambda: with_gradients(attend_twice, tensors())))
    assert calls_in_blocks() == 2


@pytest.mark.filterwarnings("ignore")
def test_code_compiled_after_disable_keeps_its_gradients():
    def run():
        torch.compiler.reset()
        return with_gradients(CALLERS["compile ahead of time"](), tensors(40))

    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()  # as in a fresh process
    mpsfix.enable()
    fixed = run()
    mpsfix.disable()
    assert_same(run(), fixed)


def test_torchs_errors_stay_torchs():
    def run():
        with pytest.raises(RuntimeError) as caught:
            F.scaled_dot_product_attention(*tensors(), torch.ones(7, 7, device="mps"))
        return str(caught.value)

    stock, fixed = stock_and_fixed(run)
    assert stock == fixed and "not supported" in support.notes("attention")


@pytest.mark.simulated
@pytest.mark.usefixtures("without_self_checks")
def test_a_llama_with_padded_rows_learns_the_same():
    def run():
        mpssim.reset("2.14")
        model = support.language_model(num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2).to("mps")
        batch = support.on_mps(support.collate(support.text_rows([700, 400])))
        model(**batch).loss.backward()
        stats = mpssim.stats()
        return [weight.grad.cpu() for weight in model.parameters()], stats

    (stock, before), (fixed, after) = stock_and_fixed(run)
    assert_same(stock, fixed, 1e-5)
    assert calls_in_blocks() == 3 and after.flops < before.flops
    assert before.peak_live > 3 * after.peak_live


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="this torch cannot hand over a kernel")
def test_another_librarys_kernel_is_still_called():
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", lambda query, *_, **__: query + 1, "AutogradMPS")
    mpsfix.enable()
    args = tensors(40)
    found = attend(*args)
    mpsfix.disable()
    library._destroy()
    assert torch.equal(found, args[0] + 1)


@pytest.mark.simulated
def test_no_copy_of_a_mask_outlives_the_backward_pass():
    mpsfix.enable()
    args, mask = tensors(), torch.ones(LONG, LONG, dtype=torch.bool, device="mps").tril()
    before = mpssim.stats().live
    with_gradients(lambda *args: F.scaled_dot_product_attention(*args, mask), args)
    # Autograd's thread may hold the gradients for a moment longer.
    assert calls_in_blocks() == 1 and mpssim.stats().live - before < mask.nbytes


@pytest.mark.simulated
def test_layers_share_the_copy_of_a_mask_whatever_other_data_is_taken():
    mpsfix.enable()
    args, mask, outputs, live = tensors(), torch.zeros(LONG, LONG, device="mps"), [], []
    for _ in range(3):
        outputs.append(F.scaled_dot_product_attention(*args, mask))
        args[0].data.norm()
        live.append(mpssim.stats().live)
    assert calls_in_blocks() == 3 and live[2] - live[0] < mask.nbytes


def test_a_mask_that_is_rewritten_through_data_is_read_again():
    def run():
        support.use_release("2.14")
        mask = torch.ones(LONG, LONG, dtype=torch.bool, device="mps").tril()
        first = F.scaled_dot_product_attention(*tensors(), mask)
        mask.data.fill_(True)
        return first.cpu(), F.scaled_dot_product_attention(*tensors(), mask).cpu()

    assert_same(*stock_and_fixed(run))
    assert calls_in_blocks() == 2


@pytest.mark.simulated
def test_keys_may_be_overwritten_where_torch_saves_a_copy():
    def run():
        mpssim.reset("2.14")
        query, cache = tensors()[0].bfloat16(), tensors(learning=False)[1].bfloat16()
        output = F.scaled_dot_product_attention(query, cache, cache)
        cache.zero_()
        return torch.autograd.grad(output.sum(), query)[0].cpu()

    assert_same(*stock_and_fixed(run), tolerance=0.02)
    assert calls_in_blocks() == 1


@pytest.mark.parametrize("watcher", ["selective checkpointing", "a mode around the first pass"])
def test_a_checkpoint_that_watches_operators(watcher):
    from torch.utils.checkpoint import create_selective_checkpoint_contexts
    from torch.utils.flop_counter import FlopCounterMode

    def attend(*args):
        checkpointed = functools.partial(checkpoint, F.scaled_dot_product_attention, *args, use_reentrant=False)
        if watcher == "selective checkpointing":
            return checkpointed(context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.bmm.default]))
        with FlopCounterMode(display=False):
            return checkpointed()

    support.use_release("2.14")
    assert_same(*stock_and_fixed(lambda: with_gradients(attend, tensors())))
