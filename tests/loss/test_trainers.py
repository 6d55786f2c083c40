"""Trainer and TRL."""

import pytest
import torch
import transformers as T

import mpsfix
import mpssim
import support
from loss.bare import assert_same, cross_entropy
from loss.models import ROWS, VOCABULARY, batch, compare, gradients, llama, rows

SETTINGS = dict(optim="sgd", learning_rate=0.1, per_device_train_batch_size=ROWS, per_device_eval_batch_size=ROWS)


def trainer_of(trainer_class=None, **arguments):
    trainer = support.trainer(llama(), rows(2), **SETTINGS | arguments)
    trainer.data_collator = T.default_data_collator
    trainer.__class__ = trainer_class or T.Trainer
    return trainer


def trained(trainer):
    return [trainer.train().training_loss, trainer.evaluate(rows())["eval_loss"], support.weights(trainer.model)]


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "arguments", [dict(gradient_accumulation_steps=2, max_steps=1), dict(label_smoothing_factor=0.1)]
)
@pytest.mark.usefixtures("leanest_loss")
def test_trainer_needs_neither_the_logits_nor_a_copy_of_the_head(arguments):
    result = compare(lambda: trained(trainer_of(**arguments)))
    result.assert_lean()
    assert "largest_copy_of_the_head" not in result.figures


@pytest.mark.usefixtures("leanest_loss")
def test_mixed_precision():
    result = compare(lambda: trained(trainer_of(bf16=True)), 2e-3)
    result.assert_lean()
    assert "largest_copy_of_the_head" not in result.figures


@pytest.mark.usefixtures("leanest_loss")
def test_a_loss_of_ones_own():
    class Own(T.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(input_ids=inputs["input_ids"])
            loss = cross_entropy(outputs.logits[..., :-1, :].contiguous(), inputs["labels"][..., 1:])
            return (loss, outputs) if return_outputs else loss

    compare(lambda: trained(trainer_of(Own))).assert_lean()


@pytest.mark.parametrize("keeper", ["compute_loss", "compute_loss_func", "hook", "loss_function"])
def test_logits_that_the_program_keeps_from_inside_trainer(keeper):
    def program():
        kept = []

        class Keeping(T.Trainer):
            def compute_loss(self, model, inputs, **options):
                loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
                kept.append(outputs.logits)
                return loss

        def loss_function(logits, labels, **_):
            kept.append(logits)
            return cross_entropy(logits, labels)

        trainer = trainer_of(Keeping if keeper == "compute_loss" else None, learning_rate=5.0, max_steps=1)
        if keeper == "compute_loss_func":
            trainer.compute_loss_func = lambda outputs, labels, **_: loss_function(outputs.logits, labels)
        elif keeper == "hook":
            trainer.model.register_forward_hook(lambda _, __, outputs: kept.append(outputs.logits))
        elif keeper == "loss_function":
            trainer.model.loss_function = loss_function
        trainer.train()
        return [kept[0][0]]

    assert compare(program).figures["losses_in_chunks"] == 1


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.usefixtures("without_self_checks")
def test_with_metrics_the_loss_adds_no_copy_and_no_product(smoothing):
    flops = []

    def program():
        trainer = trainer_of(label_smoothing_factor=smoothing)
        loss, logits, _ = trainer.prediction_step(trainer.model, batch(), prediction_loss_only=False)
        assert type(logits) is torch.Tensor
        flops.append(mpssim.stats().flops if support.SIMULATED else 0)
        return [loss, logits]

    result = compare(program)
    assert not support.SIMULATED or (flops[1] < 1.001 * flops[0] and result.peak < 1.4 < 2 < result.stock_peak)


@pytest.mark.every_stack
@pytest.mark.parametrize("skip", [(), ("evaluation",)])
def test_a_prediction_step_of_ones_own(skip):
    class Own(T.Trainer):
        def prediction_step(self, model, inputs, *_, **__):
            with torch.no_grad():
                outputs = model(**self._prepare_inputs(inputs))
            return outputs.loss, outputs.logits[:, -1], None

    def run():
        T.set_seed(0)
        return [trainer_of(Own).predict(rows(3)).predictions]

    assert_same(*support.stock_and_fixed(run, skip=skip))
    assert mpsfix.status()["loss"].figures["losses_in_chunks"] == 3


@pytest.mark.parametrize("trained_head", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("entropy_bonus", [0, 0.5])
def test_trls_head_gives_every_field_and_gradient(entropy_bonus, dtype, tolerance, trained_head):
    from trl.trainer.utils import add_fused_lm_head

    fields = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")

    def program():
        model, inputs = llama(final_logit_softcapping=3.0, logit_scale=1.5).to(dtype), batch()
        model.lm_head.requires_grad_(trained_head)
        with torch.no_grad():
            inputs["labels"][0, 20:] = model.lm_head(model.model(inputs["input_ids"])[0][0, 19:-1]).argmax(-1)
        inputs["labels"][1, 20] = 0  # a real label, though TRL gives ignored ones this number
        add_fused_lm_head(model, temperature=0.7, outputs=fields)
        outputs = model(**inputs, fused_lm_head=True)
        loss = (outputs.log_probs * torch.linspace(-1, 2, ROWS, device="mps")[:, None]).mean()
        (loss + entropy_bonus * outputs.entropy.mean() if entropy_bonus else loss).backward()
        assert outputs.is_top1.any()
        return [*(outputs[field] for field in fields), torch.cat([one.flatten() for one in gradients(model)])]

    result = compare(program, tolerance)
    assert result.figures["losses_in_chunks"] == 1 and result.peak <= result.stock_peak / 4


@pytest.mark.simulated
def test_trls_head_skips_ignored_labels():
    from trl.trainer.utils import add_fused_lm_head

    mpsfix.enable()
    model, inputs, flops = llama(), batch(), []
    add_fused_lm_head(model)
    for labels in (inputs["input_ids"], inputs["labels"]):
        mpssim.reset()
        model(input_ids=inputs["input_ids"], labels=labels, fused_lm_head=True)
        flops.append(mpssim.stats().flops)
    assert flops[1] < 0.8 * flops[0]


def test_trls_head_keeps_the_digits_of_a_confident_label():
    from trl.kernels import ChunkedLogProbFunction

    def program():
        weight = torch.eye(VOCABULARY, 64, device="mps")
        hidden = (30 * torch.eye(64, device="mps")).requires_grad_()
        log_probs = ChunkedLogProbFunction.apply(hidden, weight, None, torch.arange(64, device="mps"), 1.0, 8192)[0]
        log_probs.sum().backward()
        assert -1e-8 < log_probs[0] < 0
        return [log_probs * 1e9, hidden.grad * 1e9]

    assert compare(program).figures["losses_in_chunks"] == 1


def test_trls_head_with_more_rows_than_words():
    from trl.trainer.utils import add_fused_lm_head

    def program():
        model, inputs = llama(vocab_size=VOCABULARY + 500, unpadded_vocab_size=VOCABULARY), batch()
        add_fused_lm_head(model)
        (log_probs := model(**inputs, fused_lm_head=True).log_probs).sum().backward()
        return [log_probs, model.lm_head.weight.grad]

    assert compare(program).figures["losses_in_chunks"] == 1


@pytest.mark.parametrize("bonus", [0.0, 1.0])
def test_a_later_trl_with_one_more_parameter(bonus, monkeypatch, said):
    from trl.kernels import ChunkedLogProbFunction, chunked_logprob

    class Later(ChunkedLogProbFunction):
        @staticmethod
        def forward(
            ctx, hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping, logit_scale, outputs,
            support_ids=None, score_ids=None, vocab_size=None, bonus=0.0,
        ):  # fmt: skip
            first, *rest = ChunkedLogProbFunction.forward(ctx, hidden, weight, bias, targets, temperature, chunk_size)
            return first + bonus, *rest

    def program():
        hidden, weight = torch.randn(64, 8, device="mps"), torch.randn(VOCABULARY, 8, device="mps")
        operands = hidden, weight, None, torch.arange(64, device="mps"), 1.0, 8192, None, 1.0, (), None, None, None
        results = []
        trainer = support.trainer(max_steps=1)
        trainer.model.register_forward_hook(lambda *_: results.append(Later.apply(*operands, bonus)[0]))
        trainer.train()
        return results

    monkeypatch.setattr(chunked_logprob, "ChunkedLogProbFunction", Later)
    assert ("losses_in_chunks" in compare(program).figures) == (not bonus)
    assert bool(said("not applied: the chunked loss, because TRL's head was given bonus")) == bool(bonus)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_trls_trainers(method):
    import datasets
    import trl

    def text(ids):
        return "".join(f" w{index}" for index in ids.tolist())

    def program():
        examples = [
            dict(
                prompt=text(ids[:16]),
                **dict(chosen=text(ids[16:]), rejected=text(ids[8:40]))
                if method == "DPO"
                else dict(completion=text(ids[16:])),
            )
            for ids in batch("cpu")["input_ids"]
        ]
        settings = dict(SETTINGS, max_steps=1, logging_steps=1, bf16=False, save_strategy="no", report_to=[])
        parts = dict(train_dataset=datasets.Dataset.from_list(examples), processing_class=tokenizer())
        if method == "DPO":
            parts["ref_model"] = llama()
        if method == "GRPO":
            settings |= dict(num_generations=4, max_completion_length=8)
            parts["reward_funcs"] = lambda completions, **_: [float(index) for index in range(len(completions))]
        arguments = getattr(trl, f"{method}Config")("out", disable_tqdm=True, **settings)
        trainer = getattr(trl, f"{method}Trainer")(model=llama(), args=arguments, **parts)
        trainer.train()
        logged = trainer.state.log_history[0]
        return [logged["loss"] + 1, logged["grad_norm"], logged["entropy"], support.weights(trainer.model)]

    result = compare(program, 1e-3)
    assert result.figures["losses_in_chunks"] and result.peak <= result.stock_peak / 4


@pytest.mark.simulated
def test_trls_head_takes_no_more_memory_for_a_short_batch(real_sizes, without_self_checks):
    from trl.trainer.utils import add_fused_lm_head

    def peak(length):
        ids = support.tokens(1, length).to("mps")
        mpssim.reset()
        model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs.sum().backward()
        return mpssim.stats().peak_live

    mpsfix.enable()
    add_fused_lm_head(model := llama(vocab_size=50_000))
    assert peak(150) <= 1.1 * peak(300)


@pytest.mark.simulated
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_trls_distillation_loss_takes_less_memory_only_when_that_is_short(beta, monkeypatch):
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def run():
        torch.manual_seed(0)
        shapes = (256, 16), (20_000, 16), (256, 24), (20_000, 24)
        student, head, teacher, teachers_head = (torch.randn(shape).to("mps") / 2 for shape in shapes)
        trained = student.requires_grad_(), head.requires_grad_()
        results = ChunkedDivergenceFunction.apply(*trained, None, teacher, teachers_head, None, beta)
        return [*results, *torch.autograd.grad(results[0].sum(), trained)], mpssim.stats().peak_live

    stock_launches, launches = support.stock_and_fixed(lambda: run() and mpssim.stats().launches)
    assert launches == stock_launches
    monkeypatch.setattr("mpsfix.device.budget.live_ceiling", lambda _: 256 * support.MIB)
    support.start_afresh()
    (stock, stock_peak), (fixed, peak) = support.stock_and_fixed(run)
    torch.testing.assert_close(fixed, stock, rtol=1e-4, atol=1e-4)
    assert peak < 0.6 * stock_peak
