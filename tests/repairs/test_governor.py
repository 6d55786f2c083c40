import os
import random
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator

import mpsfix
import mpssim
import support
from support import MIB, stock_and_fixed

pytestmark = [pytest.mark.every_stack, pytest.mark.simulated]

LENGTHS = random.Random(0).sample(range(8, 48), 16)
LENGTHS = sorted(LENGTHS[:8]) + LENGTHS[8:]


def make_hungry(module, mib_per_position=40):
    """Gives each call a scratch tensor that grows with the length. It is never written, so it costs no time."""

    def scratch(_, inputs):
        torch.empty(int(inputs[0].shape[1] * mib_per_position * MIB), dtype=torch.uint8, device="mps")

    module.register_forward_pre_hook(scratch)


def hungry_model(make=support.language_model):
    model = make()
    make_hungry(getattr(model, "encoder", model).get_input_embeddings())
    return model


def in_trainer():
    rows = support.text_rows(LENGTHS * 2)
    return support.trainer(hungry_model(), rows, max_steps=32, per_device_train_batch_size=1).train().training_loss


def in_seq2seq_trainer():
    rows = [{"input_ids": support.tokens(length), "labels": support.tokens(4)} for length in sorted(LENGTHS)]
    run = support.trainer(hungry_model(support.translator), rows, seq2seq=True, per_device_eval_batch_size=1)
    return run.evaluate()["eval_loss"]


def in_plain_loop():
    model = hungry_model().to("mps")
    return [model(support.tokens(1, length).to("mps")).logits.sum().item() for length in sorted(LENGTHS)]


def in_accelerate_loop(prepare_data=True):
    torch.manual_seed(0)
    model = torch.nn.Embedding(50, 4)
    make_hungry(model)
    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    batches = torch.utils.data.DataLoader([support.tokens(length) for length in sorted(LENGTHS)])
    for batch in accelerator.prepare(batches) if prepare_data else batches:
        accelerator.backward(model(batch.to("mps")).sum())
        optimizer.step()
    return support.weights(model).tolist()


def in_accelerate_loop_with_its_own_data():
    return in_accelerate_loop(prepare_data=False)


def in_plain_torch():
    torch.manual_seed(0)
    model = torch.nn.Embedding(50, 4).to("mps")
    make_hungry(model)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for _ in range(2)]
    for length in sorted(LENGTHS):
        model(support.tokens(1, length).to("mps")).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    return support.weights(model).tolist()


def in_pipeline():
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    model, tokenizer = hungry_model(support.classifier).eval(), transformers.BertTokenizer("vocab.txt")
    pipe = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="mps")
    return pipe(["a " * length for length in sorted(LENGTHS)])


def in_generate():
    model = hungry_model(lambda: support.language_model(eos_token_id=None)).to("mps")
    return model.generate(support.tokens(1, 8).to("mps"), max_new_tokens=30, use_cache=False).tolist()


@pytest.mark.parametrize(
    "work",
    [
        in_trainer,
        in_seq2seq_trainer,
        in_plain_loop,
        in_accelerate_loop,
        in_accelerate_loop_with_its_own_data,
        in_plain_torch,
        in_pipeline,
        in_generate,
    ],
)
def test_memory_stays_near_what_the_longest_batch_needs(work, without_self_checks):
    mpssim.reset("2.13")
    (stock_result, stock), (result, fixed) = stock_and_fixed(lambda: (work(), mpssim.stats()), pad="off")
    assert result == stock_result
    assert fixed.peak_reserved < 3 * fixed.peak_live < stock.peak_reserved
    assert fixed.compiles <= stock.compiles


def test_every_allocator_stays_flat_without_losing_its_graphs(allocator):
    (_, stock), (_, fixed) = stock_and_fixed(lambda: (in_plain_loop() + in_plain_loop(), mpssim.stats()), pad="off")
    assert fixed.peak_reserved < 3 * fixed.peak_live
    assert fixed.compiles == stock.compiles


@pytest.mark.parametrize("release", ["2.13", "2.14"])
@pytest.mark.skipif(support.TRANSFORMERS < (5,), reason="one stack is enough")
def test_graphs_that_hold_driver_memory_are_dropped(release):
    def train():
        model = support.classifier().to("mps")
        weights = torch.empty(16 * MIB, device="mps")  # noqa: F841 (as a real model's would, they keep a heap)
        for length in random.Random(0).sample(range(200, 260), 60):
            model(support.tokens(1, length).to("mps"))
            # The graph of this loss's backward keeps a tensor of its input's size.
            scores = torch.empty(length, 2**16, device="mps", requires_grad=True)
            torch.nn.functional.nll_loss(scores, support.tokens(length).to("mps")).backward()
        return mpssim.stats()

    mpssim.reset(release)
    stock, fixed = stock_and_fixed(train, pad="off")
    assert stock.graph_bytes > 3072 * MIB
    assert fixed.peak_reserved < stock.peak_reserved - 1024 * MIB
    assert fixed.empty_cache_calls < 10


def test_heaps_that_the_next_batch_needs_are_not_made_again():
    def train():
        model = support.language_model().to("mps")
        make_hungry(model.get_input_embeddings(), mib_per_position=1)
        for length in [5, 40, 6, 41, 7, 42, 4, 43] * 2:  # only the long ones take a heap of 1 GiB
            model(support.tokens(1, length).to("mps"))
        return mpssim.stats().bytes_created

    mpssim.reset("2.14")
    stock, fixed = stock_and_fixed(train, pad="off")
    assert fixed == stock > 1024 * MIB


@pytest.mark.parametrize("release", ["2.12", "2.13", "2.16"])
def test_an_error_of_earlier_work_that_surfaces_at_a_release_ends_the_run(release):
    mpssim.reset(release)
    mpsfix.configure(strict=False, pad="off")
    mpsfix.enable()
    model, batches = hungry_model().to("mps"), [support.tokens(1, length).to("mps") for length in sorted(LENGTHS)]
    model.forward = lambda ids: model.get_input_embeddings()(ids)  # it never waits by itself
    mpssim.fail_at_next_wait()
    with pytest.raises(RuntimeError):
        for batch in batches:
            model(batch)
    assert mpsfix.status()["governor"].state == "active"


def test_fixed_shapes_are_untouched_bit_for_bit():
    def train():
        rows = support.text_rows([21] * 22)
        run = support.trainer(hungry_model(), rows, max_steps=9, eval_steps=3, **{support.EVAL_STRATEGY: "steps"})
        run.train()
        return support.weights(run.model), mpssim.stats()

    # The cache fix makes accelerate's own release at the start of training reach MPS.
    (stock_weights, stock), (weights, fixed) = stock_and_fixed(train, skip="cache")
    assert support.same_training(weights, stock_weights)
    assert (fixed.empty_cache_calls, fixed.synchronizations) == (stock.empty_cache_calls, stock.synchronizations)
    assert fixed.compiles == stock.compiles


@pytest.mark.parametrize(("limit", "mib"), [("2.5GB", 2560), (" 3 gib", 3072)])
def test_a_run_stays_under_the_limit(allocator, limit, mib):
    os.environ["MPSFIX_MEMORY_LIMIT"] = limit
    mpsfix.enable()
    in_plain_loop()
    assert mpssim.stats().peak_reserved <= mib * MIB


def test_a_run_that_cannot_fit_ends_in_a_clear_error():
    mpsfix.configure(memory_limit="1GB")
    mpsfix.enable()
    with pytest.raises(RuntimeError, match="MPS backend out of memory") as caught:
        in_plain_loop()
    assert "MPSFIX_MEMORY_LIMIT (now 1.0 GiB)" in caught.value.__notes__[0]
    assert mpssim.stats().peak_reserved <= 1024 * MIB


def test_a_limit_below_one_heap_is_usable_and_disable_lifts_it():
    mpsfix.configure(memory_limit="300MB")
    mpsfix.enable()
    held = [torch.empty(16 * MIB, dtype=torch.uint8, device="mps") for _ in range(8)]
    assert mpssim.stats().peak_reserved <= 300 * MIB
    mpsfix.disable()
    held.append(torch.empty(400 * MIB, dtype=torch.uint8, device="mps"))


def test_a_limit_set_after_first_use_still_holds(said, monkeypatch):
    monkeypatch.setattr("mpsfix.repairs.memory_limit.MemoryLimit._limits_given_in_time", [])
    held = [torch.empty(1, device="mps")]
    mpsfix.configure(memory_limit="2.5GB")
    mpsfix.enable()
    with pytest.raises(RuntimeError, match="out of memory"):
        while True:
            held.append(torch.empty(100 * MIB, dtype=torch.uint8, device="mps"))
    assert mpssim.stats().peak_reserved <= 2560 * MIB
    assert said("before the memory limit was set")


def test_a_small_limit_holds_in_a_program_with_torch_alone():
    program = """
        import torch
        tensors = [torch.empty(5 * 2**20, device="mps") for _ in range(10)]
        print(torch.mps.driver_allocated_memory())
    """
    assert int(support.python(program, MPSFIX="1", MPSFIX_MEMORY_LIMIT="512MB").stdout) <= 512 * MIB
