"""The saving that the summary reports, against the real difference of two runs' peaks."""

import pytest
import torch

import mpsfix
import mpssim
import support

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.simulated
SIZES = dict(hidden_size=256, intermediate_size=768, num_hidden_layers=4, num_attention_heads=4, use_cache=False)
EVEN, RAGGED = (384,) * 4, (384, 300, 150, 90)


def model_of(dtype=torch.float32, lora=None, vocabulary=8000, **config):
    model = support.language_model(vocab_size=vocabulary, **SIZES, **config).to(dtype)
    return model if lora is None else peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))


def trained(model, lengths=EVEN, **arguments):
    support.trainer(model, support.text_rows(lengths), per_device_train_batch_size=4, max_steps=2, **arguments).train()


def own_loop(calls):
    model = model_of(lora={}).to("mps").train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ids = support.tokens(4, 384).to("mps")
    losses = (torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten()) for _ in range(calls))
    sum(losses).backward()
    optimizer.step()


def few_labels():
    model = model_of(torch.bfloat16, {}, vocabulary=32000).to("mps").train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ids = support.tokens(4, 384).to("mps")
    torch.nn.functional.cross_entropy(
        model(ids).logits[:, -96:].float().flatten(0, 1), ids[:, -96:].flatten()
    ).backward()
    optimizer.step()


def after_a_kept_output():
    model = model_of(lora=USUAL).to("mps")
    kept = model(support.tokens(1, 8).to("mps")).logits
    support.trainer(model, support.text_rows(EVEN), per_device_train_batch_size=4, max_steps=4).train()
    assert kept.requires_grad


USUAL = dict(target_modules="all-linear", lora_dropout=0.05)
RUNS = {
    "full fine-tune": lambda: trained(model_of()),
    "LoRA on queries and values": lambda: trained(model_of(lora={})),
    "the usual LoRA": lambda: trained(model_of(torch.bfloat16, USUAL), RAGGED),
    "under autocast": lambda: trained(model_of(torch.bfloat16, USUAL), bf16=True),
    "attention dropout": lambda: trained(model_of(attention_dropout=0.1, vocabulary=100)),
    "checkpointing": lambda: trained(model_of(lora=USUAL, vocabulary=32000), gradient_checkpointing=True),
    "trained weights under autocast": lambda: trained(model_of(), (384, 60, 50, 40), bf16=True, optim="sgd"),
    "a loss on few tokens": few_labels,
    "after an output that was kept": after_a_kept_output,
    "own loss": lambda: own_loop(1),
    "two calls before backward": lambda: own_loop(2),
}
#: The estimate counts the logits of such a program once, since it cannot know what its loss keeps.
WITH_OWN_LOSS = ("a loss on few tokens", "own loss", "two calls before backward")
CASES = [(name, "2.16", None) for name in RUNS] + [
    ("the usual LoRA", "2.14", None),
    ("full fine-tune", "2.16", "256MB"),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("name", "release", "limit"), CASES)
def test_the_estimate_is_near_the_real_saving(name, release, limit):
    def peak():
        support.start_afresh()
        mpssim.reset(release)
        assert mpssim.stats().live < support.MIB
        RUNS[name]()
        return mpssim.stats().peak_live

    model_of(lora={})  # the first model that PEFT wraps in a process is never freed, so this one is on the CPU
    stock = peak()
    mpssim.reset(release)
    mpsfix.configure(memory_limit=limit)
    mpsfix.enable()
    saving = stock - peak()
    share = mpsfix.status()["summary"].figures["estimated_saving"] / saving
    assert (0.15 if name in WITH_OWN_LOSS else 0.75) < share < 1.1


def test_the_estimate_takes_no_memory_where_peft_computes_an_embedding():
    def peak():
        lora = {"trainable_token_indices": [3, 4]}
        model = model_of(lora=lora, vocabulary=32000, tie_word_embeddings=True)
        support.trainer(model, support.text_rows([8] * 2), max_steps=2).train()
        return mpssim.stats().peak_live

    model_of(lora={})
    stock, fixed = support.stock_and_fixed(peak, skip=[name for name in mpsfix.status() if name != "summary"])
    assert fixed <= stock
