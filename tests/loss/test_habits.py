"""What programs do with logits at every step: keep a small part, take the best words, or read them all."""

import copy
import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import mpsfix
import mpssim
import support
from loss.models import LENGTH, ROWS, batch, compare, gradients, llama, rows

pytestmark = pytest.mark.usefixtures("without_self_checks")

PARTS = {
    "masked": lambda logits: logits[(torch.arange(LENGTH, device="mps") == 7).expand(ROWS, -1)],
    "cloned": lambda logits: logits[:, -1].clone(),
    "cast": lambda logits: logits[:, -1].bfloat16(),
    "scaled": lambda logits: logits[:, -1] / 0.7,
    "normalized": lambda logits: logits[:, -1].log_softmax(-1),
}
REDUCTIONS = {
    "argmax": lambda logits: [logits.argmax(-1)],
    "argmax that keeps the axis": lambda logits: [torch.argmax(logits[:, :-1], 2, keepdim=True)],
    "max": lambda logits: list(logits.max(dim=-1)),
    "amax": lambda logits: [logits.float().amax(-1)],
    "topk": lambda logits: list(logits.topk(5)),
    "topk of log-probabilities": lambda logits: list(logits.log_softmax(-1).topk(2, largest=False)),
}


@pytest.mark.parametrize("width", [64, 512], ids=["the head is copied", "the product is held"])
@pytest.mark.parametrize("part", PARTS)
def test_small_parts_of_many_batches_keep_nothing_else(part, width):
    def program():
        model = llama(hidden_size=width)
        with torch.no_grad():
            return [torch.cat([PARTS[part](model(batch()["input_ids"]).logits) for _ in range(8)])]

    found = compare(program, 1e-2 if part == "cast" else 1e-4)
    assert found.peak <= found.stock_peak


def test_losses_on_small_parts_that_wait_for_one_backward_pass():
    def program():
        model, ids = llama(hidden_size=256), batch()["input_ids"]
        model.lm_head.requires_grad_(False)
        sum(F.cross_entropy(model(ids).logits[:, -3:].flatten(0, 1), ids[:, :3].flatten()) for _ in range(6)).backward()
        return gradients(model)

    found = compare(program)
    assert found.peak <= found.stock_peak


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_best_words_are_found_in_chunks(reduction):
    def program():
        with torch.no_grad():
            return REDUCTIONS[reduction](llama()(batch()["input_ids"]).logits)

    found = compare(program)
    assert "logits_built" not in found.figures and found.peak <= 0.5 * found.stock_peak


@pytest.mark.parametrize("reduction", ["argmax", "max", "amax", "topk"])
def test_the_best_words_of_one_position(reduction):
    compare(lambda: REDUCTIONS[reduction](llama()(batch()["input_ids"]).logits[0, -1]))


@pytest.mark.parametrize(("width", "words", "scale"), [(320, 1, 1), (256, 1, 2), (8, 8000, 1)])
def test_chunks_are_not_used_where_they_would_take_more_than_the_logits(width, words, scale, real_sizes):
    def program():
        with torch.no_grad():
            logits = llama(hidden_size=width, vocab_size=32_000)(batch()["input_ids"][:7, :40]).logits
            return [(logits if scale == 1 else logits * scale).topk(words).values]

    found = compare(program)
    assert found.peak <= 1.002 * found.stock_peak


@pytest.mark.parametrize("holder", ["dict", "dataclass", "copied module"])
def test_a_compiled_function_finds_plain_logits_in_its_arguments(holder):
    @dataclasses.dataclass
    class Scores:
        logits: torch.Tensor

    def add_total(fields):
        fields["total"] = fields["logits"].sum()

    def program():
        logits, whole = llama()(**batch()).logits, functools.partial(torch.compile, backend="eager", fullgraph=True)
        if holder == "dict":
            whole(add_total)(fields := {"logits": logits})
            return [fields["total"]]
        if holder == "dataclass":
            return [whole(lambda scores: scores.logits.sum())(Scores(logits))]
        return [copy.deepcopy(whole(torch.nn.Softplus()))(logits)]

    assert compare(program).figures["logits_built"] == 1


@pytest.mark.simulated
def test_trainers_loss_and_best_words_share_one_product():
    def evaluate():
        torch.manual_seed(0)
        parts = {
            "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
            "compute_metrics": lambda found: {"words": found.predictions.sum()},
        }
        metrics = support.trainer(llama(), rows(), with_trainer=parts).evaluate()
        return metrics["eval_words"], mpssim.stats()

    (expected, stock), (found, fixed) = support.stock_and_fixed(evaluate)
    assert found == expected and fixed.peak_live < 0.2 * stock.peak_live and fixed.flops < 1.05 * stock.flops


@pytest.mark.simulated
def test_distillation_does_stocks_work_from_its_second_step():
    def second_step():
        model = llama()
        for _ in range(2):
            before = mpssim.stats().flops
            outputs = model(**batch())
            (outputs.loss + outputs.logits.softmax(-1).square().sum()).backward()
        return mpssim.stats().flops - before

    stock, fixed = support.stock_and_fixed(second_step)
    assert fixed <= stock


def test_a_function_mode_sees_the_head():
    class HalvesWeights(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.linear:
                args = (args[0], args[1] / 2, *args[2:])
            return function(*args, **(kwargs or {}))

    def program():
        with HalvesWeights():
            outputs = llama()(**batch())
        return [outputs.loss, outputs.logits]

    compare(program)
    assert "TorchFunctionMode" in support.notes("loss")


@pytest.mark.simulated
def test_own_losses_that_are_summed_keep_no_more_than_stock(real_sizes, leanest_loss):
    """Each keeps a copy of the head, and so must not keep the head's gradient as well."""

    def program():
        model, ids = llama(vocab_size=32_000, hidden_size=256), support.tokens(4, 68).to("mps")
        losses = [torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten()) for _ in range(4)]
        sum(losses).backward()
        return [model.lm_head.weight.grad]

    result = compare(program)
    assert result.peak <= result.stock_peak and result.figures["losses_in_chunks"] == 4


def test_a_float32_head_that_changes_before_backward_under_autocast():
    def program():
        model = llama()
        with torch.autocast("mps", torch.bfloat16):
            loss = model(**batch()).loss
        with torch.no_grad():
            model.lm_head.weight.mul_(0.5)
        loss.backward()
        return [model.model.norm.weight.grad, model.lm_head.weight.grad]

    assert compare(program, 0.03).figures["losses_in_chunks"] == 1


@pytest.mark.simulated
def test_several_losses_on_the_same_logits_spend_spare_memory_once():
    def peak(losses):
        model, ids = llama().bfloat16(), batch()["input_ids"]
        mpssim.reset()
        logits = model(ids).logits.float().flatten(0, 1)
        sum(torch.nn.functional.cross_entropy(logits, ids.flatten()) for _ in range(losses)).backward()
        return mpssim.stats().peak_live, logits.numel()

    mpsfix.enable()
    peak(1)  # This runs the self-check.
    (one, entries), (four, _) = peak(1), peak(4)
    assert four < one + 2 * entries
