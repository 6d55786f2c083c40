"""Short runs of Trainer on ragged batches."""

import torch
import transformers as T

import mpsfix
import support

LENGTHS = 61, 9, 30, 17, 12, 48, 50, 5
STEADY = dict(optim="sgd", learning_rate=0.1, max_steps=2, per_device_train_batch_size=4, logging_steps=1)
STEADY |= dict(per_device_eval_batch_size=4, disable_tqdm=True, save_strategy="no", report_to=[])
STEADY |= dict(remove_unused_columns=False)
SIZES = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(pad_token_id=0, initializer_range=0.1, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def model_of(name="LlamaForCausalLM", **config):
    T.set_seed(0)
    model_class = getattr(T, name)
    return model_class(model_class.config_class(**SIZES | config))


def trainer_of(model, change=lambda batch: batch, **arguments):
    """`change` gets each batch of the usual collator."""
    parts = {"data_collator": lambda rows: change(support.collate(rows)), **arguments.pop("with_trainer", {})}
    return support.trainer(model, support.text_rows(LENGTHS), with_trainer=parts, **STEADY | arguments)


def results(trainer):
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [torch.tensor(losses), support.weights(trainer.model)]


def skipped():
    return mpsfix.status()["unpadding"].figures.get("positions_skipped", 0)


def assert_same(run, why_not=None, **settings):
    stock, fixed = support.stock_and_fixed(run, **settings)
    torch.testing.assert_close(fixed, stock, rtol=1e-4, atol=1e-5)
    assert bool(skipped()) == (why_not is None) and (why_not or "") in support.notes("unpadding")
