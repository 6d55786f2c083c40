"""Under gradient checkpointing, the layers that spare memory holds run once, with the same results."""

import pytest
import torch
import transformers as T

import mpsfix
import mpssim
import support
from lean.models import decoder, with_lora
from loss.bare import error
from mpsfix.device import budget
from support import stock_and_fixed

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]
LAYERS, STEPS = 8, 3


def trained(change=lambda model, trainer: None, lora=False, **options):
    """Returns how the weights have changed, and the device's figures."""
    model = decoder(num_hidden_layers=LAYERS)
    model = with_lora(model, lora_dropout=0.1) if lora else model
    start, rows = support.weights(model), support.text_rows([96] * 4)
    defaults = dict(activation_checkpointing=True, optim="sgd", learning_rate=0.1, max_steps=STEPS)
    trainer = support.trainer(model, rows, per_device_train_batch_size=2, **defaults | options)
    change(model, trainer)
    mpssim.reset()
    trainer.train()
    return support.weights(model) - start, mpssim.stats()


def figure(name):
    return mpsfix.status()["checkpoint_skipping"].figures.get(name, 0)


@pytest.mark.parametrize("lora", [False, True])
def test_with_memory_to_spare_every_layer_runs_once_after_the_first_step(lora, said):
    (stock, before), (fixed, after) = stock_and_fixed(lambda: trained(lora=lora))
    assert after.flops < 0.9 * before.flops
    assert figure("layers_skipped") == (STEPS - 1) * LAYERS
    assert said("skipped gradient checkpointing in 67% of the layers") and not said("gradient_checkpointing=False")
    mpsfix.disable()  # Stock's replay draws other dropout masks, so its run without checkpoints is the right one.
    assert error(fixed, trained(lora=True, activation_checkpointing=False)[0] if lora else stock) < 1e-4


@pytest.mark.parametrize("multiple", [1, 1.3, 2, 3])
def test_it_spends_at_most_a_sixth_of_the_budget_and_nothing_when_that_is_short(multiple, monkeypatch):
    stock, before = trained()
    support.start_afresh()
    monkeypatch.setattr(budget, "live_ceiling", lambda _: int(multiple * before.peak_live))
    mpsfix.enable()
    fixed, after = trained()
    assert error(fixed, stock) < 1e-4
    assert after.peak_live <= min(multiple, 1 + multiple / 6) * before.peak_live
    assert figure("layers_skipped") < (STEPS - 1) * LAYERS
    assert multiple < 3 or figure("layers_skipped") > 0


def test_trls_trainer_with_its_defaults():
    import datasets
    import tokenizers
    import trl

    class Subclass(trl.SFTTrainer):
        pass

    def run(kind=trl.SFTTrainer):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
        tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
        rows = datasets.Dataset.from_dict({"input_ids": support.tokens(2, 90).tolist()})
        options = trl.SFTConfig("out", max_steps=3, optim="sgd", learning_rate=0.1, report_to=[], disable_tqdm=True)
        start = support.weights(model := decoder())
        kind(model, options, train_dataset=rows, processing_class=tokenizer).train()
        return support.weights(model) - start

    stock, fixed = stock_and_fixed(run)
    assert error(fixed, stock) < 0.02 and figure("layers_skipped") == 4
    run(Subclass)
    assert figure("layers_skipped") == 0


def test_a_hook_in_a_layer_is_called_as_often_as_in_stock():
    def run():
        calls = []
        trained(lambda model, _: model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1)))
        return len(calls)

    assert stock_and_fixed(run) == (2 * STEPS, 2 * STEPS)
    assert "your own code" in support.notes("checkpoint_skipping")


@pytest.mark.parametrize("options", [{"use_reentrant": True}, {"use_reentrant": False, "debug": True}])
def test_a_checkpoint_with_other_options_stays(options):
    stock, fixed = stock_and_fixed(lambda: trained(activation_checkpointing_kwargs=options)[0])
    assert error(fixed, stock) < 1e-4 and figure("layers") > 0 == figure("layers_skipped")


def test_a_loop_may_change_the_weights_before_its_backward_pass():
    def run():
        (model := decoder()).activation_checkpointing_enable()
        for _ in range(2):
            loss = model(ids := support.tokens(2, 96).to("mps"), labels=ids).loss
            with torch.no_grad():
                model.model.layers[0].mlp.up_proj.weight.mul_(0.9)
            loss.backward()
        return model.model.layers[0].mlp.gate_proj.weight.grad.cpu()

    assert error(*stock_and_fixed(run)) < 1e-4


def test_a_much_longer_batch_with_eager_attention_keeps_its_checkpoints(monkeypatch):
    def run():
        model, rows = decoder(num_hidden_layers=4, attn_implementation="eager"), support.text_rows([16, 16, 640])
        options = dict(per_device_train_batch_size=1, max_steps=3, train_sampling_strategy="sequential", optim="sgd")
        mpssim.reset()
        support.trainer(model, rows, activation_checkpointing=True, **options).train()
        return mpssim.stats().peak_live

    stock = run()
    support.start_afresh()
    monkeypatch.setattr(budget, "live_ceiling", lambda _: int(1.1 * stock))
    mpsfix.enable()
    assert run() <= 1.1 * stock and figure("layers_skipped") == 4


def test_running_statistics_are_updated_as_often_as_in_stock():
    def add_a_norm(model, _):
        model.model.layers[0].mlp.act_fn = norms.append(torch.nn.BatchNorm1d(96, affine=False).to("mps")) or norms[-1]

    norms = []
    stock_and_fixed(lambda: trained(add_a_norm))
    assert [int(norm.num_batches_tracked) for norm in norms] == [2 * STEPS, 2 * STEPS]
