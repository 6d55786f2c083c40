"""The trainers and tools that call a model, each against its stock run."""

import copy
import pickle
import random
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator

import mpsfix
import mpssim
import support
from architectures import LENGTHS, per_token, text
from support import notes, on_mps, padded_positions, stock_and_fixed

STEADY = dict(optim="sgd", learning_rate=0.05, max_steps=6, logging_steps=1, per_device_train_batch_size=2)


def losses(run):
    run.train()
    return [entry["loss"] for entry in run.state.log_history if "loss" in entry], support.weights(run.model)


def assert_same_and_padded(run, **tolerance):
    stock, fixed = stock_and_fixed(run)
    torch.testing.assert_close(fixed, stock, **(tolerance or dict(rtol=1e-4, atol=1e-5)))
    assert padded_positions() > 0, notes("padding")


@pytest.mark.every_stack
@pytest.mark.parametrize("seq2seq", [False, True])
def test_trainer_trains_and_predicts(seq2seq):
    def run():
        model = support.translator() if seq2seq else support.language_model()
        rows = support.translation_rows(12) if seq2seq else support.text_rows(range(5, 41, 3))
        trainer = support.trainer(model, rows, seq2seq=seq2seq, per_device_eval_batch_size=2, **STEADY)
        return losses(trainer), trainer.predict(rows).predictions

    assert_same_and_padded(run)


def test_token_counts_label_smoothing_and_accumulation_are_unchanged():
    def run():
        options = dict(include_num_input_tokens_seen="all", label_smoothing_factor=0.1, gradient_accumulation_steps=2)
        trainer = support.trainer(support.language_model(), support.text_rows(range(5, 41, 3)), **options, **STEADY)
        return losses(trainer), trainer.state.num_input_tokens_seen, trainer.state.total_flos

    assert_same_and_padded(run)


@pytest.mark.every_stack
def test_an_accelerate_loop_that_views_its_logits():
    def run():
        accelerator, model = Accelerator(), support.language_model()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.05))
        for length in LENGTHS:
            ids = support.tokens(2, length).to("mps")
            accelerator.backward(torch.nn.functional.cross_entropy(model(ids).logits.view(-1, 50), ids.view(-1)))
            optimizer.step()
        return support.weights(model)

    assert_same_and_padded(run)


@pytest.mark.every_stack
def test_a_returned_cache_can_be_continued_from():
    def run():
        model = support.language_model().to("mps").eval()
        results = []
        for length in LENGTHS:
            with torch.enable_grad():
                cache = model(support.tokens(2, length).to("mps"), use_cache=True).past_key_values
                results.append(model(support.tokens(2, 3).to("mps"), past_key_values=cache).logits.cpu())
        return results

    assert_same_and_padded(run)


def tokenizer():
    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]))
    return transformers.BertTokenizer("vocab.txt", eos_token="[SEP]")


def sentences(seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices("abcdefghij", k=draw.randrange(5, 40))) for _ in range(12)]


@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 60}], ids=["padded", "packed"])
def test_trl(options):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    def run():
        config = SFTConfig("out", bf16=False, report_to=[], save_strategy="no", disable_tqdm=True, **options, **STEADY)
        rows = Dataset.from_dict({"text": sentences(0)})
        trainer = SFTTrainer(support.language_model(), config, train_dataset=rows, processing_class=tokenizer())
        return losses(trainer), [entry.get("num_tokens", 0) for entry in trainer.state.log_history]

    assert_same_and_padded(run)


@pytest.mark.parametrize(
    "loss_name",
    ["MultipleNegativesRankingLoss", pytest.param("CachedMultipleNegativesRankingLoss", marks=pytest.mark.simulated)],
)
def test_sentence_transformers(loss_name):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses as st_losses

    support.use_release("2.13")  # a cached loss first calls without gradients, which compiles nothing on later ones

    support.classifier(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).bert.save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")

    def run():
        model = st.SentenceTransformer("encoder")
        config = st.SentenceTransformerTrainingArguments(
            "out", report_to=[], save_strategy="no", disable_tqdm=True, **STEADY
        )
        rows = Dataset.from_dict({"anchor": sentences(0), "positive": sentences(1)})
        trainer = st.SentenceTransformerTrainer(model, config, rows, loss=getattr(st_losses, loss_name)(model))
        return losses(trainer), model.encode(sentences(2), batch_size=2)

    assert_same_and_padded(run)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant):
    support.use_release("2.13")  # on later ones, a reentrant checkpoint's first pass compiles nothing

    def run():
        model = support.language_model(use_cache=False).to("mps").train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for length in LENGTHS:
            embedded = model.get_input_embeddings()(support.tokens(2, length).to("mps"))
            model(inputs_embeds=embedded).logits.square().mean().backward()
        return [weight.grad.cpu() for weight in model.parameters()]

    assert_same_and_padded(run)


@pytest.mark.parametrize("way", ["model", "in place", "function"])
@pytest.mark.filterwarnings("error:.*global hooks")
def test_torch_compile_traces_one_whole_graph_and_is_left_alone(way):
    def run():
        torch.compiler.reset()
        model = support.language_model(use_cache=False).to("mps")
        model(**on_mps(per_token(27)))
        options = dict(backend="eager", fullgraph=True)
        if way == "in place":
            model.compile(**options)
            call = model
        else:
            call = torch.compile(model if way == "model" else lambda **batch: model(**batch), **options)
        return [call(**on_mps(per_token(length))).loss.cpu() for length in (13, 13)]

    stock, fixed = stock_and_fixed(run)
    torch.testing.assert_close(fixed, stock)
    assert padded_positions() == 0


def test_noise_that_depends_on_the_length_is_left_alone():
    def run():
        return losses(
            support.trainer(
                support.language_model(), support.text_rows(range(5, 41, 3)), neftune_noise_alpha=5, **STEADY
            )
        )

    torch.testing.assert_close(*stock_and_fixed(run), rtol=1e-5, atol=1e-6)
    assert padded_positions() == 0 and "a hook on embed_tokens" in notes("padding")


def test_the_users_own_error_is_raised_as_it_is():
    mpsfix.enable()
    model = support.language_model().to("mps")
    for length in LENGTHS[:2]:
        model(**on_mps(per_token(length)))
    with pytest.raises(ValueError, match=r"batch_size \(26\)") as caught:
        model(**on_mps(text(13)), labels=support.tokens(2, 5).to("mps"))
    assert mpsfix.status()["padding"].state == "active" and padded_positions() == 2 * (7 + 3)
    assert len([entry for entry in caught.traceback if entry.frame.f_globals["__name__"].startswith("mpsfix")]) <= 3


def test_a_padded_model_still_copies_and_pickles():
    mpsfix.enable()
    model = support.language_model().to("mps")
    for length in LENGTHS:
        model(**on_mps(text(length)))
    assert padded_positions() > 0
    assert b"mpsfix" not in pickle.dumps(copy.deepcopy(model).cpu())


@pytest.mark.parametrize(("setting", "lengths"), [("off", LENGTHS), ("auto", [13] * 4), ("always", [13] * 4)])
def test_nothing_is_padded_when_off_or_when_shapes_are_fixed(setting, lengths):
    mpsfix.configure(pad=setting)
    mpsfix.enable()
    model = support.language_model().to("mps")
    for length in lengths:
        model(**on_mps(text(length)))
    assert padded_positions() == 0


@pytest.mark.simulated
@pytest.mark.parametrize("release", ["2.12", "2.16"])
def test_compiles_stop_growing(release):
    mpssim.reset(release)

    def compiles():
        rows = support.text_rows(range(130, 250, 2))
        support.trainer(support.language_model(), rows, max_steps=len(rows), per_device_train_batch_size=1).train()
        return mpssim.stats().compiles

    stock, fixed = stock_and_fixed(compiles)
    assert fixed < stock / 2
